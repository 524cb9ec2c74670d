"""The kinds of run that WorstCase is made of, each by the best method for the threat's norm."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from advnoise.attacks.black_box.sparse_rs import run_sparse_rs, share_at
from advnoise.attacks.black_box.square import area_at, run_square
from advnoise.attacks.gradient.annealed import run_annealed
from advnoise.attacks.gradient.apgd import run_apgd
from advnoise.attacks.minimal.fab import run_fab
from advnoise.attacks.minimal.fmn import FMN
from advnoise.attacks.minimal.sigma_zero import run_sigma_zero
from advnoise.engine.search import Search
from advnoise.threat.norms import NORMS, channels
from advnoise.threat.objective import Objective

# Ours. A sparse change must first find its pixels, which takes this many times as many steps.
_LENGTH_BY_ORDER: dict[float, float] = {1: 2.5, 0: 6}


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


def run_random_search(search: Search, progress: list[float], start: Tensor | None) -> Tensor:
    """Square or Sparse-RS, with one query at each of these shares of the way through a run."""
    threat = search.threat
    if threat.norm.order > 1:
        return run_square(search, [*map(area_at, progress)], start)
    if threat.sparse:
        return run_sparse_rs(search, [*map(share_at, progress)], start)
    if not math.isfinite(threat.space.width):
        return threat.origin
    # Under L1, as many whole pixels as the ball is sure to hold.
    pixels = threat.eps // (channels(threat.origin) * threat.space.width)
    sparse = search.branch(None, stop_early=search.stopping and pixels > 0)
    sparse.threat = replace(threat, norm=NORMS["l0"], eps=max(pixels, 1))
    return threat.project(run_random_search(sparse, progress, start))


def spaced(first: float, last: float, count: float) -> list[float]:
    return torch.linspace(first, last, math.ceil(count)).tolist()
