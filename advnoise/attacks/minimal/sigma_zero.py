"""Sigma-zero: Adam on a smooth count of pixels, with a threshold that keeps the change sparse."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from advnoise._helpers.settings import check_count
from advnoise._helpers.trees import take
from advnoise.attacks.minimal.adam import Adam
from advnoise.attacks.minimal.base import MinimalAttack, clearance, run_minimal
from advnoise.backends.network import Probe
from advnoise.engine.runner import Algorithm, run
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.norms import NormName, channels, magnitude, per_image, per_pixel
from advnoise.threat.objective import Objective
from advnoise.threat.pixels import in_layout_of
from advnoise.threat.threat import Threat

# All are shares of the width of the bounds.
_SIGMA, _FIRST_STEP = 0.001, 1  # the paper's
# Ours, tuned on MNIST and CIFAR-10 at 100 to 1,000 steps. The paper has 0.1, 0.3 and 0.01.
_LAST_STEP, _FIRST_THRESHOLD, _THRESHOLD_RATE = 0.4, 0.5, 0.03


@dataclass(frozen=True, kw_only=True)
class SigmaZero(MinimalAttack):
    r"""Sigma-zero (`Cinà et al., 2025 <https://arxiv.org/abs/2402.01879>`_): the fewest pixels.

    With pixels scaled to [0, 1] and :math:`d_i` the change of pixel i, Adam raises the margin m
    until the goal is met, and while it is met lowers a smooth count of the changed pixels:

    .. math::

        g = \begin{cases}
            -\nabla \sum_i d_i^2 / (d_i^2 + 0.001) & \text{if u meets the goal} \\
            \nabla m(u) & \text{otherwise}
        \end{cases}

        u \gets \text{clip}(u + \eta \, \text{Adam}(g / \|g\|_\infty))

    Then pixels with :math:`d_i < \tau` go back. That threshold starts at 0.5, rises by
    :math:`0.03 \eta` while the goal is met, and else falls by as much. :math:`\eta` falls from 1 to
    0.4 along a cosine.

    Departures from the paper: it counts pixels and not values, so :math:`d_i` is the root mean
    square over the channels. The two terms take turns and are not added, so the logits' scale does
    not matter. The gradient leaves out values that push against a bound. The threshold starts
    higher and moves faster, and the step ends larger.

    Args:
        eps: Optional. The most pixels to change. :func:`evaluate` stops an image that is within it.
        norm: Only ``"l0"``: the pixels that change in any channel.
        steps: The number of gradients.
        refine: Forward passes spent at the end on putting changed pixels back, one at a time.

    Example:
        >>> result = advnoise.SigmaZero(steps=50).run(model, images, labels)
        >>> torch.equal(result.distance, (result.images != images).any(1).sum((1, 2)).float())
        True
    """

    norm: NormName = "l0"
    steps: int = 1000
    refine: int = 16

    norms: ClassVar[tuple[str, ...]] = ("l0",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps)
        self.space.check_finite(self.name)

    def approach(self, search: Search) -> Tensor:
        return _approach(search, search.goal.margin, self.steps, None)


def run_sigma_zero(
    search: Search,
    objective: Objective,
    steps: int,
    start: Tensor | None = None,
    refine: int = SigmaZero.refine,
) -> Tensor:
    """Raise any objective, such as one rival's lead, from any start. The points are within eps."""

    def approach(nearest: Search, rows: Tensor | slice) -> Tensor:
        return _approach(nearest, take(objective, rows), steps, take(start, rows))

    return search.threat.project(run_minimal(search, approach, refine))


def _approach(search: Search, objective: Objective, steps: int, start: Tensor | None) -> Tensor:
    algorithm = SigmaZeroSteps(steps)
    return run(
        search, algorithm, algorithm.init(search.threat, clearance(search), start), objective
    )


class SigmaZeroState(NamedTuple):
    points: Tensor
    adam: Adam
    threshold: Tensor
    clearance: Tensor


@dataclass(frozen=True)
class SigmaZeroSteps(Algorithm[SigmaZeroState]):
    """The objective gives the direction. Whatever it is, the goal says when to shrink."""

    steps: int

    rough_share: ClassVar[float] = 0.8  # ours: the rest finds points that just meet the goal

    def init(self, threat: Threat, clearance: Tensor, start: Tensor | None) -> SigmaZeroState:
        points = threat.origin if start is None else threat.clip(start)
        threshold = torch.full_like(clearance, _FIRST_THRESHOLD)
        return SigmaZeroState(points, Adam.blank(points), threshold, clearance)

    def phases(self) -> list[None]:
        return [None] * self.steps

    def step(
        self, state: SigmaZeroState, probe: Probe, threat: Threat, goal: Goal, phase: None
    ) -> SigmaZeroState:
        # Choices are made with lerp and weights of 0 or 1: exact, and faster than torch.where.
        points, adam, threshold, clearance = state
        origin, width = threat.origin, threat.space.width
        crossed = (goal.margin(probe.logits) > clearance).to(points.dtype)
        back = origin - points
        shrinking = back.div_(_mean_square(back, width).add_(_SIGMA).square_())
        gradient = in_layout_of(points, probe.gradient)  # mixing two layouts is slow
        gradient = threat.usable(gradient, points).lerp_(shrinking, per_image(crossed, back))
        peak = magnitude(gradient, torch.inf).clamp_min(torch.finfo(points.dtype).tiny)

        remaining = (1 + (adam.taken * (math.pi / self.steps)).cos()) / 2
        size = _LAST_STEP + (_FIRST_STEP - _LAST_STEP) * remaining
        move, adam = adam.update(gradient.div_(peak))
        points = threat.clip(move.mul_(per_image(width * size, move)).add_(points))
        threshold = threshold.addcmul(2 * crossed - 1, size, value=_THRESHOLD_RATE).clamp(0, 1)
        kept = _mean_square(points - origin, width).ge_(per_image(threshold.square(), points))
        return SigmaZeroState(origin.lerp(points, kept), adam, threshold, clearance)


def _mean_square(change: Tensor, width: float) -> Tensor:
    """Of each pixel's channels, in units of the width."""
    return per_pixel(change.square()).div_(channels(change) * width**2)
