"""WorstCase on a randomised model, where no one pass decides anything."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from advnoise.attacks.worst_case.runs import RandomWalk, flat_gradients, run_gradients
from advnoise.backends.network import NoGradientError
from advnoise.engine.search import Search
from advnoise.threat.losses import Loss, log_odds, margin
from advnoise.threat.norms import pick

# AutoAttack averages 20 draws too. The rest is ours.
_DRAWS, _FEW_DRAWS = 20, 4
_STEPS, _SMOOTHING = 30, 0.3
# Random search runs in parts, because a lucky score would otherwise stand for the rest of a run.
_MARKS = (0, 0.03, 0.1, 0.2, 0.4, 0.7, 1)
_KEEPING_UP = 0.7  # it goes on where it has gained this share of what the gradients have


def run_randomised(search: Search, effort: float) -> Tensor:
    """Give for each image the point that met the goal most often, in fresh draws."""
    contest, walk = _Contest(search), RandomWalk(search, effort)
    clean, flat = contest.margin, flat_gradients(search)

    def gradients(loss: Loss, width: float | None, draws: int, branch: Search, _: object) -> Tensor:
        return run_gradients(branch, branch.goal.by_rows(loss), effort * _STEPS, width, draws=draws)

    with suppress(NoGradientError):
        contest.enter(partial(gradients, log_odds, _SMOOTHING, _FEW_DRAWS))
        contest.enter(partial(gradients, margin, _SMOOTHING, _DRAWS))
        contest.enter(partial(gradients, log_odds, None, _DRAWS), ~flat)
    by_gradient, wanted = contest.margin - clean, None
    for first, last in pairwise(_MARKS):
        by_search = contest.enter(partial(walk.part, first, last), wanted) - clean
        wanted = (by_search >= _KEEPING_UP * by_gradient) | (by_gradient <= 0)
    log = search.gradients
    search.gradients = log._replace(stalled=log.stalled & False, masked=flat)
    return contest.points


class _Contest:
    """Each image's best point, by how often it meets the goal and then by its mean margin."""

    def __init__(self, search: Search) -> None:
        self.search, self.points = search, search.threat.origin
        self.rate, self.margin = _score(search.branch(None, stop_early=False), self.points)

    def enter(
        self,
        attempt: Callable[[Search, Tensor | slice], Tensor],
        wanted: Tensor | None = None,
    ) -> Tensor:
        """Run ``attempt(branch, rows)`` where some draw still fails. Give its mean margins."""
        search, unsure = self.search, self.rate < 1
        rows = search.open_rows(unsure if wanted is None else unsure & wanted)
        points, rate = self.points.clone(), torch.zeros_like(self.rate)
        mean = torch.full_like(self.margin, -torch.inf)
        if rows is None or len(rows):
            branch = search.branch(rows, stop_early=False)
            index = slice(None) if rows is None else rows
            points[index] = branch.threat.project(attempt(branch, index))
            rate[index], mean[index] = _score(branch, points[index])
            search.gradients = search.gradients.merge(branch.gradients, rows)
        better = torch.where(rate == self.rate, mean > self.margin, rate > self.rate)
        self.points = pick(better, points, self.points)
        self.rate, self.margin = rate.where(better, self.rate), mean.where(better, self.margin)
        return mean


def _score(search: Search, points: Tensor) -> tuple[Tensor, Tensor]:
    draws = [search.logits(points) for _ in range(_DRAWS)]
    met = torch.stack([search.goal.met(logits) for logits in draws]).to(points.dtype)
    return met.mean(0), torch.stack([*map(search.goal.margin, draws)]).mean(0).to(points.dtype)
