"""Auto-PGD under L1: sparse steps, projected on the ball and the bounds together."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from advnoise._helpers.sorting import ascending, ascending_order
from advnoise.backends.network import Probe
from advnoise.engine.runner import Algorithm, run
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.norms import per_image, pick, unit
from advnoise.threat.objective import AnyObjective
from advnoise.threat.threat import Threat

# The paper's.
_WIDER_RADII, _SHARE_AT_EACH = (3, 2), 0.3  # times eps, and of the steps
_WINDOW = 0.04  # between checkpoints, as a share of the steps at one radius
_SUPPORT_PER_STEP = 1.5  # the best point changes this many values for each that a step does
_STEADY_SUPPORT = 0.95
_SIZE_DECREASE, _SMALLEST_SIZE = 1.5, 0.1  # the second times the radius
_START_SPREAD = 0.1  # ours, times eps: the reference's is 1, at an eps of about 10
_ROUNDING = 8  # ours: a change of so few units in the last place is what a projection left of zero

_Phase = Literal["step", "checkpoint", "last"]


def run_apgd_l1(
    search: Search,
    objective: AnyObjective,
    steps: int,
    start: Tensor | None,
    draws: int,
    exact: bool,
) -> Tensor:
    """One run, which first visits the wider balls unless it has a ``start`` to go on from."""
    threat = search.threat
    if start is None:
        start = threat.origin + _START_SPREAD * threat.eps * torch.randn_like(threat.origin)
        part = int(_SHARE_AT_EACH * steps)
        wanted = ~search.tracker.criterion.decided(search.best) if search.stopping else None
        for factor in _WIDER_RADII if part else ():
            # Its points are not allowed, so no tracker may see them.
            wide = search.branch(None, eps=factor * threat.eps, stop_early=False)
            algorithm = APGDL1Steps(part)
            state = algorithm.init(wide.threat, start)
            start = run(wide, algorithm, state, objective, draws=draws, exact=exact, wanted=wanted)
            search.gradients = search.gradients.merge(wide.gradients, None)
            steps -= part
    algorithm = APGDL1Steps(steps)
    return run(
        search, algorithm, algorithm.init(threat, start), objective, draws=draws, exact=exact
    )


def project_l1(threat: Threat, points: Tensor) -> Tensor:
    """The nearest point that lies in both the L1 ball and the bounds.

    Each change becomes ``clamp(|change| - threshold, 0, room)``, with the least threshold that
    fits. As the threshold falls, the total grows linearly between two knees for each value: one
    where it leaves zero, and one where it meets its bound.
    """
    change = threat.masked(points - threat.origin).flatten(1)
    sizes, room = change.abs(), (threat.clip(points) - threat.origin).flatten(1).abs()
    knees = torch.cat([sizes, (sizes - room).clamp_min_(0)], 1)
    order = ascending_order(knees).flip(1)
    knees = knees.gather(1, order)
    growing = (order < sizes.shape[1]).to(knees.dtype).mul_(2).sub_(1).cumsum(1)
    totals = (growing[:, :-1] * (knees[:, :-1] - knees[:, 1:])).cumsum(1)  # at each next knee
    piece = (totals <= threat.eps).sum(1, keepdim=True)
    fits = piece == totals.shape[1]
    piece = piece.clamp_max(totals.shape[1] - 1)
    growing = growing.gather(1, piece).clamp_min(1)
    threshold = knees.gather(1, piece + 1) + (totals.gather(1, piece) - threat.eps) / growing
    sizes = (sizes - threshold.masked_fill(fits, 0)).clamp_min_(0)
    # A large threshold is rounded too coarsely for a small eps.
    excess = (sizes.minimum(room).sum(1, keepdim=True) - threat.eps).clamp_min(0)
    sizes = (sizes - excess / growing).clamp_min_(0)
    return threat.clip(threat.origin + sizes.copysign(change).view_as(points))


class APGDL1State(NamedTuple):
    points: Tensor
    best: Tensor
    best_loss: Tensor
    best_gradient: Tensor
    size: Tensor
    support: Tensor
    """How many values the best point changed at the last checkpoint."""


@dataclass(frozen=True)
class APGDL1Steps(Algorithm[APGDL1State]):
    """The steps at one radius, which is the threat's."""

    steps: int

    rough_share: ClassVar[float] = 0.5  # ours

    def init(self, threat: Threat, start: Tensor) -> APGDL1State:
        start, zero = project_l1(threat, start), start.new_zeros(len(start))
        gradient, support = torch.zeros_like(start), _support(threat, start)
        return APGDL1State(start, start, zero - torch.inf, gradient, zero + threat.eps, support)

    def phases(self) -> list[_Phase]:
        window = max(int(_WINDOW * self.steps), 1)
        phases: list[_Phase] = [
            "step" if taken % window or not taken else "checkpoint" for taken in range(self.steps)
        ]
        return [*phases, "last"]

    def needs_gradient(self, phase: _Phase) -> bool:
        return phase != "last"

    def step(
        self, state: APGDL1State, probe: Probe, threat: Threat, goal: Goal, phase: _Phase
    ) -> APGDL1State:
        (points, best, best_loss, best_gradient, size, support), gradient = state, probe.gradient
        improved = probe.loss > best_loss
        best, best_loss = pick(improved, points, best), best_loss.fmax(probe.loss)
        if phase == "last":
            return state._replace(best=best, best_loss=best_loss)
        best_gradient = pick(improved, gradient, best_gradient)
        if phase == "checkpoint":
            before, support = support, _support(threat, best)
            sparser = support < _STEADY_SUPPORT * before
            size = (size / _SIZE_DECREASE).clamp_min(_SMALLEST_SIZE * threat.eps)
            size = size.masked_fill(sparser, threat.eps)
            points, gradient = pick(sparser, best, points), pick(sparser, best_gradient, gradient)
        count = (support / _SUPPORT_PER_STEP).ceil().clamp_min(1).long()
        direction = _sparse_sign(threat.usable(gradient, points), count)
        points = project_l1(threat, points.addcmul(per_image(size, points), direction))
        return APGDL1State(points, best, best_loss, best_gradient, size, support)

    def answer(self, state: APGDL1State) -> Tensor:
        return state.best

    def forget_losses(self, state: APGDL1State) -> APGDL1State:
        return state._replace(best_loss=torch.full_like(state.best_loss, -torch.inf))


def _support(threat: Threat, points: Tensor) -> Tensor:
    dust = _ROUNDING * torch.finfo(points.dtype).eps * threat.scale[:, None]
    return ((points - threat.origin).flatten(1).abs() > dust).sum(1).to(points.dtype)


def _sparse_sign(gradient: Tensor, count: Tensor) -> Tensor:
    """A change of size one, spread evenly over the ``count`` steepest values and their equals."""
    slopes = gradient.abs()
    ranked = ascending(slopes.flatten(1))
    least = ranked.gather(1, ranked.shape[1] - count[:, None])
    return unit(gradient.sign() * (slopes >= per_image(least, slopes)), 1)
