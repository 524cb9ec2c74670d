"""People's own weights, builders and class names, from their files to a classifier."""

import string
import sys

import pytest
import skimage.data
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn
from torchvision.transforms.functional import normalize

import advnoise
from advnoise import models
from tests.helpers import Wrapped, small_network, smooth_images
from tests.test_models import crop_for, save_vit

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PETS = ["cat", "dog", "hamster"]


def trained_on(network, images, passes=30):
    """Only BatchNorm's statistics learn."""
    with torch.no_grad():
        for _ in range(passes):
            network.train()(images)
    return network.eval()


@pytest.fixture
def images():
    return smooth_images(8, 32)


@pytest.fixture
def save(tmp_path):
    def call(network):
        torch.save(network.state_dict(), tmp_path / "net.pt")
        return tmp_path / "net.pt"

    return call


@pytest.fixture
def built(monkeypatch):
    """Load a network as one that a function returns."""

    def call(network, **settings):
        monkeypatch.setattr(sys.modules[__name__], "build", lambda: network, raising=False)
        return models.load(f"{__name__}:build", **settings)

    return call


@pytest.mark.parametrize("classes", [1, 3, 13])
def test_a_timm_network_takes_a_head_of_another_size(classes, images, save):
    network = trained_on(timm.create_model("test_resnet", num_classes=classes), 2 * images - 1)
    model = models.load("test_resnet.r160_in1k", weights=save(network), size=32)
    assert torch.allclose(model(images), network(2 * images - 1), atol=1e-5)
    assert model.class_names is None and model.resizing.crop == 160


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("squeezenet1_1", {}),
        ("googlenet", {"transform_input": True, "init_weights": False}),
    ],
)
def test_a_torchvision_network_does_so_too(name, options, images, save):
    network = torchvision.models.get_model(name, num_classes=3, **options).eval()
    model = models.load(name, weights=save(network), class_names=PETS, size=32)
    assert torch.allclose(model(images), network(normalize(images, MEAN, STD)), atol=1e-6)
    assert model.class_names == PETS


def test_a_transformers_backbone_gets_the_checkpoints_head(images, save, tmp_path):
    save_vit(tmp_path / "base", "ab", "ViTModel")
    network = save_vit(tmp_path / "tuned", PETS)
    model = models.load(str(tmp_path / "base"), weights=save(network), mean=0.3, std=0.2)
    assert torch.allclose(model(images), network((images - 0.3) / 0.2).logits, atol=1e-5)


def test_names_must_be_as_many_as_a_pretrained_networks_classes(tmp_path):
    save_vit(tmp_path, "ab")
    with pytest.raises(ValueError, match=r"3 class names.*2 outputs"):
        models.load(str(tmp_path), class_names=PETS)


def test_a_vision_transformer_runs_at_the_size_it_was_trained_at(images, save):
    network = timm.create_model("test_vit", num_classes=3, img_size=32).eval()
    model = models.load("test_vit", weights=save(network), size=32)
    assert torch.allclose(model(images), network(2 * images - 1), atol=1e-5)


def test_weights_from_plain_pixels_do_not_get_their_librarys_normalisation(images, save):
    network = trained_on(timm.create_model("test_resnet", num_classes=3), images)
    with pytest.raises(ValueError, match="without its library's normalisation"):
        models.load("test_resnet", weights=save(network), size=32)
    model = models.load("test_resnet", weights=save(network), size=32, mean=0, std=1)
    assert torch.equal(model(images), network(images))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"class_names": ["name", *PETS]}, "4 class names.*3 outputs"),
        ({"mean": 0.5}, "both"),
        ({"mean": (124, 116, 104), "std": (58, 57, 57)}, "by 255"),
        ({"mean": (0.5, 0.5), "std": 1}, "3 channels"),
        ({"mean": 0.5, "std": 0}, "above zero"),
        ({"prompt": "a {}"}, "not a CLIP"),
        ({"weights": None, "size": 32}, "its own size"),
    ],
    ids=str,
)
def test_settings_that_do_not_fit_are_refused(settings, message, save):
    weights = save(timm.create_model("test_resnet", num_classes=3))
    with pytest.raises(ValueError, match=message):
        models.load("test_resnet", **{"weights": weights} | settings)


def test_a_head_of_another_kind_needs_a_function(save):
    network = timm.create_model("test_resnet")
    network.fc = nn.Sequential(nn.Dropout(), nn.Linear(network.num_features, 3))
    with pytest.raises(ValueError, match=r"lacks the head.*file\.py:build"):
        models.load("test_resnet", weights=save(network))
    with pytest.raises(ValueError, match="is a file, not a network's name"):
        models.load(str(save(network)))


def test_files_of_one_name_each_import_their_own_neighbours(tmp_path):
    for classes in (2, 3):
        folder = tmp_path / f"run {classes}"
        folder.mkdir()
        (folder / "pet_config.py").write_text(f"CLASSES = {classes}")
        (folder / "model.py").write_text(
            "import pet_config, torch\nbuild = lambda: torch.nn.Linear(4, pet_config.CLASSES)"
        )
        assert models.load(f"{folder / 'model.py'}:build").out_features == classes
        assert str(folder) not in sys.path
    with pytest.raises(AttributeError, match="no function 'make'"):
        models.load(f"{folder / 'model.py'}:make")
    with pytest.raises(FileNotFoundError, match=r"other\.py"):
        models.load(f"{folder / 'other.py'}:build")


def bare_vit():
    return timm.create_model("test_vit", img_size=32).eval()


NETWORKS = {
    "own": small_network,
    "timm": lambda: timm.create_model("test_resnet"),
    "resized first": lambda: nn.Sequential(nn.Upsample(16, mode="bicubic"), small_network()),
}


@pytest.mark.parametrize("passes", [1, 30])
@pytest.mark.parametrize("kind", NETWORKS)
def test_a_builder_is_refused_only_if_it_was_trained_on_other_images(kind, passes, built, images):
    plain = trained_on(NETWORKS[kind](), images, passes)
    assert built(plain) is plain
    network = trained_on(NETWORKS[kind](), normalize(images, MEAN, STD), passes)
    with pytest.raises(ValueError, match="normalises nothing, but its first BatchNorm"):
        built(network)
    model = built(network, mean=MEAN, std=STD)
    assert torch.allclose(model(images), network(normalize(images, MEAN, STD)), atol=1e-5)


def test_googlenets_own_shift_is_no_normalisation(built):
    network = torchvision.models.googlenet(transform_input=True, init_weights=False)
    trained_on(network.conv1, 2 * smooth_images(8, 32) - 1)
    with pytest.raises(ValueError, match="normalises nothing"):
        built(network)


def test_a_librarys_network_without_batchnorm_must_be_told(built, images):
    network = bare_vit()
    with pytest.raises(ValueError, match=r"--mean 0\.5,0\.5,0\.5 --std 0\.5,0\.5,0\.5"):
        built(network)
    assert built(network, mean=0, std=1) is network
    assert built(models.declare_normalization(network, 0, 1)) is network
    model = built(models.declare_normalization(network, 0.5, 0.25))
    assert torch.allclose(model(images), network(4 * images - 2), atol=1e-5)
    assert models.normalization_of(model) is None


@pytest.mark.parametrize(
    "wrap",
    [
        lambda network: models.Preprocessed(network, MEAN, STD),
        lambda network: nn.Sequential(torchvision.transforms.Normalize(MEAN, STD), network),
        lambda network: Wrapped(network, lambda x: x - 0.13),
        lambda network: Wrapped(network, lambda x: (x - x.mean()) / x.std()),
    ],
)
def test_a_builder_that_normalises_is_left_alone_and_is_not_normalised_twice(wrap, built):
    network = wrap(bare_vit())
    assert built(network) is network
    with pytest.raises(ValueError, match="normalises its images itself"):
        built(network, mean=MEAN, std=STD)


def test_a_builder_that_tells_nothing_loads_and_says_so(built, log):
    network = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten())
    assert built(network) is network and "taken to need no normalisation" in log.text
    with pytest.raises(ValueError, match="grey images"):
        built(network, mean=MEAN, std=STD)


@pytest.mark.hub
def test_a_bare_pretrained_network_is_refused(built):
    with pytest.raises(ValueError, match=r"--mean 0\.485,0\.456,0\.406 --std 0\.229,0\.224,0\.225"):
        built(timm.create_model("resnet18.tv_in1k", pretrained=True))


def save_clip(folder, kind="CLIP"):
    """A random model, whose tokenizer knows single letters."""
    letters = [letter + end for letter in f"{string.ascii_lowercase}.{{}}" for end in ("", "</w>")]
    vocabulary = {word: i for i, word in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    tower |= {"num_hidden_layers": 1}
    end = len(vocabulary) - 1
    text = {"vocab_size": end + 1, "max_position_embeddings": 64}
    text |= {"bos_token_id": end - 1, "eos_token_id": end, "pad_token_id": end}
    config = getattr(transformers, f"{kind}Config")(
        text_config=tower | text, vision_config=tower | {"image_size": 32, "patch_size": 8}
    )
    network = getattr(transformers, f"{kind}Model")(config)
    network.logit_scale.data.fill_(3)
    getattr(network, "logit_bias", torch.zeros(1)).data.fill_(-1)
    network.save_pretrained(folder)
    square = {"height": 32, "width": 32}
    sizes = {"size": {"shortest_edge": 32}, "crop_size": square} if kind == "CLIP" else {}
    getattr(transformers, f"{kind}ImageProcessor")(**sizes or {"size": square}).save_pretrained(
        folder
    )
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return save_clip(tmp_path_factory.mktemp("clip"))


@pytest.mark.parametrize("prompt", [None, "a sketch of a {}"])
@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
def test_zero_shot_scores_are_those_of_transformers_pipeline(kind, prompt, tmp_path):
    name, picture = save_clip(tmp_path, kind), Image.fromarray(skimage.data.chelsea())
    pipeline = transformers.pipeline("zero-shot-image-classification", name, device="cpu")
    template = {} if prompt is None else {"hypothesis_template": prompt}
    theirs = {one["label"]: one["score"] for one in pipeline(picture, PETS, **template)}
    model = models.load(name, class_names=PETS, prompt=prompt)
    logits = model(crop_for(model, picture))[0]
    ours = logits.softmax(0) if kind == "CLIP" else logits.sigmoid()
    assert ours.tolist() == pytest.approx([theirs[pet] for pet in PETS], rel=0.02)
    assert max(theirs.values()) > 1.1 * min(theirs.values())


def test_a_zero_shot_classifier_is_attacked_by_a_classs_name(clip, images):
    model = models.load(clip, class_names=PETS)
    moved = advnoise.targeted_bim(model, images, "hamster", eps=0.1)
    assert (model(moved).softmax(1)[:, 2] > model(images).softmax(1)[:, 2]).all()


def test_a_file_of_folder_names_gives_the_same_prompts(clip, images, tmp_path):
    (tmp_path / "classes.txt").write_text("n02123045 tabby_cat\r\ngreat_dane\r\n\r\n", "utf-8-sig")
    given = tmp_path / "classes.txt", {"great dane": 1, "tabby cat": 0}
    assert torch.equal(*(models.load(clip, class_names=names)(images) for names in given))


def test_several_prompts_are_averaged_as_embeddings(clip):
    def texts(prompt):
        return models.load(clip, class_names=PETS, prompt=prompt).network.texts

    expected = nn.functional.normalize(texts("a {}") + texts("the big {}."))
    assert torch.allclose(
        nn.functional.normalize(texts(["a {}", "the big {}."])), expected, atol=1e-6
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "--classes"),
        ({"class_names": ["Class name", *PETS]}, "heading"),
        ({"class_names": PETS, "prompt": "a photo"}, "where the class's name goes"),
        ({"class_names": ["cat", "dog" * 30]}, "64 tokens"),
    ],
)
def test_zero_shot_needs_names_and_prompts_that_it_can_read(clip, settings, message):
    with pytest.raises(ValueError, match=message):
        models.load(clip, **settings)
