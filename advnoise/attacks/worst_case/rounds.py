"""WorstCase on a deterministic model: which stage runs when, and on which images."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from advnoise.attacks.gradient.corners import run_corners
from advnoise.attacks.rivals import towards_each
from advnoise.attacks.worst_case.plan import (
    ALL,
    AT_THE_NEAREST,
    REMEDIES,
    RIVALS,
    ROUNDS,
    Aim,
    Gradients,
    RandomSearch,
    Reach,
)
from advnoise.attacks.worst_case.ranking import nearest_rivals
from advnoise.attacks.worst_case.runs import (
    RandomWalk,
    flat_gradients,
    run_gradients,
    run_labels_only,
    run_smallest,
)
from advnoise.backends.network import NoGradientError
from advnoise.engine.search import Search, Stage
from advnoise.threat.goal import Goal
from advnoise.threat.losses import lead, log_odds, targeted_dlr
from advnoise.threat.objective import Objective

# All of these are ours.
_NEWS = 0.2  # a stage has found something if it breaks an image or takes this share of its margin
_CONTENDING = 0.25  # a rival gets restarts if it came within this share of the margin of the best
_PAYING = 0.02  # of the standing images
_SMALLEST_SAMPLE = 4
_MASKED = 0.1  # gradients count as masked if random search takes this much more of the margin


class Rounds:
    """The rounds, on one batch. Each ``by_`` tensor holds the shares of the margin won so."""

    def __init__(self, search: Search, effort: float) -> None:
        self.search, self.effort = search, effort
        # Kept negative, so that an image that is wrong from the start shows no gain.
        self.clean_margin = search.best.merit.clamp_max(-1e-12)
        self.by_gradient = torch.zeros_like(self.clean_margin)
        self.by_search = torch.zeros_like(self.clean_margin)
        self.walk = RandomWalk(search, effort)
        self.rivals = search.goal.rivals(search.clean_logits, RIVALS)
        self.by_rival = torch.full_like(self.rivals, -1, dtype=self.clean_margin.dtype)
        self.ranked = False
        self.paying: set[str] = set()
        """The remedies that have broken a fair share of the images."""

    def run(self) -> None:
        search = self.search
        examined, flat = ~search.best.success, flat_gradients(search)
        if flat[examined].all():
            self.paying.add("random search")

        for number, stages in enumerate(ROUNDS, 1):
            for stage in stages:
                with suppress(NoGradientError):
                    self._run_stage(stage)
            if number == len(ROUNDS):
                search.delegate(partial(run_labels_only, self.effort), flat)
            search.stages.append(Stage(f"round {number}", search.robust()))

        log, useless = search.gradients, flat | (self.by_search > self.by_gradient + _MASKED)
        # Surrogate gradients and random search have made up for any zero gradient.
        search.gradients = log._replace(stalled=log.stalled & False, masked=examined & useless)

    def _run_stage(self, stage: Gradients | RandomSearch) -> None:
        if stage.aim == "corners" and self.search.threat.norm.order > 1:
            return
        standing, reach = self.search.count_robust(), stage.reach
        if isinstance(stage, RandomSearch):
            run = partial(self._search_at_random, stage)
        else:
            run = partial(self._follow_gradients, stage)
        self._extending(ALL if stage.aim in self.paying else reach, run)
        broken = standing - self.search.count_robust()
        if stage.aim in REMEDIES and broken > _PAYING * standing:
            self.paying.add(stage.aim)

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
        sample = max(math.ceil(reach.least * len(order)), _SMALLEST_SAMPLE) if reach.least else 0
        count = max(near, sample)
        while count and len(order):
            block, order = order[:count], order[count:]
            stage(torch.zeros_like(standing).index_fill_(0, block, True))
            best = self.search.best
            news = best.success | (self._nearness(best.merit) > before + _NEWS)
            independent = self.search.backend.examine(best.points).independent
            count = 2 * count if independent and news[block[len(block) // 2 :]].any() else 0

    def _follow_gradients(self, stage: Gradients, wanted: Tensor) -> None:
        if stage.runs == RIVALS and not self.ranked:
            self._rank_rivals()
        self._runs(stage, wanted, reverse=stage.aim == "reversed")
        if "reversed" in self.paying and stage.aim not in REMEDIES:
            self._runs(stage, wanted, reverse=True)

    def _runs(self, stage: Gradients, wanted: Tensor, reverse: bool) -> None:
        search, steps, refining = self.search, self.effort * stage.steps, stage.aim == "refining"

        def attempt(branch: Search, rival: Tensor) -> Tensor:
            if stage.aim == "smallest":
                return run_smallest(branch, rival, steps)
            objective = _objective(stage.aim, branch.goal, rival)
            if stage.aim == "corners":
                return run_corners(branch, objective, math.ceil(steps))
            objective = Objective(_negated, (objective,)) if reverse else objective
            start = branch.best.points.clone() if refining else None
            return run_gradients(branch, objective, steps, stage.smoothing, start=start)

        slots = self._slots(stage)
        rivals = self.rivals.gather(1, slots)
        if refining:
            rivals = search.goal.rivals(search.best.logits, 1).expand_as(slots)
        gains = self._nearness(towards_each(search, rivals, attempt, wanted, refining))
        if stage.aim == "rivals":
            self.by_rival.scatter_reduce_(1, slots, gains.where(wanted[:, None], -1), "amax")
        if not refining:
            self.by_gradient = self.by_gradient.maximum(gains.amax(1))

    def _slots(self, stage: Gradients) -> Tensor:
        """The rivals for a stage's runs: the best so far, or restarts once the rest lag far."""
        gains, order = self.by_rival.sort(dim=1, descending=True, stable=True)
        if stage.runs == RIVALS:
            return order
        contending = (gains >= gains[:, :1] - _CONTENDING).sum(1, keepdim=True)
        return order.gather(1, torch.arange(stage.runs, device=order.device) % contending)

    def _rank_rivals(self) -> None:
        search, self.ranked = self.search, True
        if search.goal.plain and search.backend.count_classes() > RIVALS + 1:
            self.rivals, distance = nearest_rivals(search, RIVALS)
            self.by_rival.fill_(-1)
            # Such an image may have seemed far, as long as only the likeliest classes were tried.
            self._runs(AT_THE_NEAREST, distance <= search.threat.eps, reverse=False)

    def _search_at_random(self, stage: RandomSearch, wanted: Tensor) -> None:
        attempt = partial(self.walk.part, stage.first, stage.last)
        wanted = wanted & (self.by_search >= stage.keeping_up * self.by_gradient)
        gains = self._nearness(self.search.delegate(attempt, wanted))
        self.by_search = self.by_search.maximum(gains)


def _objective(aim: Aim, goal: Goal, rival: Tensor) -> Objective:
    if aim in ("any class", "reversed"):
        return goal.by_rows(log_odds)
    if not goal.plain:
        return goal.margin
    return Objective(targeted_dlr if aim == "scale-free" else lead, (goal.labels, rival))


def _negated(logits: Tensor, objective: Objective) -> Tensor:
    """Some defences bend the scores so that their slope points away from the boundary."""
    return -objective(logits)
