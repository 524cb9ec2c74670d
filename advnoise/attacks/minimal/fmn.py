"""The fast minimum-norm attack: gradient steps inside a ball that shrinks on success."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from advnoise._helpers.settings import check_count
from advnoise.attacks.minimal.base import MinimalAttack, clearance
from advnoise.attacks.minimal.boundary import OVERSHOOT, Boundary, first_boundary
from advnoise.backends.network import Probe
from advnoise.engine.runner import Algorithm, run
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.norms import LENGTHS, per_image
from advnoise.threat.threat import Threat

# The radius changes by a rate that falls along a cosine. These are the paper's.
_LAST_RATE, _RATE_RANGE = 0.001, 0.05
# So does the step, as a share of the radius. These are ours: the paper's step is absolute.
_LAST_STEP, _STEP_RANGE = 0.01, 0.5


@dataclass(frozen=True, kw_only=True)
class FMN(MinimalAttack):
    r"""The fast minimum-norm attack (`Pintor et al., 2021 <https://arxiv.org/abs/2102.12827>`_).
    One run gives a whole curve of accuracy against eps.

    It raises the margin m inside a ball of radius r round the image x. The ball shrinks while the
    point u meets the goal, and else grows. With :math:`r^*` the smallest distance of a success so
    far, q the dual norm, s the steepest step of a given size and :math:`P_r` the projection:

    .. math::

        r \gets \begin{cases}
            \min(r^*, (1 - \gamma) r) & \text{if u meets the goal} \\
            (1 + \gamma) r & \text{if an earlier point did} \\
            (1 + \gamma) (\|u - x\| + |m| / \|\nabla m\|_q) & \text{otherwise}
        \end{cases}

        u \gets P_r(u + s(\nabla m, \alpha r))

    Along a cosine, :math:`\gamma` falls from 0.051 to 0.001, and :math:`\alpha` from 0.51 to 0.01.

    Departures from the paper: the step is the steepest in the attack's norm and a share of the
    radius, so it needs no tuning. Until a success, it is at least the distance to the linearised
    boundary, and the first goes to the nearest class, as in :class:`DeepFool`. Values that push
    against a bound are left out of the gradient. For L0, use :class:`SigmaZero`.

    Args:
        norm: ``"l2"``, ``"linf"`` or ``"l1"``.
        steps: The number of gradients.

    Example:
        >>> distance = advnoise.FMN(norm="linf", steps=20).run(model, images, labels).distance
    """

    steps: int = 100
    refine: int = 0

    norms: ClassVar[tuple[str, ...]] = LENGTHS

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps)

    def approach(self, search: Search) -> Tensor:
        steps, (boundary, _) = FMNSteps(self.steps), first_boundary(search)
        return run(
            search,
            steps,
            steps.init(search.threat, boundary, clearance(search)),
            search.goal.margin,
        )


class FMNState(NamedTuple):
    points: Tensor
    radius: Tensor
    nearest: Tensor
    """The smallest distance at which the goal was met, or infinity."""
    taken: Tensor
    clearance: Tensor


@dataclass(frozen=True)
class FMNSteps(Algorithm[FMNState]):
    steps: int

    rough_share: ClassVar[float] = 0.5  # ours: after that, margins are as small as the rounding

    def init(self, threat: Threat, boundary: Boundary, clearance: Tensor) -> FMNState:
        radius = (1 + OVERSHOOT) * boundary.distance
        points = _move(threat, threat.origin, boundary.normal, radius, radius)
        return FMNState(
            points, radius, torch.full_like(radius, torch.inf), torch.ones_like(radius), clearance
        )

    def phases(self) -> list[bool]:
        """Whether another step follows."""
        return [True] * (self.steps - 1) + [False]

    def needs_gradient(self, phase: bool) -> bool:
        return phase

    def step(
        self, state: FMNState, probe: Probe, threat: Threat, goal: Goal, phase: bool
    ) -> FMNState:
        if not phase:
            return state
        points, radius, nearest, taken, clearance = state
        crossed, distance = probe.loss > clearance, threat.distance(points)
        nearest = torch.where(crossed, nearest.minimum(distance), nearest)
        found, gradient = nearest < torch.inf, threat.usable(probe.gradient, points)

        remaining = (1 + (taken * (math.pi / self.steps)).cos()) / 2
        rate = _LAST_RATE + _RATE_RANGE * remaining
        gap = ((clearance - probe.loss).abs() / threat.norm.dual_size(gradient)).nan_to_num(0, 0)
        grown = torch.where(found, radius, distance + gap) * (1 + rate)
        radius = torch.where(crossed, nearest.minimum(radius * (1 - rate)), grown)
        size = radius * (_LAST_STEP + _STEP_RANGE * remaining)
        size = torch.where(found, size, size.maximum(gap))
        return FMNState(
            _move(threat, points, gradient, size, radius), radius, nearest, taken + 1, clearance
        )

    def forget_losses(self, state: FMNState) -> FMNState:
        return state._replace(nearest=torch.full_like(state.nearest, torch.inf))


def _move(threat: Threat, points: Tensor, gradient: Tensor, size: Tensor, radius: Tensor) -> Tensor:
    move = threat.step(gradient, per_image(size, points), points, steepest=True)
    return threat.project(points + move, per_image(radius, points))
