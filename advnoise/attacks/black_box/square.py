"""The Square attack: random search over patches, with the model's scores alone."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from advnoise._helpers.torch_private import holds_data
from advnoise.attacks.black_box.base import BlackBoxAttack
from advnoise.attacks.black_box.planes import planar
from advnoise.backends.network import Probe
from advnoise.engine.runner import Algorithm, run
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.norms import NORMS, per_image, random_signs, unit
from advnoise.threat.pixels import on_device
from advnoise.threat.threat import Threat

# The paper's: the square's area halves at these queries, scaled to a run of this length.
_HALVINGS, _SCHEDULE = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000), 10_000
_TILES = 5  # the paper's: along each side of the first L2 change
_STEPS, _AREA = 5000, 0.8  # AutoAttack's
# Ours: the paper's least window of 9 pixels holds too little to move, but in a tiny image.
_LEAST_L2_PIXELS, _TINY_IMAGE_SHARE = 25, 1 / 4
_NO_PATCH = 1e-12  # ours: the length under which a bump has cancelled what was there


@dataclass(frozen=True, kw_only=True)
class Square(BlackBoxAttack):
    r"""The Square attack (`Andriushchenko et al., 2020 <https://arxiv.org/abs/1912.00049>`_):
    random search, with the model's scores alone.

    Each query changes the point u in one random square W, with a random sign s for each channel.
    The change stands unless the margin falls (with a target, unless its cross-entropy rises). Under
    L-infinity, a run starts from vertical stripes, and for the image x tries

    .. math:: u_W = \text{clip}(x_W + \epsilon s)

    Under L2, a second square V is emptied, and its part of the change :math:`\delta = u - x` moves
    to W. With b a pair of opposed bumps of length one, each of the C channels gets

    .. math::

        v = \delta_W / \|\delta_W\| + s b

        \delta_W \gets \frac{v}{\|v\|} \sqrt{\|\delta_{W \cup V}\|^2 + (\epsilon^2-\|\delta\|^2)/C}

    The squares' area halves nine times during a run.

    Departures from the paper: a tie is accepted, and signs that would change nothing are flipped.
    Under L2 a square has at least 5 pixels a side, where the paper's has 3.

    Args:
        norm: ``"linf"`` or ``"l2"``.
        steps: The number of points to try for each image: by default 5,000, or what ``budget``
            allows. Give one of the two.
        area: The share of the image that the first square covers.

    Example:
        >>> result = advnoise.Square(eps=8 / 255, steps=100).run(model, images, labels)
    """

    steps: int | None = None
    area: float = _AREA

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_steps(self.steps)
        if not 0 < self.area <= 1:
            raise ValueError(f"area must lie in (0, 1], not {self.area}.")

    def perturb(self, search: Search) -> Tensor:
        steps = self.search_queries(self.steps or _STEPS)
        areas = [area_at(step / steps, self.area) for step in range(1, steps)]
        points = run_square(search, areas)
        return search.outcome(points)


def area_at(progress: float, first: float = _AREA) -> float:
    """The square's share of the image, this far into a run."""
    return first / (1 << bisect_left(_HALVINGS, _SCHEDULE * progress))


def run_square(search: Search, areas: list[float], start: Tensor | None = None) -> Tensor:
    """Try one square of each area in turn, and keep those that bring an image nearer its goal."""
    goal, algorithm = search.goal, SquareSteps(areas)
    objective = goal.margin if goal.target is None else goal.objective("ce")
    return run(search, algorithm, algorithm.init(search.threat, start), objective)


class SquareState(NamedTuple):
    points: Tensor
    kept: Tensor
    score: Tensor
    prepared: tuple[Tensor, ...]
    """What the moves of this norm need in every step."""


@dataclass(frozen=True)
class SquareSteps(Algorithm[SquareState]):
    """It keeps the model's precision: a small square moves a score by less than 16 bits resolve."""

    areas: list[float] = field(compare=False)

    def init(self, threat: Threat, start: Tensor | None) -> SquareState:
        moves, origin = _MOVES[threat.norm], threat.origin
        if start is None:
            change = moves.first(planar(origin), threat.eps)
            start = threat.project(origin + change.reshape(origin.shape))
        score = start.new_full((len(start),), -torch.inf)
        return SquareState(start, start, score, moves.prepare(threat))

    def phases(self) -> list[float | None]:
        """The area of the square to try next."""
        return [*self.areas, None]

    def needs_gradient(self, phase: float | None) -> bool:
        return False

    def step(
        self, state: SquareState, probe: Probe, threat: Threat, goal: Goal, phase: float | None
    ) -> SquareState:
        # Accepting ties lets the search cross the plateaus of a quantised model.
        better = per_image(probe.loss >= state.score, state.kept).to(state.kept.dtype)
        points = kept = state.kept.lerp(state.points, better)  # exact, and faster than where
        if phase is not None:
            points = _MOVES[threat.norm].next(kept, state.prepared, phase, threat)
        return SquareState(points, kept, torch.fmax(state.score, probe.loss), state.prepared)

    def answer(self, state: SquareState) -> Tensor:
        return state.kept


class _SignMoves:
    """Every pixel sits at a corner of the L-infinity ball."""

    def first(self, like: Tensor, eps: float) -> Tensor:
        return eps * random_signs(like, *like.shape[:2], 1, like.shape[3]).expand_as(like)

    def prepare(self, threat: Threat) -> tuple[Tensor, ...]:
        """The highest and the lowest value that each may take."""
        ends = (threat.project(threat.origin + move) for move in (threat.eps, -threat.eps))
        return tuple(planar(end).flatten(2) for end in ends)

    def next(self, kept: Tensor, ends: tuple[Tensor, ...], area: float, threat: Threat) -> Tensor:
        planes = planar(kept)
        window, values = _window(planes, *_sides(planes, area)), planes.flatten(2)
        high, low, old = (one.gather(2, window) for one in (*ends, values))
        up = torch.randint(2, (*planes.shape[:2], 1), dtype=torch.bool, device=kept.device)
        # A square that holds these signs already would waste its query.
        idle = (torch.where(up, high, low) == old).all((1, 2), keepdim=True)
        return values.scatter(2, window, torch.where(up ^ idle, high, low)).view(kept.shape)


class _MassMoves:
    """The L2 budget moves from one window into a pair of opposed bumps in another."""

    def first(self, like: Tensor, eps: float) -> Tensor:
        height, width = (max(side // _TILES, 1) for side in like.shape[2:])
        rows, columns = -(-like.shape[2] // height), -(-like.shape[3] // width)
        tiles = _bumps(like, height, width)[0].view(1, 1, height, width)
        change = torch.kron(random_signs(like, *like.shape[:2], rows, columns), tiles)
        return eps * unit(change[:, :, : like.shape[2], : like.shape[3]], 2)

    def prepare(self, threat: Threat) -> tuple[Tensor, ...]:
        return ()

    def next(self, kept: Tensor, _: tuple[Tensor, ...], area: float, threat: Threat) -> Tensor:
        planes = planar(kept - threat.origin)
        count, channels = planes.shape[:2]
        least = min(_LEAST_L2_PIXELS / planes.shape[2:].numel(), _TINY_IMAGE_SHARE)
        height, width = _sides(planes, max(area, least))
        sides = min(height | 1, planes.shape[2]), min(width | 1, planes.shape[3])  # with a centre
        filled, emptied = _window(planes, *sides), _window(planes, *sides)
        change = planes.flatten(2)
        unused = threat.eps**2 - vector_norm(change, dim=(1, 2), keepdim=True).square_()
        old = change.gather(2, filled)
        size = vector_norm(old, dim=2, keepdim=True)
        freed = vector_norm(change.scatter_(2, filled, 0).gather(2, emptied), dim=2, keepdim=True)
        # Rounding may leave less than nothing unused, which is then taken back.
        mass = unused.add(freed.square_(), alpha=channels).div_(channels).addcmul_(size, size)

        bumps = _bumps(kept, *sides)[torch.randint(2, (count, 1), device=kept.device)]
        tiny = torch.finfo(kept.dtype).tiny
        patch = old.div_(size.clamp_min(tiny)).addcmul_(bumps, random_signs(old, *size.shape))
        patch *= mass.clamp_min_(0).sqrt_() / vector_norm(patch, dim=2, keepdim=True).clamp_min(
            _NO_PATCH
        )
        change.scatter_(2, emptied, 0).scatter_(2, filled, patch)
        return threat.clip(change.view(kept.shape).add_(threat.origin))


_MOVES: dict[object, _SignMoves | _MassMoves] = {
    NORMS["linf"]: _SignMoves(),
    NORMS["l2"]: _MassMoves(),
}


def _sides(planes: Tensor, area: float) -> tuple[int, int]:
    """Those of a square of this area, or of a stretch if the image is too narrow for one."""
    rows, columns = planes.shape[2:]
    pixels = area * rows * columns
    height = min(max(round(math.sqrt(pixels)), 1), rows)
    return height, min(max(round(pixels / rows), height), columns)


def _window(planes: Tensor, height: int, width: int) -> Tensor:
    """The places in the flattened planes of a random window for each image: (N, C, its pixels)."""
    (count, channels, rows, columns), device = planes.shape, planes.device
    top = torch.randint(rows - height + 1, (count, 1, 1), device=device)
    left = torch.randint(columns - width + 1, (count, 1, 1), device=device)
    offsets = _constant(_offsets(height, width, columns), torch.long, planes)
    return (left.add_(top, alpha=columns) + offsets).expand(-1, channels, -1)


@cache
def _offsets(height: int, width: int, columns: int) -> tuple[int, ...]:
    return tuple(down * columns + across for down in range(height) for across in range(width))


def _bumps(like: Tensor, height: int, width: int) -> Tensor:
    """Two flattened windows of length one: a peak above a trough, and the two side by side."""
    return _constant(_bump_values(height, width), like.dtype, like).view(2, -1)


@cache
def _bump_values(height: int, width: int) -> tuple[float, ...]:
    places = list(product(range(height), range(width)))
    upright = [_bump(down, across, height, width) for down, across in places]
    sideways = [_bump(across, down, width, height) for down, across in places]
    lengths = math.hypot(*upright), math.hypot(*sideways)
    return *(one / lengths[0] for one in upright), *(one / lengths[1] for one in sideways)


def _bump(down: int, across: int, height: int, width: int) -> float:
    half = height // 2
    sign, top, rows = (1, 0, half) if down < half else (-1, half, height - half)
    ring = max(abs(down - top - rows // 2), abs(across - width // 2))
    return sign * (_inverse_squares(max(rows, width) // 2 + 1) - _inverse_squares(ring))


@cache
def _inverse_squares(count: int) -> float:
    return sum(1 / k**2 for k in range(1, count + 1))


def _constant(values: tuple[float, ...], dtype: torch.dtype, like: Tensor) -> Tensor:
    return (on_device if holds_data(like) else on_device.__wrapped__)(values, dtype, like.device)
