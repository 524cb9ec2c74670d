"""Signs that an attack broke, rather than that the model held."""

import math
import sys
import warnings
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

ZERO_GRADIENT = (
    "The gradient was zero for {} of {} images, so gradient steps could not move them. Likely "
    "causes: rounding, a clamp, a threshold or a saturated softmax in the model. That is not "
    "robustness: wrap such a step in models.StraightThrough, or use WorstCase, which gets past it."
)
NONFINITE_GRADIENT = (
    "The gradient was NaN or infinite for {} of {} images, so the attack on them may be weak."
)
MASKED_GRADIENT = (
    "The gradient was masked for {} of {} images: it was missing, or random search did better. "
    "The search went on by other means, but they are weaker than a true gradient, so the figure "
    "may still overrate the model. Wrap a step such as rounding or JPEG in models.StraightThrough. "
    "If the model ends in a sigmoid or softmax, attack its logits."
)
RANDOMISED = (
    "The model is randomised: it gives different outputs for the same images in eval mode. "
    "Expect figures to vary from run to run."
)
AVERAGE_DRAWS = " Average the gradient with draws=20 or so."

_PACKAGE = str(Path(__file__).parents[1] / "_")[:-1]
_shown: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class AdvnoiseWarning(UserWarning):
    """A result may not mean what it seems to."""


def warn(message: str, model: object = None) -> None:
    """Warn at the caller's line. Python shows it once for each line and ``model``, or each time."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "")
    registry = None
    with suppress(TypeError):  # None, and some callables, cannot be a weak key
        registry = _shown.setdefault(model, {})
    warnings.warn_explicit(message, AdvnoiseWarning, *place, registry)


class Faults(NamedTuple):
    """Numbers of images whose gradients were of no use."""

    zero: int = 0
    nonfinite: int = 0
    masked: int = 0

    def notes(self, count: int, randomised: bool, needs_draws: bool = False) -> list[str]:
        if not (any(self) or randomised):
            return []
        found = {
            ZERO_GRADIENT.format(self.zero, count): self.zero,
            NONFINITE_GRADIENT.format(self.nonfinite, count): self.nonfinite,
            # Random search gets lucky now and then on any model.
            MASKED_GRADIENT.format(self.masked, count): self.masked >= min(count, 2 + 0.02 * count),
            RANDOMISED + AVERAGE_DRAWS * needs_draws: randomised,
        }
        return [note for note, applies in found.items() if applies]


class GradientLog(NamedTuple):
    """The size of each image's gradients, kept on the device so that no step waits for the host."""

    stalled: Tensor
    """Whether the last one was zero."""
    largest: Tensor
    masked: Tensor

    @classmethod
    def blank(cls, points: Tensor) -> "GradientLog":
        flags = points.new_zeros(2, len(points), dtype=torch.bool)
        return cls(flags[0], points.new_zeros(len(points)), flags[1])

    def record(self, size: Tensor) -> "GradientLog":
        return GradientLog(size == 0, torch.maximum(self.largest, size), self.masked)

    def merge(self, other: "GradientLog", rows: Tensor | None) -> "GradientLog":
        """This log, followed by another of some of its rows."""
        index: Any = slice(None) if rows is None else rows
        stalled, largest, masked = (part.clone() for part in self)
        stalled[index], masked[index] = other.stalled, masked[index] | other.masked
        largest[index] = torch.maximum(largest[index], other.largest)
        return GradientLog(stalled, largest, masked)

    @property
    def healthy(self) -> bool:
        flagged = any(self.stalled.tolist()) or any(self.masked.tolist())
        return not flagged and math.isfinite(sum(self.largest.tolist()))

    @property
    def nonfinite(self) -> Tensor:
        return ~self.largest.isfinite()
