"""What an attack may change: the norm ball, the pixel bounds, a mask and the 8-bit grid."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from advnoise._helpers.trees import tree
from advnoise.threat.norms import Norm, per_pixel, top_pixels
from advnoise.threat.pixels import PixelSpace

_LEVEL_ROUNDING = 1e-4  # ours: the error of float32, on the scale of 0 to 255


@tree
@dataclass(frozen=True)
class Threat:
    """The points within ``eps`` of ``origin`` that lie in bounds and differ only under ``mask``.

    An attack finds it as ``search.threat``. Each method takes and gives whole batches.
    """

    source: Tensor
    """The clean images, as the model takes them."""
    origin: Tensor
    """The clean images in pixel units."""
    eps: float
    """The bound for this run, which an evaluation or a cascade may set apart from the attack's."""
    norm: Norm
    space: PixelSpace
    mask: Tensor | None = None
    eight_bit: bool = False

    @property
    def scale(self) -> Tensor:
        """The size of each image's values, which sets how they round. Bounds may be far wider."""
        return self.origin.flatten(1).abs().amax(1).clamp_min(min(self.space.width, 1))

    @property
    def sparse(self) -> bool:
        """Whether ``eps`` counts pixels, so that even a rounding error in another would count."""
        return self.norm.order == 0

    def images(self, points: Tensor) -> Tensor:
        """Points as the model takes them, and as the caller gets them."""
        if not self.eps:
            return self.source
        points = self.snapped(points)
        images = self.space.images(points, self.origin, self.source)
        # The source may lie a rounding error outside the bounds, where the origin does not.
        return torch.where(points == self.origin, self.source, images) if self.sparse else images

    def masked(self, change: Tensor) -> Tensor:
        return change if self.mask is None else change * self.mask

    def usable(self, gradient: Tensor, points: Tensor) -> Tensor:
        """The gradient without the parts that are masked or push a pixel against its bound."""
        low, high = self.space.bounds
        # On a CPU, torch.where on so irregular a mask takes several times as long.
        gradient, up, down = self.masked(gradient), (high - points).gt_(0), (points - low).gt_(0)
        return gradient.clamp_min(0).mul_(up).addcmul_(gradient.clamp_max(0), down)

    def direction(self, gradient: Tensor) -> Tensor:
        """The ``gradient`` as a step of size one: under L-infinity, its sign."""
        return self.norm.direction(self.masked(gradient))

    def free_direction(self, gradient: Tensor, points: Tensor) -> Tensor:
        """A step of size one that spends nothing on pixels that cannot move."""
        shares_budget = self.norm.order < torch.inf
        return self.direction(self.usable(gradient, points) if shares_budget else gradient)

    def step(
        self, gradient: Tensor, size: float | Tensor, points: Tensor, steepest: bool
    ) -> Tensor:
        """A step of this size: the one that gains the most, or simply along :meth:`direction`."""
        if steepest:
            return self.norm.steepest(self.masked(gradient), size, points, self.space.bounds)
        return self.direction(gradient).mul_(size)

    def project(self, points: Tensor, radius: float | Tensor | None = None) -> Tensor:
        """Bring ``points`` into the ball of ``radius`` (by default ``eps``), then into bounds."""
        change, radius = self.masked(points - self.origin), self.eps if radius is None else radius
        if self.sparse:
            # Croce and Hein (2019): keep the pixels that, once clipped, come nearest to the points.
            clipped = self.clip(points)
            kept = clipped - self.origin
            gain = per_pixel(kept * (2 * change - kept))
            return torch.where(top_pixels(gain, radius), clipped, self.origin)
        return self.clip(self.norm.project(change, radius).add_(self.origin))

    def clip(self, points: Tensor) -> Tensor:
        """Bring ``points`` into bounds, leaving what the mask protects as it was."""
        points = points.clamp(*self.space.bounds)
        return points if self.mask is None else torch.where(self.mask, points, self.origin)

    def sample(self) -> Tensor:
        """A random allowed point for each image."""
        if self.sparse:
            self.space.check_finite("A random point under L0")
            colours = torch.empty_like(self.origin).uniform_(*self.space.bounds)
            places = top_pixels(self.random_ranks(), self.eps)
            return self.clip(torch.where(places, colours, self.origin))
        change = self.eps * self.norm.sample(self.origin)
        if self.eight_bit and self.norm.order < torch.inf:
            # What is finer than the grid would only muddle which pixels get a level of the budget.
            level = self.space.width / 255
            change = round_inwards(change / level) * level
        return self.clip(self.origin + change)

    def random_ranks(self) -> Tensor:
        """A random score in [0, 1) for each pixel, less one where the mask protects all of it."""
        ranks = torch.rand_like(per_pixel(self.origin))
        return (
            ranks if self.mask is None else torch.where(per_pixel(self.mask) > 0, ranks, ranks - 1)
        )

    def distance(self, points: Tensor) -> Tensor:
        """How far each of ``points`` lies from its original, shape (N,)."""
        return self.norm.size(points - self.origin)

    def contains(self, points: Tensor) -> Tensor:
        """Whether each point is allowed, up to rounding."""
        slack = 1e-6 * self.eps if self.sparse else 1e-5 * self.eps + 1e-7 * self.scale
        inside = self.distance(points) <= self.eps + slack
        return inside & (self.clip(points) == points).flatten(1).all(1)

    def snapped(self, points: Tensor) -> Tensor:
        """Round to the 8-bit grid, if there is one, without leaving the ball."""
        if not self.eight_bit:
            return points
        start = self.space.levels(self.origin).round()
        change = self.space.levels(points) - start
        if self.sparse:
            change = change.round()
            return torch.where(change == 0, self.origin, self.space.from_levels(start + change))
        if self.norm.order < torch.inf:
            return self.space.from_levels(start + _round_keeping_size(change, self.norm.order))
        nearest = change.round()
        fits = nearest.abs() <= self.eps * 255 / self.space.width + 1e-5
        return self.space.from_levels(start + torch.where(fits, nearest, round_inwards(change)))


def _round_keeping_size(change: Tensor, order: float) -> Tensor:
    """Round inwards, then spend what that saved on rounding outwards the values that lost most.

    Rounding each value to its nearest level would wipe out a small change that is spread thinly.
    """
    exact = change.flatten(1).abs()
    inner = round_inwards(exact)
    lost, ranking = (exact - inner).sort(dim=1, descending=True, stable=True)
    cost = ((inner + 1) ** order - inner**order).gather(1, ranking).cumsum(1)
    saved = (exact**order - inner**order).sum(1, keepdim=True)
    outwards = (cost <= saved) & (lost > _LEVEL_ROUNDING)
    return change.sign() * inner.scatter_add(1, ranking, outwards.to(inner.dtype)).view_as(change)


def round_inwards(change: Tensor) -> Tensor:
    """Round 8-bit levels towards zero, allowing for the error of float32."""
    return (change + _LEVEL_ROUNDING * change.sign()).trunc()


def check_eps(eps: float, norm: Norm, space: PixelSpace) -> None:
    """Refuse a bound that is no bound, which nearly always means wrong units."""
    if (eps.ndim if isinstance(eps, Tensor) else np.ndim(eps)) > 0:
        raise ValueError(
            "eps must be one number for all images and channels. For an eps per channel of "
            "normalised images, pass normalization=(mean, std) and eps in pixel units. For one per "
            "image, make a call for each value, or let FMN find each image's smallest change."
        )
    if not eps >= 0:
        raise ValueError(f"eps must be zero or more, not {eps}.")
    if norm.order == 0 and eps < torch.inf and eps != int(eps):
        raise ValueError(f"Under L0, eps counts pixels and must be a whole number, not {eps:g}.")
    if norm.order == torch.inf and space.width <= eps < torch.inf:
        raise ValueError(
            f"eps={eps:g} lets every pixel cross all of bounds={space.bounds}. "
            f"Did you mean {eps:g}/255?"
        )


def broadcast_mask(mask: Tensor, points: Tensor) -> Tensor:
    """Check a mask of ones (may change) and zeros (may not), and give it the points' shape."""
    mask = torch.as_tensor(mask)
    if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
        raise ValueError("mask must hold only 0 and 1, or booleans.")
    if mask.ndim == 3 and points.ndim == 4 and len(mask) == len(points) > 1:
        raise ValueError(
            f"A mask of shape {tuple(mask.shape)} is ambiguous here. Pass mask[:, None] for one "
            "mask per image, or mask[None] for one per channel."
        )
    try:
        return mask.to(points.device, torch.bool).expand_as(points)
    except RuntimeError:
        raise ValueError(
            f"mask of shape {tuple(mask.shape)} does not fit images of shape {tuple(points.shape)}."
        ) from None
