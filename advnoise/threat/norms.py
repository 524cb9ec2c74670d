"""The geometry of each norm ball. Every function works per image, along the first axis."""

import math
from abc import ABC, abstractmethod
from typing import Literal

import torch
from torch import Tensor

from advnoise._helpers.sorting import ascending, ascending_order

NormName = Literal["linf", "l2", "l1", "l0"]

_WHOLE_ROUNDING = 1e-6  # ours: a share of eps, such as 3 / 7 * 7, may fall short of a whole number


def per_image(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value per image so that it broadcasts against ``like``."""
    return values.view(-1, *[1] * (like.ndim - 1))


def pick(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """Take whole images from ``chosen`` where ``condition`` holds, and the rest from ``other``."""
    return torch.where(per_image(condition, chosen), chosen, other)


def random_signs(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape).bernoulli_().mul_(2).sub_(1)


def magnitude(vectors: Tensor, order: float) -> Tensor:
    """The 1-, 2- or infinity-norm of each image, shaped to broadcast against the batch."""
    axes = tuple(range(1, vectors.ndim))
    if order == torch.inf:
        return vectors.abs().amax(axes, keepdim=True)
    if order == 1:
        return vectors.abs().sum(axes, keepdim=True)
    return vectors.square().sum(axes, keepdim=True).sqrt()


def unit(vectors: Tensor, order: float) -> Tensor:
    """Scale each image to p-norm one. Zero stays zero."""
    tiny = torch.finfo(vectors.dtype).tiny
    # Scaling by the peak first keeps the squares of very small or large gradients in range.
    vectors = vectors / magnitude(vectors, torch.inf).clamp_min(tiny)
    return vectors / magnitude(vectors, order).clamp_min(tiny)


def channels(batch: Tensor) -> int:
    """The values in a pixel: axis 1 of images and videos. With fewer axes, each value is one."""
    return batch.shape[1] if batch.ndim >= 4 else 1


def per_pixel(values: Tensor) -> Tensor:
    """The sum over each pixel's channels, shaped to broadcast against the batch."""
    return values.sum(1, keepdim=True) if channels(values) > 1 else values


def whole_pixels(radius: float, pixels: int) -> int:
    """How many of an image's pixels an L0 radius allows."""
    return int(min(radius * (1 + _WHOLE_ROUNDING), pixels))


def top_pixels(scores: Tensor, count: float | Tensor) -> Tensor:
    """Whether each score is among the ``count`` highest of its image. A fraction rounds down."""
    flat = scores.flatten(1)
    chosen = torch.zeros_like(flat, dtype=torch.bool)
    if not isinstance(count, Tensor):
        highest = flat.topk(whole_pixels(count, flat.shape[1]), sorted=False).indices
        return chosen.scatter_(1, highest, True).view(scores.shape)
    within = torch.arange(1, flat.shape[1] + 1, device=flat.device) <= count.view(-1, 1)
    return chosen.scatter_(1, flat.argsort(descending=True), within).view(scores.shape)


class Norm(ABC):
    """A norm, with the operations on its ball that attacks need."""

    order: float
    dual_order: float

    def size(self, change: Tensor) -> Tensor:
        """The norm of each image's change, shape (N,)."""
        return magnitude(change, self.order).flatten()

    def dual_size(self, gradient: Tensor) -> Tensor:
        """The most that a linear loss with this gradient gains from a change of size one."""
        return magnitude(gradient, self.dual_order).flatten()

    def per_value(self, radius: float, values: int) -> float:
        """How far a value moves in a change of this size that is spread as widely as can be."""
        return float(radius / values ** (1 / self.order))

    def direction(self, gradient: Tensor) -> Tensor:
        """The gradient as a change of size one: its sign for L-infinity, else itself rescaled."""
        return unit(gradient, self.order)

    def steepest(
        self, gradient: Tensor, size: float | Tensor, points: Tensor, bounds: tuple[float, float]
    ) -> Tensor:
        """The step of this size that gains the most."""
        return self.direction(gradient).mul_(size)

    @abstractmethod
    def project(self, change: Tensor, radius: float | Tensor) -> Tensor:
        """The nearest point of the ball. A tensor radius broadcasts against the batch."""

    @abstractmethod
    def sample(self, like: Tensor) -> Tensor:
        """A uniformly random point of the unit ball for each image."""


class Linf(Norm):
    order, dual_order = torch.inf, 1

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, change: Tensor, radius: float | Tensor) -> Tensor:
        return change.clamp(-radius, radius)  # type: ignore[arg-type]

    def sample(self, like: Tensor) -> Tensor:
        return like.new_empty(like.shape).uniform_(-1, 1)


class L2(Norm):
    order, dual_order = 2, 2

    def project(self, change: Tensor, radius: float | Tensor) -> Tensor:
        size = magnitude(change, 2)
        return change * torch.where(size > radius, radius / size, 1)

    def sample(self, like: Tensor) -> Tensor:
        return unit(like.new_empty(like.shape).normal_(), 2) * _random_radius(like)


class L1(Norm):
    order, dual_order = 1, torch.inf

    def steepest(
        self, gradient: Tensor, size: float | Tensor, points: Tensor, bounds: tuple[float, float]
    ) -> Tensor:
        # Spend the step on the steepest pixels in turn, each as far as its bound allows.
        room = torch.where(gradient > 0, bounds[1] - points, points - bounds[0]).clamp_max(size)
        order = ascending_order(gradient.flatten(1).abs()).flip(1)
        ranked = room.flatten(1).gather(1, order)
        earlier = ranked.scatter(1, order, ranked.cumsum(1) - ranked).view(gradient.shape)
        return gradient.sign() * torch.minimum(room, (size - earlier).clamp_min(0))

    def project(self, change: Tensor, radius: float | Tensor) -> Tensor:
        # Duchi et al. (2008): shrink all magnitudes by the threshold that leaves `radius` in all.
        ranked = ascending(change.flatten(1).abs()).flip(1)
        counts = torch.arange(1, ranked.shape[1] + 1, device=change.device)
        limit = radius.view(-1, 1) if isinstance(radius, Tensor) else radius
        threshold = ((ranked.cumsum(1) - limit) / counts).amax(1).clamp_min(0)
        return change.sign() * (change.abs() - per_image(threshold, change)).clamp_min(0)

    def sample(self, like: Tensor) -> Tensor:
        signs = random_signs(like, *like.shape)
        return unit(signs * like.new_empty(like.shape).exponential_(), 1) * _random_radius(like)


class L0(Norm):
    """Counts the pixels that change in any channel, however far. See :func:`channels`.

    It does not scale, so where a length is needed, a change of size one moves one pixel by up to
    one in each channel.
    """

    order = 0

    def size(self, change: Tensor) -> Tensor:
        return per_pixel(change.abs()).ne_(0).flatten(1).sum(1)

    def dual_size(self, gradient: Tensor) -> Tensor:
        return per_pixel(gradient.abs()).flatten(1).amax(1)

    def per_value(self, radius: float, values: int) -> float:
        return math.inf

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign() * top_pixels(per_pixel(gradient.abs()), 1)

    def steepest(
        self, gradient: Tensor, size: float | Tensor, points: Tensor, bounds: tuple[float, float]
    ) -> Tensor:
        # The pixels that gain most go to a corner of the colour cube.
        move = (torch.where(gradient > 0, bounds[1], bounds[0]) - points) * (gradient != 0)
        return move * top_pixels(per_pixel(move * gradient), size)

    def project(self, change: Tensor, radius: float | Tensor) -> Tensor:
        return change * top_pixels(per_pixel(change.square()), radius)

    def sample(self, like: Tensor) -> Tensor:
        place = top_pixels(torch.rand_like(per_pixel(like)), 1)
        return like.new_empty(like.shape).uniform_(-1, 1) * place


def _random_radius(like: Tensor) -> Tensor:
    return per_image(like.new_empty(len(like)).uniform_() ** (1 / like.shape[1:].numel()), like)


NORMS: dict[str, Norm] = {"linf": Linf(), "l2": L2(), "l1": L1(), "l0": L0()}
LENGTHS = ("linf", "l2", "l1")
"""The norms that grow with a change, so that a step can have a length."""
