"""The kinds of run that WorstCase is made of, each by the best method for the threat's norm."""

import math
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from advnoise.attacks.black_box.cgba import CGBA
from advnoise.attacks.black_box.rays import RayS
from advnoise.attacks.black_box.sparse_rs import run_sparse_rs, share_at
from advnoise.attacks.black_box.square import area_at, run_square
from advnoise.attacks.gradient.annealed import run_annealed
from advnoise.attacks.gradient.apgd import run_apgd
from advnoise.attacks.minimal.base import run_minimal
from advnoise.attacks.minimal.fab import run_fab
from advnoise.attacks.minimal.fmn import FMN
from advnoise.attacks.minimal.sigma_zero import run_sigma_zero
from advnoise.backends.network import NoGradientError
from advnoise.engine.search import Search
from advnoise.threat.norms import NORMS, channels
from advnoise.threat.objective import Objective
from advnoise.threat.pixels import PixelSpace
from advnoise.threat.threat import Threat

# Ours. A sparse change must first find its pixels, which takes this many times as many steps.
_LENGTH_BY_ORDER: dict[float, float] = {1: 2.5, 0: 6}
_QUERIES = 5000  # in a whole run of random search, as in AutoAttack


def run_gradients(
    search: Search,
    objective: Objective,
    steps: float,
    smoothing: float | None,
    *,
    start: Tensor | None = None,
    draws: int = 1,
) -> Tensor:
    """Raise an objective by surrogate gradients of this first width or, for None, true ones."""
    order = search.threat.norm.order
    count = math.ceil(steps * _LENGTH_BY_ORDER.get(order, 1))
    with search.backend.smoothing(smoothing):
        if order == 0:
            return run_sigma_zero(search, objective, count * draws, start)
        run = run_apgd if order == 1 or smoothing is None else run_annealed
        return run(search, objective, count, start=start, draws=draws)


def run_smallest(search: Search, rival: Tensor, steps: float) -> Tensor:
    """Leave the ball and come back along the boundary, past whatever masks the gradient inside."""
    threat = search.threat
    if threat.sparse:
        return run_gradients(search, search.goal.margin, steps, None)
    if threat.norm.order == 1:
        return FMN(steps=math.ceil(steps * _LENGTH_BY_ORDER[1])).answer(search)
    return threat.project(run_fab(search, rival, math.ceil(steps)))


def run_labels_only(effort: float, search: Search, _: Tensor | slice) -> Tensor:
    """Come back from afar by the label alone, for scores that are too flat for random search."""
    threat = search.threat
    if threat.norm.order <= 1 or not math.isfinite(threat.space.width):
        return search.best.points
    attack = (CGBA if threat.norm.order == 2 else RayS)(**vars(threat.space))

    def approach(nearest: Search, _: Tensor | slice) -> Tensor:
        attack.approach(nearest, math.ceil(effort * _QUERIES), search)
        return nearest.best.points

    run_minimal(search, approach, refine=0)
    return search.best.points


def flat_gradients(search: Search) -> Tensor:
    """Whether each open image's true gradient is zero or missing, at a random point."""
    with suppress(NoGradientError):
        search.gradient(search.threat.project(search.threat.sample()), search.goal.objective("ce"))
    return search.gradients.largest == 0


class RandomWalk:
    """Random search on one batch, in parts that each go on from where the last ended."""

    def __init__(self, search: Search, effort: float) -> None:
        self._points, self._queries = search.threat.origin.clone(), effort * _QUERIES

    def part(self, first: float, last: float, branch: Search, rows: Tensor | slice) -> Tensor:
        """From one share of a whole run to another."""
        progress = torch.linspace(first, last, math.ceil(self._queries * (last - first))).tolist()
        start = self._points[rows].clone() if first else None
        self._points[rows] = points = _search_at_random(branch, progress, start)
        return points


def _search_at_random(search: Search, progress: list[float], start: Tensor | None) -> Tensor:
    threat = search.threat
    if threat.norm.order > 1:
        return run_square(search, [*map(area_at, progress)], start)
    if threat.sparse:
        return run_sparse_rs(search, [*map(share_at, progress)], start)
    # Under L1, as many whole pixels as the ball is sure to hold.
    space = threat.space if threat.eight_bit else _within_reach(threat)
    pixels = threat.eps // (channels(threat.origin) * space.width)
    sparse = search.branch(None, stop_early=search.stopping and pixels > 0)
    sparse.threat = replace(threat, norm=NORMS["l0"], eps=max(pixels, 1), space=space)
    return threat.project(_search_at_random(sparse, progress, start))


def _within_reach(threat: Threat) -> PixelSpace:
    """The pixel space without the values that no change reaches: bounds may be infinite."""
    (low, high), (least, most) = threat.space.bounds, map(float, threat.origin.aminmax())
    bounds = max(low, least - threat.eps), min(high, most + threat.eps)
    return replace(threat.space, bounds=bounds)
