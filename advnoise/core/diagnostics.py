"""Signs that an attack broke, rather than that the model held."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from advnoise.core.norms import magnitude

ZERO_GRADIENT = (
    "The gradient was zero for {} of {} images, so gradient steps could not move them. Likely "
    "causes: rounding, a threshold or a saturated softmax in the model. That is not robustness: "
    "use WorstCase, which goes on without gradients."
)
NONFINITE_GRADIENT = (
    "The gradient was NaN or infinite for {} of {} images, so the attack on them may be weak."
)
RANDOMISED = (
    "The model is randomised: it gives different outputs for the same images in eval mode. "
    "Average the gradient with draws=20 or so, and expect figures to vary from run to run."
)


class AdvnoiseWarning(UserWarning):
    """A result may not mean what it seems to."""


def warn(message: str) -> None:
    warnings.warn(message, AdvnoiseWarning, stacklevel=2)


def gradient_notes(zero: int, nonfinite: int, count: int, randomised: bool) -> list[str]:
    found = {
        ZERO_GRADIENT.format(zero, count): zero,
        NONFINITE_GRADIENT.format(nonfinite, count): nonfinite,
        RANDOMISED: randomised,
    }
    return [note for note, applies in found.items() if applies]


@dataclass
class GradientLog:
    """The size of each image's gradients, kept on the device so that no step waits for the host."""

    last: Tensor
    largest: Tensor

    @classmethod
    def blank(cls, points: Tensor) -> "GradientLog":
        return cls(points.new_ones(len(points)), points.new_zeros(len(points)))

    def clean(self, gradient: Tensor, rows: Tensor | slice) -> Tensor:
        """Log the gradients of ``rows``, and give them with finite values only."""
        size = magnitude(gradient, 1).flatten()
        self.merge(GradientLog(size, size), rows)
        return gradient.nan_to_num(0, 1e18, -1e18)

    def merge(self, other: "GradientLog", rows: Tensor | slice) -> None:
        self.last[rows] = other.last
        self.largest[rows] = torch.maximum(self.largest[rows], other.largest)

    @property
    def nonfinite(self) -> Tensor:
        return ~self.largest.isfinite()
