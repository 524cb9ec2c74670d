"""The optimiser of a fit."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

ADAM_EPSILON = 1e-8  # the paper's, for pixels in [0, 1]


class Moments(NamedTuple):
    mean: Tensor
    power: Tensor


@dataclass(frozen=True)
class Adam:
    """Adam's direction (Kingma and Ba, 2015).

    Unlike torch's, it can share one second moment among all components. Scaling each by its own
    leads to a corner of the L-infinity ball, which is not where the best L2 noise lies.
    """

    betas: tuple[float, float]
    epsilon: float
    per_component: bool

    def init(self, tile: Tensor) -> Moments:
        return Moments(torch.zeros_like(tile), torch.zeros_like(tile))

    def update(self, gradient: Tensor, moments: Moments, count: Tensor) -> tuple[Tensor, Moments]:
        """The direction of step number ``count``, from one, and the new moments."""
        first, second = self.betas
        power = gradient.square() if self.per_component else gradient.square().mean()
        mean = first * moments.mean + (1 - first) * gradient
        power = second * moments.power + (1 - second) * power
        spread = (power / (1 - second**count)).sqrt()
        return mean / (1 - first**count) / (spread + self.epsilon), Moments(mean, power)
