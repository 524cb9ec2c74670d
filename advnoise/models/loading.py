"""Networks by name."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import nn

from advnoise._helpers.settings import check_count
from advnoise.models import fine_tuned, pretrained, zero_shot
from advnoise.models.builders import from_function, names_function
from advnoise.models.inputs import Stem
from advnoise.models.normalization import PLAIN, PerChannel, as_numbers, same
from advnoise.models.pretrained import STATE_NORMALIZATION, Parts, has_background
from advnoise.models.wrappers import Preprocessed, input_shape
from advnoise.threat.pixels import Normalization

PAPER_NETWORKS = (
    *("alexnet", "vgg11", "vgg19", "resnet18"),
    *("resnet152", "densenet161", "googlenet", "mobilenet_v2"),
)
"""The networks of the study of Karpenko and Ovchinnikov (2021)."""
_ALIASES = {"squeezenet": "squeezenet1_1"}

ClassNames = Sequence[str] | Mapping[int, str] | Mapping[str, int] | str | os.PathLike[str]


def load(
    name: str,
    *,
    weights: str | os.PathLike[str] | None = None,
    class_names: ClassNames | None = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
    size: int | None = None,
    prompt: str | Sequence[str] | None = None,
    device: torch.device | str | None = None,
) -> nn.Module:
    """A classifier in eval mode that takes [0, 1] images.

    One from a library knows that library's resize and crop. :doc:`/models` has the details.

    Args:
        name: One of these kinds.

            - torchvision, always with its V1 weights: ``"resnet152"``
            - timm: ``"resnet18.tv_in1k"``, ``"hf-hub:owner/name"`` or ``"local-dir:folder"``
            - transformers, from the Hugging Face hub or a folder: ``"google/vit-base-patch16-224"``
            - CLIP or SigLIP, likewise, for zero-shot use: ``"openai/clip-vit-base-patch32"``
            - ``"file.py:function"`` or ``"module:function"``: your function builds the network.
        weights: Your own, as a safetensors or PyTorch checkpoint. Pickled code is refused. A
            library's network gets a head with as many classes as the checkpoint has.
        class_names: One per output, in order: a list, a dict between names and indices, or a text
            file with a line for each. For CLIP, the classes to choose from.
        mean: What was subtracted from [0, 1] images in training: one value, or one per channel.
            By default the library's. A function's network gets none, and is refused if it shows
            that it needs one.
        std: What they were then divided by. ``mean=0, std=1`` says that nothing was normalised.
        size: The side of the images that your own network or weights were trained on.
        prompt: For CLIP, a sentence with ``{}`` for the class's name, or several to average.
            By default ``"This is a photo of {}."``
        device: Where to put the network.

    Example:
        >>> network = advnoise.models.load("resnet18.tv_in1k")  # doctest: +SKIP
        >>> network.class_names[2]  # doctest: +SKIP
        'great white shark'
        >>> pets = advnoise.models.load(
        ...     "resnet18.tv_in1k", weights="pets.pt", class_names=["cat", "dog"]
        ... )  # doctest: +SKIP
    """
    names, normalization = _listed(class_names), _normalization(mean, std)
    check_count("size", size)
    if name.endswith((".py", ".pt", ".pth", ".ckpt", ".safetensors")) and os.path.isfile(name):
        raise ValueError(
            f"{name} is a file, not a network's name. Name a function, as in 'file.py:build', or "
            "an architecture, and give a checkpoint beside it (weights=, or --weights)."
        )
    name = _ALIASES.get(name.lower(), name)
    clip = names_clip(name)
    if prompt is not None and not clip:
        raise ValueError(f"prompt has no effect on {name!r}, which is not a CLIP model.")
    if names_function(name):
        network = from_function(name, weights, normalization, size)
    elif size and (clip or weights is None):
        raise ValueError(
            f"{name!r} has its own size. size goes with a classifier that you trained."
        )
    elif clip:
        network = _wrapped(zero_shot.from_clip(name, weights, names, prompt), normalization)
    elif weights is None:
        network = _wrapped(_PRETRAINED[_library(name)](name.removeprefix("timm/")), normalization)
        _check_names(names, len(network.class_names or ()), repr(name))
    else:
        parts = _FINE_TUNED[_library(name)](name.removeprefix("timm/"), weights, size)
        _check_names(names, parts.classes, f"the head in {weights}")
        if normalization is None:
            _check_keeps_normalization(parts, weights)
        network = _wrapped(parts, normalization, size)
    if names is not None:
        vars(network)["class_names"] = names
    if normalization and max(map(len, as_numbers(normalization))) > input_shape(network)[0]:
        raise ValueError(f"{name} takes grey images, so give one mean and one std.")
    return network.to(device).eval()


def names_clip(name: str) -> bool:
    """Whether a name is that of a zero-shot classifier, and so takes a prompt."""
    return not names_function(name) and _library(name) == "transformers" and zero_shot.is_clip(name)


_PRETRAINED = {
    "torchvision": pretrained.from_torchvision,
    "timm": pretrained.from_timm,
    "transformers": pretrained.from_transformers,
}
_FINE_TUNED = {
    "torchvision": fine_tuned.from_torchvision,
    "timm": fine_tuned.from_timm,
    "transformers": fine_tuned.from_transformers,
}


def _library(name: str) -> str:
    import torchvision

    if name in torchvision.models.list_models(torchvision.models):
        return "torchvision"
    on_the_hub = "/" in name and not name.startswith(("timm/", *pretrained.TIMM_SOURCES))
    return "transformers" if on_the_hub or os.path.isdir(name) else "timm"


def _listed(class_names: ClassNames | None) -> list[str] | None:
    from advnoise.data.class_names import in_output_order, read_class_names  # data imports models

    if isinstance(class_names, str | os.PathLike):
        return read_class_names(Path(class_names))
    return None if class_names is None else in_output_order(class_names)


def _normalization(mean: PerChannel | None, std: PerChannel | None) -> Normalization | None:
    if mean is None and std is None:
        return None
    if mean is None or std is None:
        raise ValueError("Give both the mean and the std, or neither.")
    means, stds = as_numbers((mean, std))
    if not {len(means), len(stds)} <= {1, 3}:
        raise ValueError("The mean and the std are each one value, or one for each of 3 channels.")
    if not all(0 <= value <= 1 for value in (*means, *stds)):
        raise ValueError(
            "The mean and the std are those of images in [0, 1]. Divide values for 0..255 by 255."
        )
    return means, stds


def _check_names(names: list[str] | None, outputs: int | None, owner: str) -> None:
    if names is not None and outputs and len(names) != max(outputs, 2):  # one logit tells two apart
        raise ValueError(
            f"There are {len(names)} class names, but {owner} has {outputs} outputs. Give one name "
            "for each, with no heading and no 'background' that the model lacks."
        )


def _check_keeps_normalization(parts: Parts, weights: object) -> None:
    has_one = not same((parts.recipe["mean"], parts.recipe["std"]), PLAIN)
    if has_one and Stem.of(parts.network.eval()).saw_plain_pixels:
        raise ValueError(
            f"By its first BatchNorm, {weights} may have been trained without its library's "
            f"normalisation.\n{STATE_NORMALIZATION}"
        )


def _wrapped(
    parts: Parts, normalization: Normalization | None, size: int | None = None
) -> Preprocessed:
    names, recipe = parts.class_names, parts.recipe
    if normalization is not None:
        recipe = recipe | {"mean": normalization[0], "std": normalization[1]}
    if names and has_background(names):
        # timm drops this class too, so that ImageNet's usual labels fit every network.
        names, recipe = names[1:], recipe | {"background": True}
    return Preprocessed(parts.network, size=size, class_names=names, **recipe)
