"""Sparse-RS: random search over which pixels to repaint, with the model's scores alone."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from advnoise._helpers.settings import check_positive
from advnoise.attacks.black_box.base import BlackBoxAttack
from advnoise.backends.network import Probe
from advnoise.engine.runner import Algorithm, run
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.norms import NormName, channels, per_pixel, pick, whole_pixels
from advnoise.threat.threat import Threat

# All are the paper's. The share that moves is alpha over a divisor, which changes at these marks.
_STEPS, _ALPHA, _TARGETED_ALPHA = 10_000, 0.3, 0.1
_MARKS, _DIVISORS = (0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8), (2, 4, 5, 6, 8, 10, 12, 15, 20)


@dataclass(frozen=True, kw_only=True)
class SparseRS(BlackBoxAttack):
    r"""Sparse-RS (`Croce et al., 2022 <https://arxiv.org/abs/2006.12834>`_): random search
    under L0, with the model's scores alone.

    It paints ``eps`` random pixels with corners of the colour cube. Each query puts n of them back
    and paints as many others:

    .. math:: n = \max(1, \lfloor \epsilon \alpha / D \rfloor)

    The divisor D grows from 2 to 20 during a run. The change stands unless the margin falls (with a
    target, unless its cross-entropy rises).

    Departures from the paper: a pixel never gets the colour that it has, and one whose new place is
    taken changes colour where it is. A tie is accepted.

    Args:
        eps: The number of pixels.
        norm: Only ``"l0"``: the pixels that change in any channel.
        steps: The number of points to try for each image: by default 10,000, or what ``budget``
            allows. Give one of the two.
        alpha: Sets how many pixels move at once. By default 0.3 or, with a target, 0.1.

    Example:
        >>> result = advnoise.SparseRS(eps=10, budget=100).run(model, images, labels)
        >>> bool(result.distance.max() <= 10 and result.queries.max() <= 100)
        True
    """

    norm: NormName = "l0"
    steps: int | None = None
    alpha: float | None = None

    norms: ClassVar[tuple[str, ...]] = ("l0",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_steps(self.steps)
        check_positive("eps", self.eps or None)
        if self.alpha is not None and not 0 < self.alpha <= _DIVISORS[0]:
            raise ValueError(f"alpha must lie in (0, {_DIVISORS[0]}], not {self.alpha}.")
        self.space.check_finite(self.name)

    def perturb(self, search: Search) -> Tensor:
        steps = self.search_queries(self.steps or _STEPS)
        alpha = self.alpha or (_ALPHA if search.goal.target is None else _TARGETED_ALPHA)
        points = run_sparse_rs(search, [share_at(step / steps, alpha) for step in range(1, steps)])
        return search.outcome(points)


def share_at(progress: float, alpha: float = _ALPHA) -> float:
    """The share of the painted pixels that a query moves, this far into a run."""
    return alpha / _DIVISORS[bisect_left(_MARKS, progress)]


def run_sparse_rs(search: Search, shares: list[float], start: Tensor | None = None) -> Tensor:
    """Move each share of the pixels in turn, and keep what brings an image nearer its goal."""
    goal, threat = search.goal, search.threat
    if not (pixels := whole_pixels(threat.eps, _pixels(threat.origin).shape[2])):
        return threat.origin
    algorithm = SparseRSSteps([max(int(share * pixels), 1) for share in shares])
    objective = goal.margin if goal.target is None else goal.objective("ce")
    return run(search, algorithm, algorithm.init(threat, pixels, start), objective)


class SparseRSState(NamedTuple):
    points: Tensor
    places: Tensor
    """The pixels that are painted in ``points``, all different: shape (N, eps)."""
    kept: Tensor
    kept_places: Tensor
    score: Tensor
    pool: Tensor
    """All pixels, with those that the mask allows first."""
    allowed: Tensor
    """How many it allows, shape (N, 1)."""


@dataclass(frozen=True)
class SparseRSSteps(Algorithm[SparseRSState]):
    """It keeps the model's precision: one pixel moves a score by less than 16 bits resolve."""

    counts: list[int] = field(compare=False)

    def init(self, threat: Threat, pixels: int, start: Tensor | None) -> SparseRSState:
        ranks = threat.random_ranks()
        allowed = (ranks >= 0).flatten(1).sum(1, keepdim=True)
        if start is not None:
            start = threat.project(start)
            ranks = ranks + (per_pixel((start - threat.origin).abs()) > 0)
        pool = ranks.flatten(1).argsort(descending=True)
        places = pool[:, :pixels].clone()
        if start is None:
            start = _repainted(threat, threat.origin, places, places)
        score = start.new_full((len(start),), -torch.inf)
        return SparseRSState(start, places, start, places, score, pool, allowed)

    def phases(self) -> list[int | None]:
        """How many pixels to move next."""
        return [*self.counts, None]

    def needs_gradient(self, phase: int | None) -> bool:
        return False

    def step(
        self, state: SparseRSState, probe: Probe, threat: Threat, goal: Goal, phase: int | None
    ) -> SparseRSState:
        # Accepting ties lets the search cross the plateaus of a quantised model.
        better = probe.loss >= state.score
        points = kept = pick(better, state.points, state.kept)
        places = kept_places = pick(better, state.places, state.kept_places)
        if phase is not None:
            slots = torch.rand_like(places, dtype=torch.float32).topk(phase, sorted=False).indices
            old = places.gather(1, slots)
            new = _free_places(state.pool, state.allowed, places, old)
            points, places = _repainted(threat, kept, old, new), places.scatter(1, slots, new)
        score = torch.fmax(state.score, probe.loss)
        return SparseRSState(points, places, kept, kept_places, score, state.pool, state.allowed)

    def answer(self, state: SparseRSState) -> Tensor:
        return state.kept


def _free_places(pool: Tensor, allowed: Tensor, places: Tensor, old: Tensor) -> Tensor:
    """A random new place for each old one, which stays if its draw is painted or drawn twice."""
    draws = pool.gather(1, (torch.rand_like(old, dtype=torch.float32) * allowed).long())
    claims = torch.cat([draws, places], 1)
    numbers = torch.arange(claims.shape[1], device=claims.device).expand_as(claims)
    last_claim = torch.zeros_like(pool).scatter_reduce_(1, claims, numbers, "amax")
    return torch.where(last_claim.gather(1, draws) == numbers[:, : old.shape[1]], draws, old)


def _repainted(threat: Threat, points: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """Put the old places back, and give the new ones a random corner other than their colour."""
    (low, high), before, origin = threat.space.bounds, _pixels(points), _pixels(threat.origin)
    old, new = (places[:, None].expand(-1, origin.shape[1], -1) for places in (old, new))
    present = before.gather(2, new)
    upper = torch.rand_like(present) < 0.5
    idle = torch.where(upper, present == high, present == low).all(1, keepdim=True)
    colours = torch.full_like(present, low).masked_fill_(upper ^ idle, high)
    after = (
        before.scatter(2, old, origin.gather(2, old)).scatter_(2, new, colours).view(points.shape)
    )
    return after if threat.mask is None else threat.clip(after)


def _pixels(batch: Tensor) -> Tensor:
    """See any batch as (N, channels, pixels)."""
    return batch.reshape(len(batch), channels(batch), -1)
