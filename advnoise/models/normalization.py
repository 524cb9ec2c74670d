"""Saying once that a model takes normalised images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from advnoise._helpers.torch_private import uncompiled
from advnoise.threat.pixels import Normalization, PixelSpace

PerChannel = float | Sequence[float] | Tensor
PLAIN: Normalization = ((0.0,), (1.0,))
_MARK = "advnoise_normalization"


def declare_normalization[M](model: M, mean: PerChannel, std: PerChannel) -> M:
    """Mark a model as one that gets ``(pixels - mean) / std`` from your loaders.

    Every call with this model then runs as with ``normalization=(mean, std)``. Its output and its
    ``state_dict`` do not change. For images that are not normalised yet, use :class:`Preprocessed`.

    Args:
        model: A module or a function. The mark holds for its copies too, and for a
            ``torch.compile``, data-parallel or ``nn.Sequential`` wrapper that begins with it.
        mean: One value, or one per channel.
        std: Likewise.

    Returns:
        The same model.

    Example:
        >>> marked = advnoise.models.declare_normalization(model, mean=0.5, std=0.25)
        >>> advnoise.models.normalization_of(marked)
        ((0.5,), (0.25,))
    """
    vars(_unwrapped(model))[_MARK] = as_numbers((mean, std))
    return model


def normalization_of(*models: Any, given: Normalization | None = None) -> Normalization | None:
    """The normalisation of the images that these models get, or None for plain pixels.

    Args:
        models: One model, or several that get the same images.
        given: A call's own ``normalization``. It stands for the models that declare none.

    Raises:
        ValueError: If a model declares another than ``given``, or than the other models.

    Example:
        >>> advnoise.models.normalization_of(model) is None
        True
    """
    marks = [declared(model) for model in models]
    if not any(marks):
        return given
    first, *others = (mark or given or PLAIN for mark in marks)
    if not all(same(first, other) for other in others):
        raise ValueError(
            "The models get the same images, but are not declared to take the same normalisation. "
            "Wrap each in models.Preprocessed with its own mean and std, and pass plain pixels."
        )
    if given is not None and not same(first, given):
        raise ValueError(
            f"The model is declared to take (mean, std) = {first}, but {as_numbers(given)} was "
            "given. Leave that out, or call models.declare_normalization again."
        )
    return given or (None if same(first, PLAIN) else first)


def check_takes_files(model: Any) -> None:
    """Files hold plain pixels, which would pass for normalised images of low contrast."""
    if normalization_of(model) is not None:
        raise ValueError(
            "The model is declared to take normalised images, but files are read as plain pixels. "
            "Give models.Preprocessed(model) in its place, which normalises them."
        )


def declared(model: Any) -> Normalization | None:
    """The model's own mark."""
    model = _unwrapped(model)
    mark = getattr(model, "__dict__", {}).get(_MARK)
    chained = isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward
    return declared(model[0]) if mark is None and chained and len(model) else mark


def inherit(wrapper: nn.Module, *inner: Any) -> None:
    """Mark a wrapper that hands its images on unchanged."""
    if any(map(declared, inner)):
        declare_normalization(wrapper, *(normalization_of(*inner) or PLAIN))


def same(first: Normalization, second: Normalization) -> bool:
    """Equal but for rounding to float32, and for one value standing for all channels."""
    return all(
        (len(a) == len(b) or 1 in (len(a), len(b))) and np.allclose(a, b, rtol=1e-6)
        for a, b in zip(as_numbers(first), as_numbers(second), strict=True)
    )


def as_numbers(normalization: Normalization) -> Any:
    """Checked, as two tuples of floats."""
    return PixelSpace(normalization=normalization).normalization


def _unwrapped(model: Any) -> Any:
    model = uncompiled(model)
    parallel = isinstance(model, DistributedDataParallel | nn.DataParallel)
    return _unwrapped(model.module) if parallel else model
