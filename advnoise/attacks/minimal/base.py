"""What the attacks that look for the smallest change have in common."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from advnoise._helpers.settings import check_count
from advnoise.attacks.base import Attack
from advnoise.backends.network import Probe
from advnoise.engine.runner import Algorithm, run
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.norms import NormName, per_pixel, pick, top_pixels
from advnoise.threat.threat import Threat


@dataclass(frozen=True, kw_only=True)
class MinimalAttack(Attack):
    r"""An attack that seeks the smallest change, and so answers for every ``eps`` at once.

    .. math:: \min_u \|u - x\| \quad \text{such that} \quad m(u) > 0

    Args:
        eps: Optional. It caps the result, and :func:`~advnoise.evaluate` stops an image that is
            within it.
        refine: Forward passes spent at the end on bisecting between the original and the result.
    """

    eps: float = torch.inf
    norm: NormName = "l2"
    refine: int = 8

    seeks_smallest: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("refine", self.refine, least=0)

    @abstractmethod
    def approach(self, search: Search) -> Tensor:
        """The algorithm, on an unbounded ``search`` that ranks by norm. Give its last points."""

    def aim(self, goal: Goal) -> Goal:
        """The goal that :meth:`approach` is to reach."""
        return goal

    def perturb(self, search: Search) -> Tensor:
        return run_minimal(
            search, lambda nearest, _: self.approach(nearest), self.refine, self.aim(search.goal)
        )


def run_minimal(
    search: Search,
    approach: Callable[[Search, Tensor | slice], Tensor],
    refine: int,
    goal: Goal | None = None,
) -> Tensor:
    """Run ``approach(branch, rows)`` on an unbounded branch of the open images, and refine it.

    This gives each image's smallest success or else its last point, which may lie outside ``eps``.
    """
    _, rows = search.clean_logits, search.open_rows()
    if rows is not None and not len(rows):
        return search.best.points
    least = 1 if search.threat.sparse else 0  # no change is smaller than one pixel
    enough = search.threat.eps if search.stopping else least
    nearest = search.branch(rows, eps=torch.inf, goal=goal, stop_early=True, enough=enough)
    index = slice(None) if rows is None else rows
    last = nearest.best.points if nearest.done else approach(nearest, index)
    if refine and nearest.best.success.any():
        steps: Any = Pruning(refine) if search.threat.sparse else Bisection(refine)
        start = steps.init(nearest.threat, nearest.best.points, clearance(nearest))
        run(nearest, steps, start, nearest.goal.margin, wanted=nearest.best.success)
    search.merge(nearest, rows)
    points = pick(nearest.best.success, nearest.best.points, last)
    return points if rows is None else search.best.points.index_copy(0, rows, points)


def clearance(search: Search) -> Tensor:
    """The margin from which the tracker takes a point for a success."""
    return search.tracker.criterion.clearance(search.best.scale).to(search.best.points.dtype)


class BisectionState(NamedTuple):
    points: Tensor
    inside: Tensor
    """The end of the segment that does not meet the goal."""
    beyond: Tensor
    clearance: Tensor


@dataclass(frozen=True)
class Bisection(Algorithm[BisectionState]):
    """Halves the segment from each original to a point beyond the boundary."""

    steps: int

    def init(self, threat: Threat, beyond: Tensor, clearance: Tensor) -> BisectionState:
        return BisectionState(
            (threat.origin + beyond) / 2, threat.origin, beyond.clone(), clearance
        )

    def phases(self) -> list[None]:
        return [None] * self.steps

    def needs_gradient(self, phase: None) -> bool:
        return False

    def step(
        self, state: BisectionState, probe: Probe, threat: Threat, goal: Goal, phase: None
    ) -> BisectionState:
        crossed = probe.loss > state.clearance
        inside = pick(crossed, state.inside, state.points)
        beyond = pick(crossed, state.points, state.beyond)
        return BisectionState((inside + beyond) / 2, inside, beyond, state.clearance)


class PruningState(NamedTuple):
    points: Tensor
    beyond: Tensor
    untried: Tensor
    """For each changed pixel that has yet to be tried, the inverse of how far it has moved."""
    clearance: Tensor


@dataclass(frozen=True)
class Pruning(Algorithm[PruningState]):
    """Puts changed pixels back one at a time, the faintest first, wherever the goal stays met."""

    steps: int

    def init(self, threat: Threat, beyond: Tensor, clearance: Tensor) -> PruningState:
        untried = per_pixel((beyond - threat.origin).abs()).reciprocal().nan_to_num(posinf=0)
        return self._restoring_one(threat, beyond.clone(), untried, clearance)

    def phases(self) -> list[None]:
        return [None] * self.steps

    def needs_gradient(self, phase: None) -> bool:
        return False

    def step(
        self, state: PruningState, probe: Probe, threat: Threat, goal: Goal, phase: None
    ) -> PruningState:
        beyond = pick(probe.loss > state.clearance, state.points, state.beyond)
        return self._restoring_one(threat, beyond, state.untried, state.clearance)

    def _restoring_one(
        self, threat: Threat, beyond: Tensor, untried: Tensor, clearance: Tensor
    ) -> PruningState:
        pixel = top_pixels(untried, 1)
        points = torch.where(pixel, threat.origin, beyond)
        return PruningState(points, beyond, untried.masked_fill(pixel, 0), clearance)
