"""Adam (Kingma and Ba, 2015), as batch-first tensors that an attack's state can hold."""

from typing import NamedTuple

import torch
from torch import Tensor

from advnoise.threat.norms import per_image

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8  # the paper's


class Adam(NamedTuple):
    mean: Tensor
    square: Tensor
    taken: Tensor

    @classmethod
    def blank(cls, like: Tensor) -> "Adam":
        return cls(torch.zeros_like(like), torch.zeros_like(like), like.new_zeros(len(like)))

    def update(self, gradient: Tensor) -> tuple[Tensor, "Adam"]:
        """The step along a gradient at a learning rate of one, and the next state."""
        # With these weights the moments are free of bias, and need no correction.
        taken = self.taken + 1
        first, second = (
            per_image((1 - beta) / (1 - beta**taken), gradient) for beta in (_BETA_1, _BETA_2)
        )
        mean, square = self.mean.lerp(gradient, first), self.square.lerp(gradient.square(), second)
        return (square + _EPSILON**2).rsqrt_().mul_(mean), Adam(mean, square, taken)
