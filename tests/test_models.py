"""Networks by name. The tests marked `hub` download small pretrained weights."""

import argparse
import json
import os
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import advnoise
from advnoise import models
from advnoise.data.resizing import centre_crop
from advnoise.models import recipes
from tests.helpers import agreement, small_network


@pytest.fixture(scope="module")
def photographs():
    folder = Path(skimage.data.__file__).parent
    return torch.stack(
        [advnoise.data.read_image(folder / name, 224) for name in ("chelsea.png", "coffee.png")]
    )


@pytest.mark.parametrize("name", [*models.PAPER_NETWORKS, "squeezenet"])
def test_the_sources_networks_ask_for_v1_weights_without_pickled_code(name, monkeypatch):
    asked = []

    def download(weights, **_):
        asked.append((weights.name, os.environ.get("TORCH_FORCE_WEIGHTS_ONLY_LOAD")))
        return {}

    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", download)
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", lambda *_, **__: None)
    with torch.device("meta"):
        model = models.load(name)
        assert model(torch.rand(1, 3, 256, 256)).shape == (1, 1000)
    assert asked == [("IMAGENET1K_V1", "1")] and model.class_names[2] == "great white shark"


@pytest.mark.hub
def test_a_real_network_is_attacked_as_torchattacks_does(photographs):
    torchattacks = pytest.importorskip("torchattacks")
    model = models.load("resnet18.tv_in1k")
    labels = model(photographs).argmax(1)
    assert "cat" in model.class_names[labels[0]] and model.class_names[labels[1]] == "espresso"
    # In float32, rounding flips a few signs at each step, and the two paths drift apart.
    model, images = model.double(), photographs.double()
    theirs = torchattacks.BIM(model, eps=4 / 255, alpha=1 / 255, steps=5)(images, labels)
    assert (
        agreement(
            advnoise.bim(model, images, labels, eps=4 / 255, step_size=1 / 255, steps=5), theirs
        )
        > 0.999
    )


def test_a_transformers_network_matches_its_own_processor(photographs, tmp_path):
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16,
        id2label={0: "cat", 1: "cup, mug"},
    )  # fmt: skip
    network = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(
        image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.1]
    )
    network.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    model = models.load(str(tmp_path))
    expected = network(**processor((photographs * 255).round().byte(), return_tensors="pt")).logits
    assert torch.allclose(model(photographs), expected, atol=1e-4)
    moved = advnoise.targeted_bim(model, photographs, "mug", eps=0.1)
    assert (model(moved).diff() > expected.diff()).all()


def test_a_users_checkpoint_loads_in_its_usual_forms(tmp_path):
    state = small_network().state_dict()
    save_file(state, tmp_path / "a.safetensors")
    torch.save(
        {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}}, tmp_path / "b.pt"
    )
    for name in ("a.safetensors", "b.pt"):
        model = models.load("tests.helpers:small_network", weights=tmp_path / name)
        assert torch.equal(model[0].weight, state["0.weight"]) and not model.training
    torch.save(small_network(), tmp_path / "whole.pt")
    with pytest.raises(ValueError, match="pickled code"):
        models.load("tests.helpers:small_network", weights=tmp_path / "whole.pt")


def test_an_unknown_name_and_a_missing_extra_name_the_fix(monkeypatch):
    with pytest.raises(ValueError, match=r"Did you mean.*resnet18"):
        models.load("resnt18.tv_in1k")
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[timm\]"'):
        models.load("resnet18.tv_in1k")


@pytest.fixture(scope="module")
def pictures():
    """One wide and one tall, with odd sides so that every rounding shows."""
    cat, coffee = Image.fromarray(skimage.data.chelsea()), Image.fromarray(skimage.data.coffee())
    return [cat, coffee.resize((333, 501))]


class Echo(nn.Module):
    def forward(self, images):
        return images.flatten(1)


def crop_for(model, picture):
    pixels = np.array(centre_crop(picture, model.input_size, model.resizing))
    return torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255


def assert_preprocesses_like(recipe, transform, pictures):
    """The network's input differs from its library's by no more than rounding to 8 bits does."""
    model = models.Preprocessed(Echo(), **recipe)
    for picture in pictures:
        expected = transform(picture)
        levels = 255 * model.std * (model(crop_for(model, picture)).view_as(expected) - expected)
        assert levels.abs().mean() < 0.2


@pytest.mark.parametrize("name", ["resnet18", "inception_v3", "efficientnet_b1", "swin_t"])
def test_torchvisions_recipes_are_followed(name, pictures):
    transform = torchvision.models.get_model_weights(name).IMAGENET1K_V1.transforms()
    assert_preprocesses_like(recipes.of_torchvision(transform), transform, pictures)


@pytest.mark.parametrize(
    "config",
    [
        {"crop_pct": 0.95, "interpolation": "bicubic"},
        {"crop_pct": 1.0, "crop_mode": "squash", "input_size": (3, 96, 128)},
        {"crop_pct": 0.9, "input_size": (3, 128, 96)},
        {"crop_pct": 1.0, "crop_mode": "border"},
        {"crop_pct": 1.15, "interpolation": "lanczos"},
    ],
    ids=str,
)
def test_timms_recipes_are_followed(config, pictures):
    config = timm.data.resolve_data_config(config)
    assert_preprocesses_like(
        recipes.of_timm(config), timm.data.create_transform(**config), pictures
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {}),
        ("DeiT", {}),
        ("Bit", {"size": {"shortest_edge": 255}}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("Levit", {}),
        ("PoolFormer", {}),
        ("EfficientNet", {"resample": 0}),
        ("MobileViT", {}),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
    ],
    ids=str,
)
def test_transformers_recipes_are_followed(kind, settings, pictures):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    assert_preprocesses_like(
        recipes.of_processor(processor, 3),
        lambda picture: processor(picture, return_tensors="pt").pixel_values[0],
        pictures,
    )


def test_a_processor_that_cannot_be_followed_is_refused():
    processor = transformers.DonutImageProcessor(size={"height": 128, "width": 96})
    with pytest.raises(ValueError, match="DonutImageProcessor does more"):
        recipes.of_processor(processor, 3)


@pytest.mark.parametrize("size", [(451, 300), (56, 56), (64, 64)])
@pytest.mark.parametrize("resize", [50, 56, 64])
def test_a_margin_surrounds_the_same_crop(size, resize, pictures):
    picture = pictures[0].resize(size)
    plain, roomy = (
        np.array(centre_crop(picture, 56, models.Resizing(resize=resize, crop=56, margin=margin)))
        for margin in (0, 4)
    )
    assert np.abs(roomy[4:-4, 4:-4].astype(int) - plain).max() <= 1


def save_timm(folder, classes, **config):
    network = timm.create_model("test_resnet", num_classes=classes).eval()
    timm.models._hub.save_for_hf(network, folder, safe_serialization=True)
    saved = json.loads((folder / "config.json").read_text())
    saved["pretrained_cfg"] |= {"crop_pct": 0.9, "interpolation": "bicubic"}
    (folder / "config.json").write_text(json.dumps(saved | config))
    return network


@pytest.mark.parametrize("source", ["hf-hub:", "local-dir:", ""])
def test_a_timm_repository_loads_with_its_recipe(source, tmp_path, monkeypatch):
    network = save_timm(tmp_path, 2, label_names=["cat", "cup"])
    monkeypatch.setattr(
        timm.models._hub,
        "hf_hub_download",
        lambda *a, filename=None, **_: tmp_path / (filename or a[1]),
    )
    model = models.load("hf-hub:owner/name" if source == "hf-hub:" else f"{source}{tmp_path}")
    assert model.resizing == models.Resizing(resize=177, crop=160, interpolation="bicubic")
    images = torch.rand(2, 3, 160, 160)
    assert torch.allclose(model(images), network(2 * images - 1), atol=1e-5)
    assert model.class_names == ["cat", "cup"]


@pytest.mark.parametrize(
    ("classes", "config", "reason"),
    [
        (0, {}, "features"),
        (512, {}, "embedding"),
        (2, {"model_args": {"num_classes": 5}}, "random"),
    ],
)
def test_a_timm_backbone_is_refused(classes, config, reason, tmp_path):
    save_timm(tmp_path, classes, **config)
    with pytest.raises(ValueError, match=f"not a trained classifier.*{reason}"):
        models.load(f"local-dir:{tmp_path}")


def save_vit(folder, names, kind="ViTForImageClassification", dtype=torch.float32):
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16,
        image_size=32, id2label=dict(enumerate(names)),
    )  # fmt: skip
    network = getattr(transformers, kind)(config).eval().to(dtype)
    network.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return network.float()


def test_a_transformers_backbone_is_refused(tmp_path):
    save_vit(tmp_path, "ab", "ViTModel")
    with pytest.raises(ValueError, match=r"not a trained classifier.*classifier\.bias"):
        models.load(str(tmp_path))


def test_only_imagenets_background_class_is_left_out(tmp_path):
    network = save_vit(tmp_path / "a", ["background", *models.imagenet_class_names()])
    model, images = models.load(str(tmp_path / "a")), torch.rand(2, 3, 32, 32)
    assert torch.allclose(model(images), network(2 * images - 1).logits[:, 1:], atol=1e-5)
    assert model.class_names == models.imagenet_class_names()
    save_vit(tmp_path / "b", ["background", "tumour"])
    assert models.load(str(tmp_path / "b"))(images).shape == (2, 2)


def half_network():
    return small_network().half()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_take_float32_images(dtype, tmp_path):
    network, images = save_vit(tmp_path, "abc", dtype=dtype), torch.rand(2, 3, 32, 32)
    assert torch.allclose(
        models.load(str(tmp_path))(images), network(2 * images - 1).logits, atol=1e-5
    )
    own = small_network().to(dtype).eval()
    assert torch.equal(
        models.Preprocessed(own, 0.3, 0.7)(images), own(((images - 0.3) / 0.7).to(dtype))
    )
    assert models.load(f"{__name__}:half_network")(images).shape == (2, 10)


def test_an_ensemble_knows_the_recipe_that_its_networks_share():
    resizing = models.Resizing(resize=17, crop=16)
    one = models.Preprocessed(small_network(), resizing=resizing)
    assert (models.Ensemble(one, one).input_size, models.Ensemble(one).resizing) == (
        (16, 16),
        resizing,
    )
    assert models.input_shape(models.Ensemble(one, small_network()))[1] is None


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def wrapped_network():
    return models.Preprocessed(small_network())


CHECKPOINTS = {
    "timm": lambda state: {
        "state_dict": state,
        "args": argparse.Namespace(output=Path("runs")),
        "metric": np.float64(0.7),
        "history": defaultdict(list, loss=[np.ones(2)]),
    },
    "criterion": lambda state: prefixed("net.", state) | {"criterion.weight": torch.ones(10)},
    "ema first": lambda state: (
        prefixed("ema.", small_network().state_dict()) | prefixed("model.", state)
    ),
    "compiled": lambda state: {"model": prefixed("module.model._orig_mod.", state)},
    "wrapper": lambda state: prefixed("network.", state),
}


@pytest.mark.parametrize("function", ["tests.helpers:small_network", f"{__name__}:wrapped_network"])
@pytest.mark.parametrize("form", CHECKPOINTS)
def test_checkpoints_load_as_scripts_save_them(form, function, tmp_path):
    network, images = small_network().eval(), torch.rand(2, 3, 16, 16)
    torch.save(CHECKPOINTS[form](network.state_dict()), tmp_path / "a.pt")
    assert torch.equal(models.load(function, weights=tmp_path / "a.pt")(images), network(images))


def test_lightnings_own_checkpoint_loads(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, output):
            super().__init__()
            self.save_hyperparameters()
            self.model, self.loss = small_network(), nn.CrossEntropyLoss(torch.ones(10))

    module, trainer = Module(tmp_path), lightning.Trainer(accelerator="cpu", logger=False)
    trainer.strategy.connect(module)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    model = models.load("tests.helpers:small_network", weights=tmp_path / "a.ckpt")
    assert torch.equal(model[0].weight, module.model[0].weight)


def test_mnasnet_gets_the_version_that_it_asks_for(tmp_path):
    network = torchvision.models.mnasnet0_5()
    torch.save(nn.DataParallel(network).state_dict(), tmp_path / "a.pt")
    save_file(network.state_dict(), tmp_path / "a.safetensors")
    for name in ("a.pt", "a.safetensors"):
        model = models.load("torchvision.models:mnasnet0_5", weights=tmp_path / name)
        assert torch.equal(model.layers[0].weight, network.layers[0].weight)


def test_checkpoints_that_do_not_fit_are_refused(tmp_path):
    state, path = small_network().state_dict(), tmp_path / "a.pt"
    for content, reason in (
        (prefixed("model.", state) | {"mean": torch.ones(3)}, r"\['mean'\] beside"),
        (prefixed("teacher.", state) | prefixed("student.", state), "beside"),
        (small_network(classes=3).state_dict(), "does not fit"),
        (dict(list(state.items())[:-1]), "does not fit"),
        ({"epoch": 3}, "no state dict"),
        (torch.ones(3), "no state dict"),
        ({"state_dict": state, "loss": nn.MSELoss()}, "pickled code"),
    ):
        torch.save(content, path)
        with pytest.raises(ValueError, match=reason):
            models.load("tests.helpers:small_network", weights=path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="damaged"):
        models.load("tests.helpers:small_network", weights=path)


def test_a_folder_is_read_with_the_networks_recipe(pictures, tmp_path):
    save_timm(tmp_path / "net", 2)
    transform = timm.data.create_transform(
        160, crop_pct=0.9, interpolation="bicubic", normalize=False
    )
    pictures[0].save(tmp_path / "cat.png")
    model = models.load(f"local-dir:{tmp_path / 'net'}")
    image = advnoise.data.ImageFolder(tmp_path / "cat.png", model)[0]
    assert (255 * image - transform(pictures[0])).abs().mean() < 0.2
    assert torch.equal(
        image, advnoise.data.read_image(tmp_path / "cat.png", resizing=model.resizing)
    )


def test_wordnet_ids_allow_for_a_background_class(tmp_path):
    (tmp_path / "n01443537").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "n01443537" / "a.png")
    names = ["background", *models.imagenet_class_names()]
    (label,) = advnoise.data.ImageFolder(tmp_path, class_names=names).labels
    assert names[label] == "goldfish"


@pytest.mark.parametrize("channels", [1, 3])
def test_a_perceptron_shows_its_channels_by_its_inputs(channels):
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(channels * 28 * 28, 10))
    model = advnoise.models.Preprocessed(network, size=28)
    assert advnoise.models.input_shape(model) == (channels, (28, 28))
    assert advnoise.models.input_shape(network, 28) == (channels, (28, 28))
