"""Classifiers from torchvision, timm and transformers, each with its library's preprocessing."""

import os
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple
from unittest.mock import patch

from torch import nn

from advnoise._helpers.extras import require
from advnoise.models import recipes

TIMM_SOURCES = ("hf-hub:", "hf_hub:", "local-dir:")
IMAGENET_CLASSES = 1000
# timm lists the image towers of CLIP and its kin with their embedding's width as num_classes.
# These are all the widths in timm 1.1, where no classifier has one of them.
_EMBEDDING_WIDTHS = (384, 512, 640, 768, 1024, 1152, 1280)
STATE_NORMALIZATION = (
    "Give the mean and std that it was trained with (mean= and std=, or --mean and --std): 0 and 1 "
    "for plain pixels."
)


class Parts(NamedTuple):
    """A bare network, and what ``Preprocessed`` needs to wrap it."""

    network: nn.Module
    class_names: list[str] | None
    recipe: dict[str, Any]
    classes: int | None = None
    """The size of a head that came from the user's checkpoint."""


def imagenet_class_names() -> list[str]:
    """The names of ImageNet's 1,000 classes, in index order.

    Example:
        >>> advnoise.models.imagenet_class_names()[2]
        'great white shark'
    """
    from torchvision.models import ResNet18_Weights

    return list(ResNet18_Weights.IMAGENET1K_V1.meta["categories"])


def has_background(class_names: Sequence[str]) -> bool:
    """Whether these are ImageNet's classes after one for nothing, as TensorFlow numbers them."""
    return len(class_names) == IMAGENET_CLASSES + 1 and "background" in class_names[0].lower()


def torchvision_weights(name: str) -> Any:
    import torchvision

    weights = torchvision.models.get_model_weights(name)
    return getattr(weights, "IMAGENET1K_V1", weights.DEFAULT)


def from_torchvision(name: str) -> Parts:
    import torchvision

    chosen = torchvision_weights(name)
    # torchvision would unpickle the download without restriction.
    with patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
        network = torchvision.models.get_model(name, weights=chosen)
    return Parts(network, chosen.meta["categories"], recipes.of_torchvision(chosen.transforms()))


def timm_with(name: str) -> Any:
    """timm itself, if it has a network of this name."""
    timm = require("timm", f"{name!r} is not a torchvision network, and looking it up in timm")
    if not name.startswith(TIMM_SOURCES) and not timm.is_model(name):
        close = get_close_matches(name, timm.list_pretrained())
        raise ValueError(
            f"No network is named {name!r}." + (f" Did you mean {close}?" if close else "")
        )
    return timm


def from_timm(name: str) -> Parts:
    timm = timm_with(name)
    network = timm.create_model(name, pretrained=True)
    config = network.pretrained_cfg
    names = _timm_class_names(name, network.num_classes, config.get("label_names"))
    if network.num_classes != config["num_classes"]:
        raise _no_classifier(name, "timm would give it a new, random head")
    if config.get("tag") == "fb_dino":  # timm lists these ResMLPs with 1,000 classes
        raise _no_classifier(name, "DINO trains without labels")
    return Parts(network, names, recipes.of_timm(timm.data.resolve_data_config({}, config)))


def from_transformers(name: str) -> Parts:
    transformers = require("transformers", f"Loading {name!r}")
    network = complete(transformers.AutoModelForImageClassification, name)
    config = network.config
    if not config.num_labels:
        raise _no_classifier(name, "it puts out features")
    names: Any = [config.id2label[index] for index in range(config.num_labels)]
    if config.model_type == "timm_wrapper":
        unnamed = names[0] == "LABEL_0"  # transformers' placeholder
        names = _timm_class_names(name, len(names), None if unnamed else names)
    return Parts(network, names, transformers_recipe(name, config))


def complete(kind: Any, name: str) -> Any:
    """A transformers model of this class, with every weight from its checkpoint."""
    network, loading = kind.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
    if random := sorted(k for k in loading["missing_keys"] if "num_batches_tracked" not in k):
        raise _no_classifier(name, f"its checkpoint lacks {random[:3]}, which would be random")
    # transformers keeps a checkpoint's half precision, in which small gradients vanish.
    return network.float()


def transformers_recipe(name: str, config: Any) -> dict[str, Any]:
    transformers = require("transformers", f"Loading {name!r}")
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    if config.model_type == "timm_wrapper":
        return recipes.of_timm(processor.data_config)
    return recipes.of_processor(processor, getattr(config, "num_channels", 3))


def _timm_class_names(name: str, classes: int, stated: list[str] | None) -> list[str] | None:
    if not classes:
        raise _no_classifier(name, "it puts out features")
    if not stated and classes in _EMBEDDING_WIDTHS:
        raise _no_classifier(name, f"its {classes} outputs have no label_names, as an embedding's")
    return stated or (imagenet_class_names() if classes == IMAGENET_CLASSES else None)


def _no_classifier(name: str, reason: str) -> ValueError:
    return ValueError(
        f"{name!r} is not a trained classifier: {reason}. Choose one that was fine-tuned for "
        "classification, or give your own checkpoint (weights=, or --weights)."
    )
