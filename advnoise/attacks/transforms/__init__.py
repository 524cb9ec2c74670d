"""Parts for the gradient loop that make an attack transfer to other networks."""

from dataclasses import dataclass

from torch import Tensor

from advnoise.attacks.transforms.block_shuffle import BlockShuffle
from advnoise.attacks.transforms.gradients import GradientTransform, Momentum, Smoothing
from advnoise.attacks.transforms.inputs import DiverseInputs, Fade, Zoom
from advnoise.engine.queries import Transform, supplied

__all__ = [
    "BY_ROWS",
    "BlockShuffle",
    "Chain",
    "DiverseInputs",
    "Fade",
    "GradientTransform",
    "Momentum",
    "Smoothing",
    "Zoom",
]

BY_ROWS = (Momentum, Smoothing, Zoom, Fade, BlockShuffle)
"""The parts that treat each image by itself and never ask the host, so can be cut and recorded."""


@dataclass(frozen=True)
class Chain:
    """Input transforms, one after the other."""

    parts: tuple[Transform, ...]

    def __call__(self, points: Tensor, *, origin: Tensor) -> Tensor:
        for part in self.parts:
            points = supplied(part, origin=origin)(points)
        return points
