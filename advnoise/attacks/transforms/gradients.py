"""Parts that change the gradient before a step is taken along it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from advnoise.threat.norms import unit
from advnoise.threat.pixels import check_planar

GradientTransform = Callable[..., tuple[Tensor, Any]]
"""From a gradient and its own last state (None at first) to a new gradient and state."""


@dataclass(frozen=True)
class Momentum:
    r"""Step along a running sum of gradients (`Dong et al., 2018 <https://arxiv.org/abs/1710.06081>`_).

    .. math:: v \leftarrow \mu v + g / \lVert g \rVert_1

    Args:
        decay: :math:`\mu`, the share of the sum that is kept from step to step.

    Example:
        >>> attack = advnoise.BIM(eps=16 / 255, gradient_transforms=[advnoise.Momentum()])
    """

    decay: float = 1.0

    def __call__(self, gradient: Tensor, velocity: Tensor | None) -> tuple[Tensor, Tensor]:
        velocity = unit(gradient, 1) + (0 if velocity is None else self.decay * velocity)
        return velocity, velocity


@dataclass(frozen=True)
class Smoothing:
    r"""Blur the gradient (`Dong et al., 2019 <https://arxiv.org/abs/1904.02884>`_).

    That is nearly the mean gradient of shifted images. Put it before :class:`Momentum`.

    .. math:: g \leftarrow W * g, \qquad W_{ij} \propto e^{-(i^2 + j^2) / 2 \sigma^2}

    Args:
        size: The side of :math:`W`, an odd number of pixels. It spans :math:`3 \sigma` each way.

    Example:
        >>> parts = [advnoise.Smoothing(5), advnoise.Momentum()]
        >>> attack = advnoise.BIM(eps=16 / 255, gradient_transforms=parts)
    """

    size: int = 15

    def __post_init__(self) -> None:
        if self.size < 1 or self.size % 2 == 0:
            raise ValueError(f"size must be an odd number of pixels, not {self.size}.")

    def __call__(self, gradient: Tensor, state: None) -> tuple[Tensor, None]:
        check_planar(gradient, "Smoothing")
        channels = gradient.shape[1]
        offsets = torch.linspace(-3, 3, self.size, dtype=gradient.dtype, device=gradient.device)
        row = (-offsets.square() / 2).softmax(0).expand(channels, 1, 1, -1)
        for kernel in (row, row.mT):
            gradient = F.conv2d(gradient, kernel, padding="same", groups=channels).to(row.dtype)
        return gradient, None
