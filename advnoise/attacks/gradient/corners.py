"""Steps from corner to corner of an L1 or L0 ball. On a linear model, the first is the best."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from advnoise.backends.network import Probe
from advnoise.engine.runner import Algorithm, run
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.objective import Objective
from advnoise.threat.threat import Threat


def run_corners(search: Search, objective: Objective, steps: int) -> Tensor:
    """Spend all of eps where the gradients so far promise most."""
    origin = search.threat.origin
    state = CornerState(origin, torch.zeros_like(origin))
    return search.outcome(run(search, CornerSteps(steps), state, objective))


class CornerState(NamedTuple):
    points: Tensor
    total: Tensor


@dataclass(frozen=True)
class CornerSteps(Algorithm[CornerState]):
    steps: int

    def phases(self) -> list[bool]:
        """Whether another step follows."""
        return [True] * self.steps + [False]

    def needs_gradient(self, phase: bool) -> bool:
        return phase

    def step(
        self, state: CornerState, probe: Probe, threat: Threat, goal: Goal, phase: bool
    ) -> CornerState:
        if not phase:
            return state
        total = state.total + probe.gradient
        move = threat.step(total, threat.eps, threat.origin, steepest=True)
        return CornerState(threat.project(threat.origin + move), total)
