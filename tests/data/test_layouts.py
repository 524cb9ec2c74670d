"""Data sets as they are published."""

from importlib.resources import files

import pytest
import torch
from torch import nn

from advnoise.cli.setup import Runtime
from advnoise.data import ImageFolder
from advnoise.models import Preprocessed, Restricted
from tests.data.files import IMAGENET, lay_out
from tests.helpers import small_network

TENCH, GOLDFISH, STINGRAY, PARACHUTE = "n01440764", "n01443537", "n01498041", "n03888257"


def labels(root, **options):
    return ImageFolder(root, class_names=IMAGENET, **options).labels


@pytest.mark.parametrize("folder", [".", "images"])
def test_nips_2017_counts_from_one(folder, tmp_path):
    lay_out(tmp_path, "images/0c7a.png", "images/f43f.png")
    (tmp_path / "categories.csv").write_text("CategoryId,CategoryName\n1,tench\n2,goldfish\n")
    (tmp_path / "images.csv").write_text(
        "ImageId,URL,x1,y1,x2,y2,TrueLabel,TargetClass,Author\n"
        'f43f,f43f_o.jpg,0.0,0.0,0.8,1.0,1000,7,"Doe, J"\n'
        "0c7a,0c7a_o.jpg,0.0,0.0,1.0,1.0,306,779,A\n"
    )
    assert labels(tmp_path / folder) == [305, 999]
    assert labels(tmp_path / folder, labels=tmp_path / "images.csv") == [305, 999]
    assert ImageFolder(tmp_path / folder, small_network(classes=1001)).labels == [306, 1000]


def test_a_true_label_of_zero_is_not_wrapped_round(tmp_path):
    (lay_out(tmp_path, "a.png") / "images.csv").write_text("ImageId,TrueLabel\na,0\n")
    with pytest.raises(ValueError, match="counts from 1"):
        labels(tmp_path)


@pytest.mark.parametrize(("place", "folder"), [("val", "val"), (".", "val"), (".", ".")])
def test_caffes_list(place, folder, tmp_path):
    lay_out(tmp_path, "val/1.JPEG", "val/b c.JPEG", "train/x/a.JPEG", "test/t.JPEG")
    (tmp_path / place / "val.txt").write_text("1.JPEG 65\nb c.JPEG 970\n")
    (tmp_path / place / "labels.txt").write_text("0 tench\n1 goldfish\n")
    (tmp_path / "train.txt").write_text("x/a.JPEG 0\n")
    (tmp_path / "test.txt").write_text("t.JPEG 0\n")
    assert labels(tmp_path / folder) == [65, 970]
    assert labels(tmp_path / "test") is None


@pytest.mark.parametrize("folder", [".", "val", "val/images", "train"])
def test_tiny_imagenet(folder, tmp_path):
    lay_out(tmp_path, "val/images/val_0.JPEG", "val/images/val_1.JPEG", "test/images/test_0.JPEG")
    lay_out(tmp_path, f"train/{TENCH}/images/0.JPEG", f"train/{PARACHUTE}/images/0.JPEG")
    (tmp_path / "wnids.txt").write_text(f"{PARACHUTE}\n{TENCH}\n{GOLDFISH}\n")
    (tmp_path / "val" / "val_annotations.txt").write_text(
        f"val_0.JPEG\t{TENCH}\t0\t32\t44\t62\nval_1.JPEG\t{PARACHUTE}\t52\t55\t57\t59\n"
    )
    assert labels(tmp_path / folder) == [0, 701]
    assert ImageFolder(tmp_path / folder, small_network(classes=3)).labels == [0, 2]
    assert labels(tmp_path / "test") is None


@pytest.mark.parametrize(("folder", "sets"), [("fog/3", 1), ("fog", 5), (".", 10)])
def test_imagenet_c_severities_are_no_classes(folder, sets, tmp_path):
    for part in (f"{kind}/{severity}" for kind in ("fog", "snow") for severity in range(1, 6)):
        lay_out(tmp_path / part, f"{TENCH}/a.JPEG", f"{PARACHUTE}/a.JPEG")
    assert labels(tmp_path / folder) == [0, 701] * sets
    assert ImageFolder(tmp_path / folder, small_network(classes=2)).labels == [0, 1] * sets
    with pytest.raises(ValueError, match="class names"):
        ImageFolder(tmp_path / folder, small_network(classes=5))


def test_nested_folders_that_could_mean_two_things_are_refused(tmp_path):
    lay_out(tmp_path / "numbers", "1/7/a.png", "1/8/a.png", "2/7/a.png", "2/8/a.png")
    with pytest.raises(ValueError, match="severities or classes"):
        labels(tmp_path / "numbers")
    lay_out(tmp_path, f"deep/set/train/{TENCH}/a.png", f"deep/set/val/{TENCH}/a.png")
    with pytest.raises(ValueError, match="several splits"):
        labels(tmp_path / "deep")


def test_folders_within_class_folders_are_no_classes(tmp_path):
    kinds = lay_out(tmp_path / "kinds", f"fish/{TENCH}/a.png", f"cloth/{PARACHUTE}/a.png")
    assert ImageFolder(kinds, class_names=["fish", "cloth"]).labels == [1, 0]
    assert ImageFolder(kinds, small_network(classes=2)).labels == [0, 1]
    eyes = lay_out(tmp_path / "eyes", "0/left/a.png", "0/right/a.png", "1/left/a.png")
    assert ImageFolder(eyes, small_network(classes=2)).labels == [0, 0, 1]


@pytest.mark.parametrize(("letter", "first"), [("a", [6, 11, 13]), ("r", [1, 2, 4])])
def test_imagenet_a_and_r_are_known_by_their_classes(letter, first, tmp_path):
    ids = files("advnoise.data").joinpath(f"imagenet_{letter}_wordnet_ids.txt").read_text().split()
    dataset = ImageFolder(lay_out(tmp_path, *(f"{name}/a.jpg" for name in ids)))
    assert dataset.scored_classes == dataset.labels
    assert dataset.labels[:3] == first and len(dataset) == 200
    assert ImageFolder(tmp_path, small_network(classes=200)).scored_classes is None


def test_the_command_line_restricts_only_where_that_is_usual(tmp_path, capsys):
    lay_out(tmp_path, f"imagenet-a/{STINGRAY}/a.jpg", f"mine/{STINGRAY}/a.jpg")
    model, run = small_network(classes=1000), Runtime(torch.device("cpu"), 2, False)
    assert run.restricted(model, run.loader(tmp_path / "mine", model, None, None)) is model
    loader = run.loader(tmp_path / "imagenet-a", model, None, None)
    assert run.restricted(model, loader)(torch.rand(1, 3, 16, 16)).isfinite().sum() == 200
    assert "200 classes" in capsys.readouterr().err


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1)])
def test_a_restricted_network_is_the_sliced_one(ending, problem):
    model, images, _ = problem
    kept, names = [1, 4, 8], list("abcdefghij")
    restricted = Restricted(Preprocessed(nn.Sequential(model, ending), 0, 1, 16, names), kept)
    images.requires_grad_()
    got, expected = restricted(images).softmax(1)[:, kept], model(images)[:, kept].softmax(1)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(p[:, 0].sum(), images) for p in (got, expected))
    )
    assert (restricted.class_names, restricted.input_size) == (names, (16, 16))
    assert restricted.to("meta")(images.to("meta")).is_meta  # nothing is read on the host


def test_a_restriction_that_cannot_hold_is_refused(problem):
    with pytest.raises(ValueError, match="from 0 to 9"):
        Restricted(problem[0], [1, 10], count=10)
    with pytest.raises(ValueError, match="count="):
        Restricted(problem[0], [1, 2])(problem[1])


@pytest.mark.parametrize(
    ("fit", "scored"),
    [
        ("Train", "Test"),
        ("training", "testing"),
        ("training_set", "test_set"),
        ("seg_train", "seg_test"),
        ("train2017", "val2017"),
    ],
)
def test_splits_are_no_classes_however_they_are_spelt(fit, scored, tmp_path):
    lay_out(tmp_path, f"{fit}/cat/a.png", f"{fit}/dog/a.png")
    lay_out(tmp_path, f"{scored}/cat/a.png", f"{scored}/cat/b.png", f"{scored}/dog/a.png")
    assert ImageFolder(tmp_path, small_network(classes=2)).labels == [0, 0, 1]
    assert ImageFolder(tmp_path, class_names=["dog", "cat"]).labels == [1, 1, 0]


def test_classes_that_sound_like_splits_stay_classes(tmp_path):
    lay_out(tmp_path, "bullet_train/a.png", "test_tube/a.png")
    assert ImageFolder(tmp_path, small_network(classes=2)).labels == [0, 1]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["clean/cat", "clean/dog", "foggy/cat", "foggy/dog"], "or the folders in those"),
        (["images", "masks"], "hardly a class"),
        (["test_x", "train_x", "test_y", "train_y"], "several sets of splits"),
    ],
)
def test_two_folders_are_not_two_classes_by_their_number_alone(folders, message, tmp_path):
    lay_out(tmp_path, *(f"{folder}/a.png" for folder in folders))
    with pytest.raises(ValueError, match=message):
        ImageFolder(tmp_path, small_network(classes=2))


def test_the_pictures_of_an_export_are_no_class(tmp_path):
    lay_out(tmp_path, "images/cat/a.png", "images/dog/a.png", "pictures/cat/a.png")
    assert ImageFolder(tmp_path, small_network(classes=2)).labels == [0, 1]


@pytest.mark.parametrize("folder", [".", "ILSVRC/Data/CLS-LOC", "ILSVRC/Data/CLS-LOC/val"])
def test_kaggles_imagenet(folder, tmp_path):
    lay_out(tmp_path / "ILSVRC/Data/CLS-LOC", "val/v.JPEG", f"train/{TENCH}/a.JPEG", "test/t.JPEG")
    (tmp_path / "LOC_val_solution.csv").write_text(
        f"ImageId,PredictionString\nv,{GOLDFISH} 1 2 3 4 \n"
    )
    assert labels(tmp_path / folder) == [1]


def test_a_list_is_found_beside_a_split_with_a_longer_name(tmp_path):
    (lay_out(tmp_path, "ILSVRC2012_img_val/v.JPEG") / "val.txt").write_text("v.JPEG 65\n")
    assert labels(tmp_path / "ILSVRC2012_img_val") == [65]


def test_the_attack_targets_of_nips_2017_are_no_labels(tmp_path):
    lay_out(tmp_path, "images/a.png")
    (tmp_path / "dev_dataset.csv").write_text("ImageId,TrueLabel,TargetClass\na,306,779\n")
    (tmp_path / "images" / "target_class.csv").write_text("a.png,779\n")
    assert labels(tmp_path / "images") == [305]
