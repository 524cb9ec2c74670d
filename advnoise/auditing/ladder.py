"""The audit's attack: short runs at smaller bounds, and then the full attack on what is left."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from advnoise.attacks.base import Attack
from advnoise.attacks.compose import Cascade
from advnoise.attacks.worst_case.runs import RandomWalk, run_gradients
from advnoise.backends.network import NoGradientError
from advnoise.engine.search import Search, Stage
from advnoise.threat.losses import log_odds

SHORT_RUNS = "short runs"


class Rung(NamedTuple):
    share: float
    """Of the audit's eps."""
    steps: int
    smoothing: float | None
    """The first width of its surrogate gradients, or None for true ones."""


# Ours. The lowest rungs tell the weakest images apart. A network is nearly linear so close to an
# image, so a few true gradients do there. The others are like WorstCase's first stage.
RUNGS = (
    Rung(1 / 256, 2, None),
    Rung(1 / 64, 3, None),
    Rung(1 / 16, 5, None),
    *(Rung(share, 10, 0.3) for share in (1 / 8, 1 / 4, 1 / 2, 3 / 4)),
)
_WALK = 0.01  # of a whole random search, as in WorstCase's first round


class Ladder(Cascade):
    """One attack, for a curve. Below its own eps, a short run stands in for it.

    The whole of WorstCase at each bound would cost several times as much as the verdict.
    """

    @property
    def attack(self) -> Attack:
        return self.stages[0]

    @property
    def name(self) -> str:
        return f"{SHORT_RUNS} and {self.attack.name}"

    @property
    def seeks_smallest(self) -> bool:  # type: ignore[override]
        return False

    def radii(self) -> list[float]:
        """Zero, the rungs that the threat allows, and eps."""
        radii = {0.0, self.eps}
        for rung in RUNGS:
            radius = rung.share * self.eps
            with suppress(ValueError):  # it is less than one level of an 8-bit file
                radii.add(replace(self, eps=radius // 1 if self.norm == "l0" else radius).eps)
        return sorted(radii)

    def perturb(self, search: Search) -> Tensor:
        if (share := search.threat.eps / self.eps) < 1:
            rung = min(RUNGS, key=lambda rung: abs(math.log(rung.share / share)))
            try:
                search.delegate(partial(_short_run, rung))
            except NoGradientError:
                search.delegate(partial(RandomWalk(search, 1).part, 0, _WALK))
        search.stages.append(Stage(SHORT_RUNS, search.robust()))
        if share < 1:
            return search.best.points
        points = self.attack.answer(search)
        if len(search.stages) == 1:  # it names no stages of its own
            search.stages.append(Stage(self.attack.name, search.robust()))
        return points


def _short_run(rung: Rung, search: Search, _: object) -> Tensor:
    start = search.threat.origin.clone() if rung.smoothing is None else None
    objective = search.goal.by_rows(log_odds)
    return run_gradients(search, objective, rung.steps, rung.smoothing, start=start)
