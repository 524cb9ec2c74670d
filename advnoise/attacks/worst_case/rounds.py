"""WorstCase on a deterministic model: which stage runs when, and on which images."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from advnoise.attacks.minimal.boundary import linear_distances
from advnoise.attacks.minimal.fab import run_fab
from advnoise.attacks.minimal.fmn import FMN
from advnoise.attacks.rivals import towards_each
from advnoise.attacks.worst_case.runs import run_gradients, run_random_search, spaced
from advnoise.backends.network import NoGradientError
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.losses import lead, log_odds, margin, targeted_dlr
from advnoise.threat.objective import Objective


class Reach(NamedTuple):
    """Which of the standing images a stage begins with."""

    nearness: float
    """Those that have lost this share of their clean margin..."""
    least: float
    """...and this share of all, if that is more."""


_ALL, _MANY, _SAMPLE = Reach(0, 1), Reach(0.4, 0.2), Reach(1, 0.1)
_NEAR, _NEAREST = Reach(0.7, 0.05), Reach(0.88, 0)

_Aim = Literal["any class", "rivals", "scale-free", "reversed", "smallest"]


class Gradients(NamedTuple):
    reach: Reach
    aim: _Aim
    steps: int
    runs: int = 1
    smoothing: float | None = None


class RandomSearch(NamedTuple):
    reach: Reach
    keeping_up: float
    """It takes the images where it has gained this share of what the gradients have."""
    first: float
    last: float
    """Its part of a whole run, which goes on from the points of the part before."""


# All that follows is ours, tuned on small MNIST and CIFAR-10 networks.
_ROUNDS: tuple[tuple[Gradients | RandomSearch, ...], ...] = (
    (
        Gradients(_ALL, "any class", 15, smoothing=0.3),
        Gradients(_ALL, "rivals", 10, runs=2, smoothing=0.5),
        RandomSearch(_ALL, 0, 0, 0.02),
    ),
    (
        Gradients(_MANY, "rivals", 10, runs=9, smoothing=0.3),
        Gradients(_SAMPLE, "scale-free", 25, runs=2),
        Gradients(_SAMPLE, "reversed", 15),
        Gradients(_SAMPLE, "smallest", 30),
        RandomSearch(_MANY, 0.85, 0.02, 0.2),
    ),
    (
        Gradients(_NEAR, "any class", 40, smoothing=1),
        Gradients(_NEAR, "rivals", 40, runs=3, smoothing=0.2),
        Gradients(_NEAR, "scale-free", 50, runs=2),
        RandomSearch(_NEAR, 0.95, 0.2, 1),
    ),
    (
        Gradients(_NEAREST, "rivals", 100, runs=4, smoothing=0.5),
        Gradients(_NEAREST, "rivals", 100, runs=4, smoothing=0.12),
        Gradients(_NEAREST, "any class", 100),
        Gradients(_NEAREST, "smallest", 100),
        RandomSearch(_NEAREST, 0.95, 0, 1),
    ),
)
_QUERIES = 5000  # in a whole run of random search
_RIVALS, _CANDIDATES = 9, 36  # the rivals are those with the nearest linearised boundaries (MALT)
_NEWS = 0.2  # a stage has found something if it breaks an image or takes this share of its margin
_CONTENDING = 0.25  # a rival gets restarts if it came within this share of the margin of the best
_MASKED = 0.1  # gradients count as masked if random search takes this much more of the margin


class Rounds:
    """The rounds, on one batch. Each ``by_`` tensor holds the shares of the margin won so."""

    def __init__(self, search: Search, effort: float) -> None:
        self.search, self.effort = search, effort
        # Kept negative, so that an image that is wrong from the start shows no gain.
        self.clean_margin = search.best.merit.clamp_max(-1e-12)
        self.by_gradient = torch.zeros_like(self.clean_margin)
        self.by_search = torch.zeros_like(self.clean_margin)
        self.searched = search.threat.origin.clone()
        self.rivals = search.goal.rivals(search.clean_logits, _RIVALS)
        self.by_rival = torch.full_like(self.rivals, -1, dtype=self.clean_margin.dtype)
        self.ranked = False

    def run(self) -> list[tuple[str, int]]:
        """Give each stage, with the number of images that were robust after it."""
        search, survivors = self.search, []
        examined = ~search.best.success
        try:
            search.gradient(search.threat.origin, search.goal.objective("ce"))
            differentiable = True
        except NoGradientError:
            differentiable = False
        flat = search.gradients.largest == 0

        for number, stages in enumerate(_ROUNDS, 1):
            for stage in stages:
                if isinstance(stage, RandomSearch):
                    name = "random search"
                    self._search_at_random(stage)
                elif differentiable:
                    name = stage.aim
                    self._extending(stage.reach, partial(self._follow_gradients, stage))
                else:
                    continue
                survivors.append((f"round {number}, {name}", search.count_robust()))

        log, useless = search.gradients, flat | (self.by_search > self.by_gradient + _MASKED)
        # Surrogate gradients and random search have made up for any zero gradient.
        search.gradients = log._replace(stalled=log.stalled & False, masked=examined & useless)
        return survivors

    def _nearness(self, margin: Tensor) -> Tensor:
        clean = self.clean_margin if margin.ndim == 1 else self.clean_margin[:, None]
        return (1 - margin / clean).nan_to_num(0).clamp(0, 1)

    def _extending(self, reach: Reach, stage: Callable[[Tensor], None]) -> None:
        """Run a stage on the nearest images, and on the next while the farther half gives news."""
        best = self.search.best
        before, standing = self._nearness(best.merit), ~best.success
        order = before.argsort(descending=True, stable=True)
        order = order[standing[order]]
        near = int((before[order] >= reach.nearness).sum())
        count = max(near, math.ceil(reach.least * len(order)))
        while count and len(order):
            block, order = order[:count], order[count:]
            stage(torch.zeros_like(standing).index_fill_(0, block, True))
            best = self.search.best
            news = best.success | (self._nearness(best.merit) > before + _NEWS)
            independent = self.search.backend.examine(best.points).independent
            count = 2 * count if independent and news[block[len(block) // 2 :]].any() else 0

    def _follow_gradients(self, stage: Gradients, wanted: Tensor) -> None:
        search, steps = self.search, self.effort * stage.steps

        def attempt(branch: Search, rival: Tensor) -> Tensor:
            if stage.aim == "smallest" and not branch.threat.sparse:
                return _run_smallest(branch, rival, math.ceil(steps))
            objective = _objective(stage.aim, branch.goal, rival)
            return run_gradients(branch, objective, steps, stage.smoothing)

        if stage.runs >= _RIVALS and not self.ranked:
            self._rank_rivals()
        slots = self._slots(stage)
        gains = self._nearness(towards_each(search, self.rivals.gather(1, slots), attempt, wanted))
        if stage.aim == "rivals":
            self.by_rival.scatter_reduce_(1, slots, gains.where(wanted[:, None], -1), "amax")
        self.by_gradient = self.by_gradient.maximum(gains.amax(1))

    def _slots(self, stage: Gradients) -> Tensor:
        """The rivals for a stage's runs: the best so far, or restarts once the rest lag far."""
        gains, order = self.by_rival.sort(dim=1, descending=True, stable=True)
        contending = (gains >= gains[:, :1] - _CONTENDING).sum(1, keepdim=True)
        turns = torch.arange(stage.runs, device=order.device).expand(len(order), -1)
        if stage.runs >= _RIVALS:
            return order
        return order.gather(1, turns % contending)

    def _rank_rivals(self) -> None:
        """With many classes, the likeliest are often not the nearest (Melamed et al., 2024)."""
        search, self.ranked = self.search, True
        candidates = search.goal.rivals(search.clean_logits, _CANDIDATES)
        if candidates.shape[1] <= _RIVALS or not search.goal.plain:
            return
        parts = [linear_distances(search, part) for part in candidates.split(_RIVALS, 1)]
        nearest = torch.cat(parts, 1).argsort(dim=1, stable=True)[:, :_RIVALS]
        self.rivals = candidates.gather(1, nearest)
        self.by_rival.fill_(-1)

    def _search_at_random(self, stage: RandomSearch) -> None:
        progress = spaced(stage.first, stage.last, self.effort * _QUERIES * (stage.last - stage.first))

        def attempt(branch: Search, rows: Tensor | slice) -> Tensor:
            start = self.searched[rows].clone() if stage.first else None
            self.searched[rows] = points = run_random_search(branch, progress, start)
            return points

        def where_it_keeps_up(wanted: Tensor) -> None:
            wanted = wanted & (self.by_search >= stage.keeping_up * self.by_gradient)
            gains = self._nearness(self.search.delegate(attempt, wanted))
            self.by_search = self.by_search.maximum(gains)

        self._extending(stage.reach, where_it_keeps_up)


def _run_smallest(search: Search, rival: Tensor, steps: int) -> Tensor:
    """It leaves the ball and comes back along the boundary, past what masks the gradient inside."""
    return FMN(steps=steps).answer(search)


def _objective(aim: _Aim, goal: Goal, rival: Tensor) -> Objective:
    if aim == "reversed":
        return goal.by_rows(_negated_margin)
    if aim in ("any class", "smallest"):
        return goal.by_rows(log_odds)
    if not goal.plain:
        return goal.margin
    return Objective(lead if aim == "rivals" else targeted_dlr, (goal.labels, rival))


def _negated_margin(logits: Tensor, classes: Tensor) -> Tensor:
    """Some defences bend the scores so that their slope points away from the boundary."""
    return -margin(logits, classes)
