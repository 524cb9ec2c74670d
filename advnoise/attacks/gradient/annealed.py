"""Gradient steps whose size falls along a cosine. For short runs they beat Auto-PGD's."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from advnoise.backends.network import Probe
from advnoise.engine.runner import Algorithm, run
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.norms import per_image
from advnoise.threat.objective import Objective
from advnoise.threat.threat import Threat

# Ours, as shares of eps. Results hardly move between half and twice the first.
_FIRST_STEP, _LAST_STEP = 1.5, 0.03


def run_annealed(
    search: Search, objective: Objective, steps: int, *, draws: int = 1, exact: bool = False
) -> Tensor:
    """One run from a random start, under L-infinity or L2."""
    algorithm = AnnealedSteps(steps)
    state = algorithm.init(search.threat)
    points = run(search, algorithm, state, objective, draws=draws, exact=exact)
    return search.best.points if search.stopping else points  # the tracker has seen them all


class AnnealedState(NamedTuple):
    points: Tensor
    taken: Tensor


@dataclass(frozen=True)
class AnnealedSteps(Algorithm[AnnealedState]):
    steps: int

    rough_share: ClassVar[float] = 0.9

    def init(self, threat: Threat) -> AnnealedState:
        start = threat.project(threat.sample())
        return AnnealedState(start, start.new_zeros(len(start)))

    def phases(self) -> list[bool]:
        """Whether another step follows."""
        return [True] * self.steps + [False]

    def needs_gradient(self, phase: bool) -> bool:
        return phase

    def step(
        self, state: AnnealedState, probe: Probe, threat: Threat, goal: Goal, phase: bool
    ) -> AnnealedState:
        if not phase:
            return state
        points, taken = state
        remaining = per_image((1 + (taken * (math.pi / self.steps)).cos()) / 2, points)
        size = _LAST_STEP + (_FIRST_STEP - _LAST_STEP) * remaining
        direction = threat.free_direction(probe.gradient, points)
        ahead = threat.project(points.addcmul(size, direction, value=threat.eps))
        return AnnealedState(ahead, taken + 1)
