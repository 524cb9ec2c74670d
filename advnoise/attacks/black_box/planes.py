"""Any batch as planes of pixels, and smooth noise on them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from advnoise.threat.norms import unit


def planar(batch: Tensor) -> Tensor:
    """See any batch as (N, C, H, W): rows become a line of pixels, and frames become channels."""
    if batch.ndim < 4:
        return batch.reshape(len(batch), -1, 1, batch.shape[-1])
    return batch.flatten(1, -3)


class LowFrequencies(NamedTuple):
    """The first vectors of the orthonormal DCT, along each axis of the planes."""

    down: Tensor
    across: Tensor
    shape: torch.Size

    @classmethod
    def of(cls, like: Tensor, share: float) -> "LowFrequencies":
        down, across = (_cosines(like, side, share) for side in planar(like).shape[2:])
        return cls(down, across, like.shape[1:])

    def draw(self, count: int) -> Tensor:
        """The coefficients of random directions of length one, shape (count, dimensions)."""
        planes = self.shape.numel() // (self.down.shape[1] * self.across.shape[1])
        size = planes * len(self.down) * len(self.across)
        return unit(self.down.new_empty(count, size).normal_(), 2)

    def images(self, coefficients: Tensor) -> Tensor:
        grids = coefficients.reshape(-1, len(self.down), len(self.across))
        return (self.down.T @ (grids @ self.across)).view(-1, *self.shape).to(coefficients.dtype)


def _cosines(like: Tensor, side: int, share: float) -> Tensor:
    places = torch.arange(side, dtype=like.dtype, device=like.device)
    frequencies = places[: math.ceil(share * side), None]
    return unit((frequencies * (places + 0.5) * (math.pi / side)).cos(), 2)
