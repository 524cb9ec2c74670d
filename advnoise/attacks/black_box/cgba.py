"""CGBA: along semicircles towards the nearest point of the boundary, with the label alone."""

import math
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from advnoise._helpers.settings import check_count
from advnoise.attacks.black_box.candidates import score_candidates
from advnoise.attacks.black_box.labels_only import LabelAttack
from advnoise.attacks.black_box.planes import LowFrequencies
from advnoise.attacks.black_box.starts import find_starts
from advnoise.attacks.minimal.base import Bisection, clearance
from advnoise.backends.network import Probe
from advnoise.engine.runner import Algorithm, run
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.norms import NormName, magnitude, per_image, unit
from advnoise.threat.objective import Objective
from advnoise.threat.pixels import check_batch
from advnoise.threat.threat import Threat

_FIRST_FREQUENCIES = 1 / 4  # the paper's share of each axis
# Ours. Probes of this share of the distance need the boundary to no more than these few steps.
_PROBE_LENGTH = 0.1
_FIRST_STEPS, _ARC_STEPS, _CHORD_STEPS = 10, 8, 11
_ROOM_FOR_TWO = 1.5  # ours: times a round's probes, so that the next has at least half as many


@dataclass(frozen=True, kw_only=True)
class CGBA(LabelAttack):
    r"""CGBA (`Reza et al., 2023 <https://arxiv.org/abs/2308.03163>`_): the smallest L2 change, for
    a model that gives only a label.

    It bisects from a start that meets the goal to a boundary point, at distance r and in direction
    v from the image x. Each round probes there in random directions :math:`z_i`, which meet the
    goal (:math:`s_i = 1`) or do not (:math:`s_i = -1`), and so estimates the boundary's normal n.
    With w the unit part of n orthogonal to v, it then bisects the angle a along a semicircle:

    .. math::

        n = \sum_i (s_i - \bar{s}) z_i

        u(a) = \text{clip}(x + r \, \cos(a) (v \, \cos(a) + w \, \sin(a)))

    With a target it is CGBA-H, which halves the angle until that point succeeds, and bisects from
    there towards x.

    Departures from the paper: the probes start in the lowest quarter of the frequencies, but widen
    to one dimension for each probe so far; their length is r/10, so that each search along the
    boundary takes a fixed 8 or 11 queries; and the normal is freed of the probes' mean answer
    (unless all agree) and of pixels that cannot move.

    Args:
        norm: Only ``"l2"``.
        starts: Images to start from, in the convention of those under attack: any number, in any
            order. Each image takes the nearest that meets its goal, so for a target give some of
            that class. Classifying them is charged to the budget, and those beyond half of it are
            left out. Without them, noise and the other images of the batch are tried.
        probes: The probes of the first round. Round t has ``probes * sqrt(t)``.

    Example:
        >>> def label_of(images):
        ...     return model(images).argmax(1)
        >>> result = advnoise.CGBA(budget=200, seed=0).run(label_of, images, labels)
        >>> bool(result.success.all()), int(result.queries.max())
        (True, 200)
    """

    norm: NormName = "l2"
    starts: Tensor | None = field(default=None, repr=False)
    probes: int = 30

    norms: ClassVar[tuple[str, ...]] = ("l2",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("probes", self.probes)
        if self.starts is not None:
            check_batch(self.starts)
            check_count("The number of starts", len(self.starts))

    def approach(self, search: Search, queries: int, batch: Search) -> None:
        threat = search.threat
        queries -= find_starts(search, batch, self.starts, math.ceil(queries / 2))
        if not (queries and len(search.open_indices(search.best.success))):
            return
        first = Bisection(min(_FIRST_STEPS, queries))
        start = first.init(threat, search.best.points, threat.origin.new_zeros(len(search)))
        run(search, first, start, crossing(search), wanted=search.best.success)

        steps = Arc(_ARC_STEPS) if search.goal.target is None else Chord(_CHORD_STEPS)
        probed = 0
        for count in _probes_by_round(queries - first.steps, self.probes, steps.steps):
            rows = search.open_indices(search.best.success)
            if not len(rows):
                break
            share = min(max(math.sqrt(probed / threat.origin[0].numel()), _FIRST_FREQUENCIES), 1)
            normal = estimate_normal(search, rows, count, LowFrequencies.of(threat.origin, share))
            state = steps.init(threat, search.best.points, normal)
            run(search, steps, state, crossing(search), wanted=search.best.success)
            probed += count


def crossing(search: Search) -> Objective:
    """Whether the goal is met, as the tracker will judge it: all that the attack learns."""
    return Objective(_crosses, (search.goal, clearance(search)))


def _crosses(logits: Tensor, goal: Goal, clearance: Tensor) -> Tensor:
    return goal.margin(logits) > clearance


def _probes_by_round(queries: int, first: int, steps: int) -> list[int]:
    """The last round also takes what would be too little for another."""
    counts: list[int] = []
    while queries > steps:
        count = int(first * math.sqrt(len(counts) + 1))
        counts.append(count if queries >= _ROOM_FOR_TWO * count + 2 * steps else queries - steps)
        queries -= counts[-1] + steps
    return counts


def estimate_normal(search: Search, rows: Tensor, count: int, band: LowFrequencies) -> Tensor:
    """The sum of random directions, each signed by whether it leads across from the best point."""
    threat, boundary = search.threat, search.best.points[rows]
    # A probe must survive the rounding to the model's input.
    grain = 1 / 255 if threat.eight_bit else torch.finfo(threat.source.dtype).eps
    shortest = grain * threat.space.width * math.sqrt(band.shape.numel()) / 2
    length = (_PROBE_LENGTH * magnitude(boundary - threat.origin[rows], 2)).clamp_min(shortest)
    directions = band.draw(count)  # all images share them, which makes them nearly free

    def probes(members: slice, repeated: Threat) -> Tensor:
        moved = boundary.addcmul(length, band.images(directions[members])[:, None])
        return repeated.clip(moved.flatten(0, 1))

    signs = 2 * score_candidates(search, rows, count, crossing(search), probes).to(length.dtype) - 1
    mean = signs.mean(1, keepdim=True)
    weights = signs - mean * (mean.abs() < 1)
    normal = band.images((weights @ directions).to(length.dtype))
    normal = torch.zeros_like(threat.origin).index_copy_(0, rows, normal)
    return threat.usable(normal, search.best.points)


class CircleState(NamedTuple):
    points: Tensor
    change: Tensor
    """r v, the semicircle's diameter."""
    aside: Tensor
    """r w."""
    angle: Tensor
    """This and the rest have one value for each image."""
    beyond: Tensor
    inside: Tensor
    """The ends of what is being bisected, of which the first meets the goal."""


@dataclass(frozen=True)
class Arc(Algorithm[CircleState]):
    """Bisects the angle, between the boundary point at 0 and the image itself at 90 degrees."""

    steps: int

    def init(self, threat: Threat, boundary: Tensor, normal: Tensor) -> CircleState:
        change, aside, angle = _plane(threat, boundary, normal)
        right = torch.full_like(angle, math.pi / 2)
        points = _on_circle(threat, change, aside, right / 2)
        return CircleState(points, change, aside, right / 2, 0 * right, right)

    def phases(self) -> list[None]:
        return [None] * self.steps

    def needs_gradient(self, phase: None) -> bool:
        return False

    def step(
        self, state: CircleState, probe: Probe, threat: Threat, goal: Goal, phase: None
    ) -> CircleState:
        _, change, aside, angle, beyond, inside = state
        crossed = per_image(probe.loss > 0, angle)
        beyond, inside = torch.where(crossed, angle, beyond), torch.where(crossed, inside, angle)
        angle = (beyond + inside) / 2
        points = _on_circle(threat, change, aside, angle)
        return CircleState(points, change, aside, angle, beyond, inside)


@dataclass(frozen=True)
class Chord(Arc):
    """CGBA-H. Halves the angle until ``beyond`` is finite, then bisects the share of that chord."""

    def init(self, threat: Threat, boundary: Tensor, normal: Tensor) -> CircleState:
        change, aside, angle = _plane(threat, boundary, normal)
        points = _on_circle(threat, change, aside, angle / 2)
        return CircleState(points, change, aside, angle / 2, angle + torch.inf, 0 * angle)

    def step(
        self, state: CircleState, probe: Probe, threat: Threat, goal: Goal, phase: None
    ) -> CircleState:
        _, change, aside, angle, beyond, inside = state
        crossed, share = per_image(probe.loss > 0, angle), ((beyond + inside) / 2).clamp_max(1)
        beyond = torch.where(crossed, share, beyond)
        halving = beyond.isinf()
        inside = torch.where(crossed | halving, inside, share)
        angle = torch.where(halving, angle / 2, angle)
        share = ((beyond + inside) / 2).clamp_max(1)
        points = threat.origin.lerp(_on_circle(threat, change, aside, angle), share)
        return CircleState(points, change, aside, angle, beyond, inside)


def _plane(threat: Threat, boundary: Tensor, normal: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """r v, r w, and the angle between v and the normal."""
    change = boundary - threat.origin
    along, normal = unit(change, 2), unit(normal, 2)
    cosine = per_image((along * normal).flatten(1).sum(1), change).clamp(-1, 1)
    return change, unit(normal - cosine * along, 2) * magnitude(change, 2), cosine.acos()


def _on_circle(threat: Threat, change: Tensor, aside: Tensor, angle: Tensor) -> Tensor:
    cosine = angle.cos()
    points = threat.origin.addcmul(change, cosine.square())
    return threat.clip(points.addcmul_(aside, cosine * angle.sin()))
