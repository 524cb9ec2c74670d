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

# The paper's alpha_max, eta and beta.
_LARGEST_BIAS, _OVERSHOOT, _STEP_BACK = 0.1, 1.05, 0.9
# Ours. A choice of class costs a backward pass for each candidate, and seldom changes.
_STEPS_PER_CHOICE = 5

_Phase = Literal["project", "look"]


@dataclass(frozen=True, kw_only=True)
class FAB(MinimalAttack):
    r"""The fast adaptive boundary attack (`Croce and Hein, 2020 <https://arxiv.org/abs/1907.02044>`_).

    Each step linearises the boundary at the current point u, and finds the shortest moves onto
    that plane within the bounds: :math:`d_u` from u, and :math:`d_x` from the image x. Then

    .. math::

        a = \min(0.1, \|d_u\| / (\|d_u\| + \|d_x\|))

        u \gets \text{clip}((1 - a) (u + 1.05 d_u) + a (x + 1.05 d_x))

    A point that meets the goal is recorded, and steps back to :math:`x + 0.9 (u - x)`.

    Departures from the paper: it tries only the likeliest classes and chooses among them every
    fifth step, makes no random restarts, and ends with a plain bisection (``refine``).

    Args:
        norm: ``"l2"``, ``"linf"`` or ``"l1"``.
        steps: Linearisations per run.
        candidates: Go to the nearest linearised boundary among this many of the likeliest wrong
            classes. By default, nine.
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
        if self.rivals and search.goal.plain:
            towards_each(search, self.rivals, partial(run_fab, steps=self.steps))
            return search.best.points
        rivals, points = rivals_of(search, self.candidates or CANDIDATES), search.threat.origin
        if rivals.shape[1] == 1:
            return _last_points(search, rivals, self.steps, points)
        for taken in range(0, self.steps, _STEPS_PER_CHOICE):
            probe = search.gradient(points, margins(search.goal, rivals))
            rival = rivals.gather(1, nearest_boundary(probe, search.threat, None).choice[:, None])
            points = _last_points(search, rival, min(_STEPS_PER_CHOICE, self.steps - taken), points)
            if search.done:
                break
        return points


def run_fab(search: Search, rival: Tensor, steps: int, *, start: Tensor | None = None) -> Tensor:
    """One run of FAB, on any search. That keeps the successes which lie within its ``eps``.

    It gives each image's nearest success, which may lie farther, or else its best failure.

    Args:
        rival: The class to reach for each image, shape (N,). A goal with a target or a k has its
            own boundary, and follows that.
        start: The first points, if not the originals.
    """
    _, start = search.clean_logits, search.threat.origin if start is None else start
    if search.tracker.criterion.enough is not None:
        _last_points(search, rival[:, None], steps, start)
    elif not search.done:  # it ranks by margin, and FAB leaves its ball
        rows, enough = search.open_rows(), search.threat.eps if search.stopping else 0
        index = slice(None) if rows is None else rows
        nearest = search.branch(rows, eps=torch.inf, stop_early=True, enough=enough)
        points = run_fab(nearest, rival[index], steps, start=start[index])
        search.merge(nearest, rows)
        return points if rows is None else search.best.points.index_copy(0, rows, points)
    return search.best.points


def _last_points(search: Search, rival: Tensor, steps: int, start: Tensor) -> Tensor:
    algorithm, objective = FABSteps(steps), margins(search.goal, rival)
    return run(search, algorithm, algorithm.init(start, clearance(search)), objective)


class FABState(NamedTuple):
    points: Tensor
    clearance: Tensor
    """The margin at which the boundary is taken to lie."""


@dataclass(frozen=True)
class FABSteps(Algorithm[FABState]):
    """Its objective is :func:`margins` for one rival, and its search must rank by norm.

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
        starts = torch.stack([points, origin], 1).flatten(2)
        normal = threat.masked(probe.gradient[:, 0]).flatten(1)[:, None]
        gap = (state.clearance[:, None] - probe.loss).nan_to_num(0, 0, 0)[:, None]
        gaps = gap + ((starts[:, :1] - starts) * normal).sum(2, keepdim=True)
        moves = onto_plane(starts, normal, gaps, threat.norm, threat.space.bounds)
        own, other = threat.norm.size(moves.flatten(0, 1)).view(-1, 2, 1).unbind(1)
        bias = (own / (own + other)).nan_to_num(0).clamp_max(_LARGEST_BIAS)
        ahead, from_origin = starts.add(moves, alpha=_OVERSHOOT).unbind(1)
        return state._replace(points=threat.clip(ahead.lerp(from_origin, bias).view(points.shape)))
