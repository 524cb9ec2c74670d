"""A library's architecture with the user's weights, and so with a head of any size."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from advnoise._helpers.extras import require
from advnoise.models import pretrained, recipes
from advnoise.models.checkpoints import fill, network_state, read_checkpoint
from advnoise.models.pretrained import IMAGENET_CLASSES, Parts

Weights = str | os.PathLike[str]

_MARKER = 13  # any number of classes that no other layer has as its width
# With their ImageNet weights, torchvision builds these two to shift their input.
_INCEPTIONS = ("googlenet", "inception_v3")
_AUXILIARY_HEADS = {"aux1", "aux2", "AuxLogits"}  # theirs, which only training uses


def from_torchvision(name: str, weights: Weights, size: int | None) -> Parts:
    import torchvision

    chosen = pretrained.torchvision_weights(name)
    recipe, saved = recipes.of_torchvision(chosen.transforms()), read_checkpoint(weights)
    options: dict[str, Any] = {}
    if name in _INCEPTIONS:
        options = {"transform_input": True, "aux_logits": False, "init_weights": False}
        saved = {k: v for k, v in saved.items() if _AUXILIARY_HEADS.isdisjoint(k.split("."))}
    elif name.startswith("vit_"):
        options = {"image_size": size or recipe["resizing"].crop}
    build = partial(torchvision.models.get_model, name, **options)
    return _filled(lambda classes: build(num_classes=classes), saved, weights, recipe)


def from_timm(name: str, weights: Weights, size: int | None) -> Parts:
    timm = pretrained.timm_with(name)
    config = timm.create_model(name, num_classes=0).pretrained_cfg
    options = {"img_size": size} if size and config.get("fixed_input_size") else {}
    recipe = recipes.of_timm(timm.data.resolve_data_config({}, config))
    build = partial(timm.create_model, name, **options)
    saved = read_checkpoint(weights)
    return _filled(lambda classes: build(num_classes=classes), saved, weights, recipe)


def from_transformers(name: str, weights: Weights, size: int | None) -> Parts:
    transformers = require("transformers", f"Loading {name!r}")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if size and hasattr(config, "image_size"):
        config.image_size = size

    def build(classes: int) -> Any:
        config.num_labels = classes
        kind = transformers.AutoModelForImageClassification
        return kind.from_config(config, trust_remote_code=False).float()

    recipe = pretrained.transformers_recipe(name, config)
    return _filled(build, read_checkpoint(weights), weights, recipe)


def _filled(
    build: Callable[[int], nn.Module],
    saved: Mapping[str, Any],
    path: Weights,
    recipe: dict[str, Any],
) -> Parts:
    """The network with as many classes as the checkpoint's head has."""
    marked = build(_MARKER)
    state = network_state(marked, saved, path)
    head = [key for key, value in marked.state_dict().items() if value.shape[:1] == (_MARKER,)]
    if not head or head[-1] not in state:
        raise ValueError(
            f"{path} does not fit the network: it lacks the head, {head[-2:]}. For a head or an "
            "architecture of your own, name a function that builds it, as in 'file.py:build'."
        )
    classes = len(state[head[-1]])
    network = build(classes)
    fill(network, state, path)
    names = pretrained.imagenet_class_names() if classes == IMAGENET_CLASSES else None
    return Parts(network, names, recipe, classes)
