"""Carlini and Wagner's L2 attack: Adam on distance plus a hinge, and a search over its weight."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from advnoise._helpers.settings import check_count, check_positive
from advnoise._helpers.trees import take
from advnoise.attacks.minimal.adam import Adam
from advnoise.attacks.minimal.base import MinimalAttack, clearance
from advnoise.backends.network import Probe
from advnoise.engine.runner import Algorithm, run
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.norms import per_image, pick
from advnoise.threat.pixels import in_layout_of
from advnoise.threat.threat import Threat

# The reference code's.
_FIRST_CONSTANT, _GROWTH, _LARGEST_CONSTANT = 1e-3, 10, 1e10
_CHECKS, _LEAST_GAIN = 10, 1e-4
# Ours: tanh spans this much more than the bounds, or a pixel at one would take 700 steps to leave.
_OVERHANG = 1.1
_LIMIT = math.atanh(1 / _OVERHANG)
_LEAST_ROUND_GAIN = 1e-3  # ours
_SAFETY = 2  # ours: the first constant, over the least that serves for the linearised model


@dataclass(frozen=True, kw_only=True)
class CarliniWagner(MinimalAttack):
    r"""The L2 attack of `Carlini and Wagner (2017) <https://arxiv.org/abs/1608.04644>`_.

    With pixels scaled to [0, 1], x the image and m the margin, Adam minimises over w

    .. math::

        \|u - x\|_2^2 + c \max(\text{confidence} - m(u), 0)

        u = (1 + 1.1 \, \tanh(w)) / 2

    A round starts from x. Each image's c grows tenfold until a round succeeds, and is then
    bisected. :class:`FMN` needs far fewer gradients.

    Departures from the paper: the tanh overhangs the bounds by a tenth and w is clipped to them, so
    black and white pixels can move. The first c is estimated, each image aborts by itself, and the
    default is 1,000 steps and not 10,000.

    Args:
        norm: Only ``"l2"``.
        steps: The most gradients in each round. They are taken a whole tenth at a time.
        rounds: The number of values of c.
        step_size: Adam's learning rate, in units of w.
        constant: The first c. By default it comes from the linearised model, for each image, so
            that the scale of the logits does not matter. The reference code has 0.001.
        confidence: The margin to reach, in logits: the paper's kappa. An image that cannot reach it
            gets its largest margin, and ``success`` tells only whether that meets the goal.
        abort_early: End an image's round when a tenth of the steps gains under 0.01 % and,
            unlike the paper, its search when a further successful round gains under 0.1 %.

    Example:
        >>> attack = advnoise.CarliniWagner(steps=50, rounds=3, confidence=1)
        >>> distance = attack.run(model, images, labels).distance
    """

    steps: int = 1000
    rounds: int = 9
    step_size: float = 0.01
    constant: float | None = None
    confidence: float = 0
    abort_early: bool = True

    norms: ClassVar[tuple[str, ...]] = ("l2",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps)
        check_count("rounds", self.rounds)
        check_positive("step_size", self.step_size)
        check_positive("constant", self.constant)
        check_positive("confidence", self.confidence or None)
        self.space.check_finite(self.name)

    def aim(self, goal: Goal) -> Goal:
        return replace(goal, confidence=self.confidence)

    def approach(self, search: Search) -> Tensor:
        """Run stretches of steps. Between them, each image may go on to its own next round."""
        first, least = CarliniWagnerSteps.first(search.threat), clearance(search)
        saved, now = first.clone(), _Progress.blank(self._first_constant(search))
        steps = CarliniWagnerSteps(max(self.steps // _CHECKS, 1), self.step_size)
        while (wanted := now.rounds < self.rounds).any():
            rows = search.open_rows(wanted)
            if rows is not None and not len(rows):
                break
            index = slice(None) if rows is None else rows
            part, old = search.branch(rows, stop_early=False, enough=0), take(now, index)
            state = steps.init(part.threat, saved[index], old.taken, old.constant, least[index])
            after = run(part, steps, state, part.goal.margin)
            new = old._replace(
                taken=old.taken + steps.steps, crossed=old.crossed | part.best.success
            )
            over = new.taken + steps.steps > self.steps
            if self.abort_early:
                new = new._replace(loss=_loss(part, after[:, 0], old.constant, least[index]))
                over |= new.loss > (1 - _LEAST_GAIN) * old.loss
            search.merge(part, rows)
            saved[index] = pick(over, first[index], after)
            following = self._next_round(new, search.best.merit[index].to(least.dtype))
            for whole, *choices in zip(now, following, new, strict=True):
                whole[index] = pick(over, *choices)
        return search.best.points

    def _next_round(self, done: "_Progress", merit: Tensor) -> "_Progress":
        failed = torch.where(done.crossed, done.failed, done.constant)
        worked = torch.where(done.crossed, done.constant, done.worked)
        constant = torch.where(worked.isfinite(), (failed + worked) / 2, _GROWTH * done.constant)
        rounds = done.rounds + 1
        if self.abort_early:
            again = done.crossed & done.worked.isfinite()
            rounds += self.rounds * (again & (merit <= (1 - _LEAST_ROUND_GAIN) * done.merit))
        fresh = _Progress.blank(constant.clamp_max(_LARGEST_CONSTANT))
        return fresh._replace(failed=failed, worked=worked, rounds=rounds, merit=merit)

    def _first_constant(self, search: Search) -> Tensor:
        threat = search.threat
        if self.constant is not None:
            return threat.origin.new_full((len(search),), self.constant)
        # On a linear model the change is c * gradient / 2, up to the boundary.
        _, margin, gradient = search.gradient(threat.origin, search.goal.margin)
        slope = threat.space.width * threat.norm.size(threat.usable(gradient, threat.origin))
        least = 2 * (clearance(search) - margin).abs() / slope.square()
        return (_SAFETY * least).nan_to_num(_FIRST_CONSTANT, _FIRST_CONSTANT)


class _Progress(NamedTuple):
    """Where each image stands in its search, and in its round."""

    constant: Tensor
    failed: Tensor
    """The largest constant that failed."""
    worked: Tensor
    """The smallest that worked."""
    rounds: Tensor
    merit: Tensor
    """Minus the smallest distance before this round, once a constant has worked."""
    taken: Tensor
    loss: Tensor
    crossed: Tensor

    @classmethod
    def blank(cls, constant: Tensor) -> "_Progress":
        failed, rounds, merit, taken = constant.new_zeros(4, len(constant))
        worked, loss = constant.new_full((2, len(constant)), torch.inf)
        return cls(constant, failed, worked, rounds, merit, taken, loss, taken.bool())


def _loss(search: Search, w: Tensor, constant: Tensor, clearance: Tensor) -> Tensor:
    threat = search.threat
    points = _points(threat, w.tanh())
    hinge = (clearance - search.goal.margin(search.logits(points))).clamp_min(0)
    distance = threat.distance(points) / threat.space.width
    return distance.square() + constant * hinge.to(distance.dtype)


class CarliniWagnerState(NamedTuple):
    points: Tensor
    w: Tensor
    tanh: Tensor
    adam: Adam
    constant: Tensor
    clearance: Tensor


@dataclass(frozen=True)
class CarliniWagnerSteps(Algorithm[CarliniWagnerState]):
    """One stretch of a round. It keeps the model's precision, as it hugs the boundary."""

    steps: int
    size: float

    @staticmethod
    def first(threat: Threat) -> Tensor:
        """What a round's first stretch starts from, laid out as an :meth:`answer`."""
        middle, reach = _box(threat)
        w = ((threat.origin - middle) / reach).atanh()
        return torch.stack([w, torch.zeros_like(w), torch.zeros_like(w)], 1)

    def init(
        self, threat: Threat, saved: Tensor, taken: Tensor, constant: Tensor, clearance: Tensor
    ) -> CarliniWagnerState:
        w, mean, square = (part.contiguous() for part in saved.unbind(1))
        adam, tanh = Adam(mean, square, taken), w.tanh()
        return CarliniWagnerState(_points(threat, tanh), w, tanh, adam, constant, clearance)

    def phases(self) -> list[None]:
        return [None] * self.steps

    def step(
        self, state: CarliniWagnerState, probe: Probe, threat: Threat, goal: Goal, phase: None
    ) -> CarliniWagnerState:
        points, w, tanh, adam, constant, clearance = state
        width = threat.space.width
        # Half the downhill gradient, for pixels scaled to [0, 1]; then through the tanh.
        pull = per_image((probe.loss <= clearance) * constant * (width / 2), points)
        gradient = in_layout_of(points, probe.gradient)  # mixing two layouts is slow
        downhill = threat.masked(gradient).mul_(pull).add_(threat.origin - points, alpha=1 / width)
        move, adam = adam.update(downhill.addcmul_(downhill, tanh.square(), value=-1))
        w = w.add(move, alpha=self.size).clamp_(-_LIMIT, _LIMIT)
        tanh = w.tanh()
        return CarliniWagnerState(_points(threat, tanh), w, tanh, adam, constant, clearance)

    def answer(self, state: CarliniWagnerState) -> Tensor:
        """Not points, but what the next stretch goes on from: ``w`` and Adam's moments."""
        return torch.stack([state.w, state.adam.mean, state.adam.square], 1)


def _box(threat: Threat) -> tuple[float, float]:
    """The middle of the bounds, and how far a tanh of one lies from it."""
    return sum(threat.space.bounds) / 2, _OVERHANG * threat.space.width / 2


def _points(threat: Threat, tanh: Tensor) -> Tensor:
    middle, reach = _box(threat)
    return threat.clip((tanh * reach).add_(middle))
