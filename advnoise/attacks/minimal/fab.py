"""The fast adaptive boundary attack: project onto the linearised boundary, again and again."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from advnoise._helpers.settings import check_count
from advnoise.attacks.minimal.base import MinimalAttack, clearance
from advnoise.attacks.minimal.boundary import CANDIDATES, margins, nearest_boundary, rivals_of
from advnoise.attacks.minimal.planes import onto_plane
from advnoise.attacks.rivals import towards_each
from advnoise.backends.network import Probe
from advnoise.engine.runner import Algorithm, run
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.norms import per_image
from advnoise.threat.threat import Threat

# All are the paper's: its alpha_max, eta and beta.
_LARGEST_BIAS, _OVERSHOOT, _STEP_BACK = 0.1, 1.05, 0.9

_Phase = Literal["project", "look"]


@dataclass(frozen=True, kw_only=True)
class FAB(MinimalAttack):
    """FAB (`Croce and Hein, 2020 <https://arxiv.org/abs/1907.02044>`_), under L2, L-infinity or L1.

    Each step linearises the boundary at the current point u, and finds the shortest moves onto
    that plane within the bounds: ``d_u`` from u, and ``d_x`` from the original x. Then
    ``u = (1 - a) * (u + 1.05 * d_u) + a * (x + 1.05 * d_x)``, with
    ``a = min(0.1, |d_u| / (|d_u| + |d_x|))``. A point that meets the goal is recorded, and steps
    back to ``x + 0.9 * (u - x)``.

    Unlike the paper's, it tries only the likeliest classes, makes no random restarts, and ends
    with a plain bisection (``refine``).

    Args:
        steps: Linearisations per run.
        candidates: Each step goes to the nearest boundary among this many of the likeliest wrong
            classes, and costs a backward pass for each. By default, nine.
        rivals: If above zero, make one run towards each of this many likeliest wrong classes
            instead, and keep the smallest change. ``rivals=9`` is FAB-T.

    Example:
        >>> distance = advnoise.FAB(norm="linf", steps=10).run(model, images, labels).distance
    """

    steps: int = 100
    candidates: int | None = None
    rivals: int = 0

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2", "l1")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps)
        check_count("candidates", self.candidates)
        check_count("rivals", self.rivals, least=0)
        if self.rivals and self.candidates:
            raise ValueError("Give rivals, for a run towards each class, or candidates: not both.")
        if (self.rivals or self.candidates) and (self.target is not None or self.k > 1):
            raise ValueError("rivals and candidates choose classes: leave out target and k.")

    def approach(self, search: Search) -> Tensor:
        if not (self.rivals and search.goal.plain):
            return run_fab(search, rivals_of(search, self.candidates or CANDIDATES), self.steps)
        towards_each(search, self.rivals, partial(run_fab, steps=self.steps))
        return search.best.points


def run_fab(search: Search, rival: Tensor, steps: int, *, start: Tensor | None = None) -> Tensor:
    """One run of FAB, on any search. That keeps the successes which lie within its ``eps``.

    It gives each image's nearest success, which may lie farther, or else its best failure.

    Args:
        rival: The class to reach for each image, shape (N,), or to choose among, shape (N, K). A
            goal with a target or a k has its own boundary, and needs none of them.
        start: The first points, if not the originals.
    """
    _, rows, nearest = search.clean_logits, None, search
    if search.tracker.criterion.enough is None:  # it ranks by margin, and FAB leaves its ball
        if search.done:
            return search.best.points
        rows, enough = search.open_rows(), search.threat.eps if search.stopping else 0
        nearest = search.branch(rows, eps=torch.inf, stop_early=True, enough=enough)
    index, algorithm = slice(None) if rows is None else rows, FABSteps(steps)
    start = search.threat.origin if start is None else start
    objective = margins(nearest.goal, rival.view(len(search), -1)[index])
    run(nearest, algorithm, algorithm.init(start[index], clearance(nearest)), objective)
    if nearest is not search:
        search.merge(nearest, rows)
    points = nearest.best.points
    return points if rows is None else search.best.points.index_copy(0, rows, points)


class FABState(NamedTuple):
    points: Tensor
    clearance: Tensor
    """The margin at which the boundary is taken to lie."""


@dataclass(frozen=True)
class FABSteps(Algorithm[FABState]):
    """Its objective is :func:`margins`, and its search must rank by norm.

    It keeps the model's precision: its points lie nearer the boundary than 16 bits resolve.
    """

    steps: int

    def init(self, start: Tensor, clearance: Tensor) -> FABState:
        return FABState(start, clearance)

    def phases(self) -> list[_Phase]:
        return ["project", "look"] * self.steps

    def needs_gradient(self, phase: _Phase) -> bool:
        return phase == "project"

    def step(
        self, state: FABState, probe: Probe, threat: Threat, goal: Goal, phase: _Phase
    ) -> FABState:
        points, origin = state.points, threat.origin
        if phase == "look":
            crossed = goal.margin(probe.logits) > state.clearance
            back = per_image(crossed.to(points.dtype), points) * (1 - _STEP_BACK)
            return state._replace(points=points.lerp(origin, back))
        loss, normal = probe.loss, threat.masked(probe.gradient[:, 0])
        if loss.shape[1] > 1:
            _, normal, choice = nearest_boundary(probe, threat, None)
            loss = loss.gather(1, choice[:, None])
        starts, normal = torch.stack([points, origin], 1).flatten(2), normal.flatten(1)[:, None]
        gap = (state.clearance[:, None] - loss).nan_to_num(0, 0, 0)[:, None]
        gaps = gap + ((starts[:, :1] - starts) * normal).sum(2, keepdim=True)
        moves = onto_plane(starts, normal, gaps, threat.norm, threat.space.bounds)
        own, other = threat.norm.size(moves.flatten(0, 1)).view(-1, 2, 1).unbind(1)
        bias = (own / (own + other)).nan_to_num(0).clamp_max(_LARGEST_BIAS)
        ahead, from_origin = starts.add(moves, alpha=_OVERSHOOT).unbind(1)
        return state._replace(points=threat.clip(ahead.lerp(from_origin, bias).view(points.shape)))
