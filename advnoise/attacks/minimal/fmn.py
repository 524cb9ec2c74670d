"""The fast minimum-norm attack: gradient steps inside a ball that shrinks on success."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from advnoise._helpers.settings import check_count
from advnoise.attacks.minimal.base import MinimalAttack, clearance
from advnoise.attacks.minimal.boundary import Boundary, first_boundary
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
_FIRST_OVERSHOOT = 1.02  # DeepFool's


@dataclass(frozen=True, kw_only=True)
class FMN(MinimalAttack):
    """The fast minimum-norm attack (Pintor et al., 2021), under L2, L-infinity or L1.

    One run gives a whole curve of accuracy against eps. Unlike the paper's, the step is a share
    of the current radius, so it needs no tuning, and the first step goes to the nearest
    linearised boundary, as in :class:`DeepFool`.

    Args:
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

    rough_share: ClassVar[float] = 0.5  # after that, its margins are as small as the rounding

    def init(self, threat: Threat, boundary: Boundary, clearance: Tensor) -> FMNState:
        radius = _FIRST_OVERSHOOT * boundary.distance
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
