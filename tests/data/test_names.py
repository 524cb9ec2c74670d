"""Names of classes and of files that could be taken for something else."""

import os
import sys

import numpy as np
import pytest

import advnoise
from advnoise.data import ImageFolder
from advnoise.data.class_names import read_class_names
from advnoise.threat.labels import class_index
from tests.data.files import IMAGENET, lay_out
from tests.helpers import small_network

# As Hugging Face's models and ImageNet itself spell them.
WORDNET = list(IMAGENET)
WORDNET[134], WORDNET[639] = "crane", "maillot, tank suit"
WORDNET[264] = "Cardigan, Cardigan Welsh corgi"


def labels(root, folders, class_names):
    lay_out(root, *(f"{number:03}.png" for number in range(len(folders))))
    rows = "".join(f"{number:03}.png\t{name}\n" for number, name in enumerate(folders))
    (root / "labels.tsv").write_text(rows, "utf-8")
    return ImageFolder(root, class_names=class_names).labels


@pytest.mark.parametrize("class_names", [IMAGENET, WORDNET], ids=["torchvision", "wordnet"])
class TestSharedNames:
    @pytest.mark.parametrize("given", [["crane"], ["maillot"], ["Cardigan", "Tench"]])
    def test_they_are_refused(self, class_names, given, tmp_path):
        with pytest.raises(ValueError, match="names the classes"):
            ImageFolder(lay_out(tmp_path, *(f"{n}/a.png" for n in given)), class_names=class_names)

    def test_case_or_the_other_name_settles_them(self, class_names, tmp_path):
        given = ["Cardigan", "cardigan", "maillot", "maillot_tank_suit"]
        assert labels(tmp_path, given, class_names) == [264, 474, 638, 639]
        assert class_index("Cardigan", class_names) == 264


def test_all_of_a_models_own_names_are_found(tmp_path):
    assert labels(tmp_path, IMAGENET, IMAGENET) == list(range(1000))


@pytest.mark.parametrize(("folder", "name"), [("cafe\u0301", "Café"), ("café", "cafe\u0301")])
def test_accents_match_in_either_form(folder, name, tmp_path):
    lay_out(tmp_path, f"{folder}/a.png")
    assert ImageFolder(tmp_path, class_names=["tea", name]).labels == [1]


def test_the_models_own_wordnet_ids_come_first(tmp_path):
    assert labels(tmp_path, ["n01440764"], ["n03888257 parachute", "n01440764 tench"]) == [1]


def test_the_models_names_are_not_read_again_for_each_class(tmp_path):
    class Counted(list):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    names = Counted(f"thing {index}, synonym {index}" for index in range(100))
    assert labels(tmp_path, [f"Synonym_{index}" for index in range(100)], names) == [*range(100)]
    assert names.passes < 10


def test_numbers_are_all_names_or_all_indices(tmp_path):
    assert labels(tmp_path, ["1.0", "3"], ["1", "2", "3"]) == [0, 2]
    with pytest.raises(ValueError, match="class_index"):
        labels(tmp_path, ["0", "1"], ["1", "2", "3"])


def exported(root, model):
    before = ImageFolder(root / "in", model)
    advnoise.attack_folder(model, before, advnoise.FGSM(eps=1 / 255), root / "out")
    return before.labels, ImageFolder(root / "out" / "images", model).labels


@pytest.mark.filterwarnings("ignore::advnoise.AdvnoiseWarning")
def test_numeric_class_names_survive_the_export(tmp_path):
    model = small_network(classes=12)
    model.class_names = sorted(map(str, range(12)))
    lay_out(tmp_path / "in", "10/a.png", "2/a.png")
    assert exported(tmp_path, model) == ([2, 4], [2, 4])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid these names")
@pytest.mark.filterwarnings("ignore::advnoise.AdvnoiseWarning")
def test_odd_file_names_survive_the_export(tmp_path):
    names = (os.fsdecode(b"caf\xe9.png"), "a\nb.png", "a\u2028;b\t.png", 'a, "b".png')
    lay_out(tmp_path / "in", *(f"{label}/{name}" for label, name in enumerate(names)))
    assert exported(tmp_path, small_network()) == ([0, 1, 2, 3], [0, 1, 2, 3])


def test_a_path_comes_before_another_files_name(tmp_path):
    lay_out(tmp_path, "a.png", "more/a.png")
    (tmp_path / "labels.csv").write_text("./a.png,1\n./more/a.png,2\n")
    assert ImageFolder(tmp_path).labels == [1, 2]


@pytest.mark.parametrize(
    "text",
    [
        ",id,label\n0,2,9\n1,0,7\n2,1,8\n",
        '"","id","label"\n"1",2,9\n"2",0,7\n"3",1,8\n',
        ",Unnamed: 0,photo,label\n1,0,2,9\n2,1,0,7\n0,2,1,8\n",
        "index,image_id,label\n0,2,9\n1,0,7\n2,1,8\n",
        "id,photo,label\n0,2.png,9\n1,0.png,7\n2,1.png,8\n",
    ],
)
def test_row_numbers_are_no_file_names(text, tmp_path):
    (lay_out(tmp_path, "0.png", "1.png", "2.png") / "labels.csv").write_text(text)
    assert ImageFolder(tmp_path).labels == [7, 8, 9]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n,photo,label\n0,2,9\n1,0,7\n2,1,8\n", "Head the right one 'file'"),
        (",label\n0,9\n1,7\n2,8\n", "Head the right one 'file'"),
        (",animal\n0,9\n1,7\n2,8\n", "Head the right one 'file'"),
        (",id,label\n0,2,9\n1,0,7\n2,5,8\n", "line 4: '5' names no"),
        (",photo,label\n0,x.png,9\n1,y.png,7\n2,z.png,8\n", "line 2: 'x.png' names no"),
    ],
)
def test_row_numbers_never_stand_in_for_file_names(text, message, tmp_path):
    (lay_out(tmp_path, "0.png", "1.png", "2.png") / "labels.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        ImageFolder(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        ",file,breed\n0,a.png,3\n1,b.png,4\n",
        ",0,1\n0,a.png,3\n1,b.png,4\n",
        "0,a.png,3\n1,b.png,4\n",
        "a.png,3.000\nb.png,4.000\n",
        "a.png,3E+00\nb.png,4E+00\n",
    ],
)
def test_labels_without_a_known_heading(text, tmp_path):
    (lay_out(tmp_path, "a.png", "b.png") / "labels.csv").write_text(text)
    assert ImageFolder(tmp_path).labels == [3, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",file\n0,a.png\n1,b.png\n", "one headed 'label'"),
        ("1,a.png\n2,b.png\n", "one headed 'label'"),
        ('ImageId,TrueLabel\na,306\nb,"1,000"\n', "line 3: '1,000' may be 1 or 1000"),
        ("file;label\na.png;1.000\nb.png;7\n", "line 2: '1.000' may be 1 or 1000"),
    ],
)
def test_row_numbers_and_thousands_are_not_taken_for_small_labels(text, message, tmp_path):
    (lay_out(tmp_path, "a.png", "b.png") / "labels.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        ImageFolder(tmp_path)


def test_a_class_may_have_a_headings_name(tmp_path):
    assert labels(tmp_path, ["target", "decoy"], ["decoy", "target"]) == [1, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take these for one file")
def test_files_may_differ_only_in_case(tmp_path):
    (lay_out(tmp_path, "A.png", "a.png") / "labels.csv").write_text("a.png,2\nA.png,1\n")
    assert ImageFolder(tmp_path).labels == [1, 2]


@pytest.mark.parametrize("class_names", [["01", "02", "03"], [1.0, 2.0, 3.0]])
def test_numbers_that_are_names_match_by_value(class_names, tmp_path):
    assert labels(tmp_path, ["1", "2"], class_names) == [0, 1]


@pytest.mark.parametrize(
    "class_names",
    [
        {"cat": 1, "dog": 0},
        {1: "cat", 0: "dog"},
        {"1": "cat", "0": "dog"},
        np.array(["dog", "cat"]),
        ["n02084071 dog, domestic dog", "n02121620 cat, true cat"],
    ],
    ids=["class_to_idx", "id2label", "from JSON", "array", "synset_words"],
)
def test_class_names_as_libraries_keep_them(class_names, tmp_path):
    assert labels(tmp_path, ["cat", "dog"], class_names) == [1, 0]


@pytest.mark.parametrize(
    ("class_names", "message"),
    [
        (["background", "cat", "dog", "eel"], "4 class names, but the model has 3"),
        (["cat", "dog"], "2 class names, but the model has 3"),
        ({"cat": 1, "dog": 2, "eel": 3}, "each index from 0"),
        ({"cat", "dog", "eel"}, "not be a set"),
        ("classes.txt", "not be a str"),
    ],
)
def test_class_names_that_would_shift_the_labels_are_refused(class_names, message, tmp_path):
    lay_out(tmp_path, "cat/a.png", "dog/a.png")
    with pytest.raises((TypeError, ValueError), match=message):
        ImageFolder(tmp_path, small_network(classes=3), class_names=class_names)


def test_a_file_of_class_names(tmp_path):
    path = tmp_path / "classes.txt"
    path.write_bytes("\ufeffcafé \r\ntench, Tinca tinca\r\n\r\n".encode())
    assert read_class_names(path) == ["café", "tench, Tinca tinca"]
    for content, message in ((b" \n", "no class names"), ("café".encode("utf-16"), "UTF-8")):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"classes\.txt .*{message}"):
            read_class_names(path)
