"""Networks by name. The tests marked `hub` download small pretrained weights."""

import os
import sys
from pathlib import Path

import pytest
import skimage.data
import torch
import torchvision
from safetensors.torch import save_file

import advnoise
from advnoise import models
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
    import transformers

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
