"""RayS: a search over the corners of the L-infinity ball, with the model's label alone."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from advnoise.attacks.black_box.labels_only import LabelAttack
from advnoise.attacks.minimal.base import clearance
from advnoise.backends.network import Probe
from advnoise.engine.runner import Algorithm, run
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.threat import Threat

# Ours. A block can gain about its share of the radius, so the radius is found to a part of that
# share, within these limits.
_RESOLUTION, _FINEST, _COARSEST = 0.5, 1e-4, 0.05
_ROUNDING = 1.01  # so that a gap of one stride counts as closed
_GOLDEN = 0.618034  # the golden ratio, whose multiples spread most evenly over [0, 1)


@dataclass(frozen=True, kw_only=True)
class RayS(LabelAttack):
    r"""RayS (`Chen and Gu, 2020 <https://arxiv.org/abs/2006.12792>`_): the smallest L-infinity
    change, for a model that gives only a label. It is deterministic.

    It seeks the signs s, all +1 at first, along which the image x meets the goal soonest:

    .. math:: r(s) = \min \{r : \text{clip}(x + r s) \text{ meets the goal}\}

    Level l cuts the flattened image into :math:`2^l` blocks, and flips each in turn. One query at
    the best r so far rejects most flips. After any other, the new radius is searched for.

    Departures from the paper: that search strides down from r, doubling each stride, and stops at a
    precision that suits the block's size. The paper bisects from zero, at about ten queries a flip.

    Args:
        norm: Only ``"linf"``.
        target: It takes none. :class:`CGBA` does.

    Example:
        >>> def label_of(images):
        ...     return model(images).argmax(1)
        >>> result = advnoise.RayS(budget=200).run(label_of, images, labels)
        >>> bool(result.success.all()), int(result.queries.max())
        (True, 200)
    """

    norms: ClassVar[tuple[str, ...]] = ("linf",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target is not None:
            raise ValueError("RayS has no way to reach a target. CGBA has, under L2.")

    def approach(self, search: Search, queries: int, batch: Search) -> None:
        algorithm = RaySteps(queries)
        run(search, algorithm, algorithm.init(search.threat, clearance(search)), search.goal.margin)


class RayState(NamedTuple):
    points: Tensor
    best: Tensor
    """The best signs, flat. Values that may not change have zero."""
    signs: Tensor
    """Those of ``points``: the best ones, but for a block on trial."""
    places: Tensor
    """The middle of each value's place among those that may change."""
    free: Tensor
    """How many may change. This and the rest have shape (N, 1)."""
    clearance: Tensor
    start: Tensor
    size: Tensor
    """The block that was flipped last."""
    radius: Tensor
    """That of ``points``."""
    low: Tensor
    high: Tensor
    """The best signs fail at ``low``, and succeed at ``high``."""
    stride: Tensor
    """How far below ``high`` to look next. Zero while a block is on trial."""


@dataclass(frozen=True)
class RaySteps(Algorithm[RayState]):
    """Each image is either trying a block, or narrowing its radius after a block was kept."""

    steps: int

    def init(self, threat: Threat, clearance: Tensor) -> RayState:
        signs = threat.masked(torch.ones_like(threat.origin)).flatten(1)
        free = signs.sum(1, keepdim=True).clamp_min(1)
        places, zero = signs.cumsum(1) - 0.5, torch.zeros_like(free)
        radius = zero + threat.space.width
        # The first signs are on trial as a block that lies before the image.
        block, search = (-free, free), (radius, zero, radius, zero)
        points = _along(threat, signs, places, radius)
        return RayState(points, signs, signs, places, free, clearance[:, None], *block, *search)

    def phases(self) -> list[None]:
        return [None] * self.steps

    def needs_gradient(self, phase: None) -> bool:
        return False

    def step(
        self, state: RayState, probe: Probe, threat: Threat, goal: Goal, phase: None
    ) -> RayState:
        _, best, signs, places, free, clearance, start, size, radius, low, high, stride = state
        crossed, on_trial = probe.loss.unsqueeze(1) > clearance, stride.logical_not()
        best = best.lerp(signs, crossed.to(best.dtype))  # exact, and faster than where
        # A rejected block closes the gap at once, and a kept one opens it wide.
        high = radius.where(crossed, high)
        low = low.masked_fill(on_trial, 0).where(crossed, radius)
        tolerance = (size / free).mul_(_RESOLUTION).clamp_(_FINEST, _COARSEST).mul_(high)
        gap = high - low
        moves_on = gap <= _ROUNDING * tolerance
        stride = tolerance.where(on_trial, stride + stride).masked_fill_(moves_on, 0)
        radius = high - stride.minimum(gap.div_(2))

        start = start.addcmul(size, moves_on)
        deeper = start >= free
        start, size = start.masked_fill_(deeper, 0), (size / 2).ceil_().where(deeper, size)
        half = (size * moves_on).div_(2)
        signs = (places - (start + half)).abs_().sub_(half).sign_().mul_(best)
        points = _along(threat, signs, places, radius)
        return RayState(
            points, best, signs, places, free, clearance, start, size, radius, low, high, stride
        )


def _along(threat: Threat, signs: Tensor, places: Tensor, radius: Tensor) -> Tensor:
    if threat.eight_bit:
        # Dither, so that values cross a level one by one and a flip's gain still shows.
        radius = radius + ((places * _GOLDEN).frac() - 0.5) * (threat.space.width / 255)
    points = threat.origin.flatten(1).addcmul(signs, radius)
    return points.clamp_(*threat.space.bounds).view(threat.origin.shape)
