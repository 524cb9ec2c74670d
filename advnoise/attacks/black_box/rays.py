"""RayS: a search over the corners of the L-infinity ball, with the model's label alone."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from advnoise.attacks.black_box.labels_only import LabelAttack, crossing
from advnoise.backends.network import Probe
from advnoise.engine.runner import Algorithm, run
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.threat import Threat

# Ours. A block can gain about its share of the radius, so the radius is found to a part of that
# share, within these limits.
_RESOLUTION, _FINEST, _COARSEST = 0.5, 1e-4, 0.05
_ROUNDING = 1.01  # so that a gap of one stride counts as closed
_GOLDEN = 0.618034  # its multiples spread most evenly over [0, 1)


@dataclass(frozen=True, kw_only=True)
class RayS(LabelAttack):
    """RayS (`Chen and Gu, 2020 <https://arxiv.org/abs/2006.12792>`_): the smallest L-infinity
    change, for a model that gives only a label. It is deterministic, and takes no target.

    It keeps signs s, all +1 at first, and the least radius r at which ``clip(x + r s)`` is
    misclassified. Level l cuts the flattened image into 2^l blocks, and flips each in turn. One
    query at r rejects most flips. After any other, the new radius is searched for.

    Departure from the paper: that search strides down from r, doubling each stride, and stops at a
    precision that suits the block's size. The paper bisects from zero, at about ten queries a flip.

    Args:
        budget: The most queries for one image: by default about 5,000.
        eps: Optional. It caps the result, and :func:`evaluate` stops an image that is within it.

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
        run(search, algorithm, algorithm.init(search.threat), crossing(search))


class RayState(NamedTuple):
    points: Tensor
    signs: Tensor
    """The direction of ``points``, flat. It is the best one but for a block on trial."""
    places: Tensor
    """The middle of each value's place among those that may change. The others' sign is zero."""
    count: Tensor
    """How many may change. This and the rest have shape (N, 1)."""
    start: Tensor
    size: Tensor
    """The block that was flipped last."""
    radius: Tensor
    """That of ``points``."""
    low: Tensor
    high: Tensor
    """The best direction fails at ``low``, and succeeds at ``high``."""
    stride: Tensor
    """How far below ``high`` to look next. Zero while a block is on trial."""


@dataclass(frozen=True)
class RaySteps(Algorithm[RayState]):
    """Each image is either trying a block, or narrowing its radius after a block was kept."""

    steps: int

    def init(self, threat: Threat) -> RayState:
        signs = threat.masked(torch.ones_like(threat.origin)).flatten(1)
        count = signs.sum(1, keepdim=True).clamp_min(1)
        places, zero = signs.cumsum(1) - 0.5, torch.zeros_like(count)
        radius = zero + threat.space.width
        # The first direction is on trial as an empty block, before the whole image.
        return RayState(
            _along(threat, signs, places, radius),
            signs,
            places,
            count,
            -count,
            count,
            radius,
            zero,
            radius,
            zero,
        )

    def phases(self) -> list[None]:
        return [None] * self.steps

    def needs_gradient(self, phase: None) -> bool:
        return False

    def step(
        self, state: RayState, probe: Probe, threat: Threat, goal: Goal, phase: None
    ) -> RayState:
        _, signs, places, count, start, size, radius, low, high, stride = state
        crossed, on_trial = probe.loss[:, None] > 0, stride == 0
        rejected = on_trial & ~crossed
        high = torch.where(crossed, radius, high)
        low = torch.where(crossed, low.masked_fill(on_trial, 0), radius)
        tolerance = high * (_RESOLUTION * size / count).clamp(_FINEST, _COARSEST)
        stride = torch.where(on_trial, tolerance, 2 * stride)
        moves_on = high - low <= _ROUNDING * tolerance
        radius = torch.where(moves_on, high, torch.maximum(high - stride, (low + high) / 2))

        following = start + size
        deeper = following >= count
        next_size = torch.where(deeper, (size / 2).ceil(), size)
        following = following.masked_fill(deeper, 0)
        signs = _flip(signs, places, start, size * rejected)
        signs = _flip(signs, places, following, next_size * moves_on)
        start, size = (
            torch.where(moves_on, following, start),
            torch.where(moves_on, next_size, size),
        )
        stride = stride.masked_fill(moves_on, 0)
        points = _along(threat, signs, places, radius)
        return RayState(points, signs, places, count, start, size, radius, low, high, stride)


def _flip(signs: Tensor, places: Tensor, start: Tensor, size: Tensor) -> Tensor:
    half = size / 2
    return (places - (start + half)).abs_().sub_(half).sign_().mul_(signs)


def _along(threat: Threat, signs: Tensor, places: Tensor, radius: Tensor) -> Tensor:
    if threat.eight_bit:
        # Dither, so that values cross a level one by one and a flip's gain still shows.
        radius = radius + ((places * _GOLDEN).frac() - 0.5) * (threat.space.width / 255)
    points = threat.origin.flatten(1).addcmul(signs, radius)
    return points.clamp_(*threat.space.bounds).view(threat.origin.shape)
