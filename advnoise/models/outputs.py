"""Finding the logits in whatever a model returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

_NEITHER = "The model must return floating-point logits, or one integer label an image, not {}."


class LabelsOnlyError(TypeError):
    def __str__(self) -> str:
        return (
            "The model gives only labels, and this needs its scores: floating-point logits or "
            "probabilities. RayS (L-infinity) and CGBA (L2) attack with labels alone."
        )


def scores(output: Any, count: int | None = None) -> Tensor:
    """The (N, classes) tensor in a model's output: itself, ``.logits``, a key or an element."""
    values = scores_or_labels(output, count)
    if not values.is_floating_point():
        raise LabelsOnlyError
    return values


def scores_or_labels(output: Any, count: int | None = None) -> Tensor:
    """The same or, if the output is one integer for each image, those as a column."""
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        named = [output[key] for key in ("logits", "out", "output", "scores") if key in output]
        output = named[:1] or list(output.values())
        if len(output) != 1:
            raise TypeError("The model returns a dict with several entries, and none is 'logits'.")
    if isinstance(output, tuple | list):
        candidates = [item for item in output if isinstance(item, Tensor) and item.ndim > 0]
        output = candidates[0] if candidates else output
    if not isinstance(output, Tensor):
        raise TypeError(_NEITHER.format(type(output).__name__))
    count = len(output) if count is None else count
    if not output.is_floating_point() and (output.is_complex() or output.numel() != count):
        raise TypeError(_NEITHER.format(f"{output.dtype} of shape {tuple(output.shape)}"))
    if count == 1 and output.ndim < 2:
        output = output.reshape(1, -1)  # a bare squeeze() took the batch axis too
    if output.shape[:1] != (count,) or output.shape[2:].numel() != 1:
        raise ValueError(
            f"The model returned shape {tuple(output.shape)} for {count} images, not "
            f"({count}, classes). Segmentation maps and other dense outputs are not supported. "
            "For a single image, add the batch axis: images[None]."
        )
    values: Tensor = output
    return values if values.ndim == 2 else values.reshape(count, values.shape[1:].numel())
