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
_FIRST_STEP, _LAST_STEP = 1.5, 0.02
_FIRST_STEP_FROM_A_START = 0.5
_NOISE = 1.5  # times the step, at first


def run_annealed(
    search: Search, objective: Objective, steps: int, *, start: Tensor | None = None, draws: int = 1
) -> Tensor:
    """One run, under L-infinity or L2, from a random point.

    From a given ``start``, steps are shorter and noisy, so that runs from one point part ways.
    """
    algorithm, threat = AnnealedSteps(steps, start is not None), search.threat
    state = algorithm.init(threat.project(threat.sample()) if start is None else start)
    points = run(search, algorithm, state, objective, draws=draws)
    return search.outcome(points)


class AnnealedState(NamedTuple):
    points: Tensor
    taken: Tensor


@dataclass(frozen=True)
class AnnealedSteps(Algorithm[AnnealedState]):
    steps: int
    refining: bool

    rough_share: ClassVar[float] = 0.9  # ours

    def init(self, start: Tensor) -> AnnealedState:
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
        first = _FIRST_STEP_FROM_A_START if self.refining else _FIRST_STEP
        remaining = per_image((1 + (taken * (math.pi / self.steps)).cos()) / 2, points)
        direction = threat.free_direction(probe.gradient, points)
        if self.refining:
            direction = direction.addcmul_(remaining, threat.norm.sample(points), value=_NOISE)
        size = _LAST_STEP + (first - _LAST_STEP) * remaining
        ahead = threat.project(points.addcmul(size, direction, value=threat.eps))
        return AnnealedState(ahead, taken + 1)
