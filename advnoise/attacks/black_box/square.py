"""The Square attack: random search over patches, with the model's scores alone."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from advnoise.attacks.black_box.base import BlackBoxAttack
from advnoise.backends.network import Probe
from advnoise.engine.runner import Algorithm, run
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.norms import NORMS, magnitude, pick, random_signs, unit
from advnoise.threat.threat import Threat

# The square's area halves at each of these ten-thousandths of the run.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_STEPS = 5000  # AutoAttack's


@dataclass(frozen=True, kw_only=True)
class Square(BlackBoxAttack):
    """The Square attack (Andriushchenko et al., 2020), under L-infinity or L2. No gradients.

    Args:
        steps: The number of points to try for each image: by default 5,000, or what ``budget``
            allows.
        budget: The most queries for one image, in place of ``steps``.
        area: The share of the image that the first square covers.

    Example:
        >>> result = advnoise.Square(eps=8 / 255, steps=100).run(model, images, labels)
    """

    steps: int | None = None
    area: float = 0.8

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
        return search.best.points if search.stopping else points  # the tracker has seen them all


def area_at(progress: float, first: float = 0.8) -> float:
    """The square's share of the image, this far into a run."""
    return first / (1 << bisect_left(_HALVINGS, 10_000 * progress))


def run_square(search: Search, areas: list[float], start: Tensor | None = None) -> Tensor:
    """Try one square of each area in turn, and keep those that bring an image nearer its goal."""
    goal, algorithm = search.goal, SquareSteps(areas)
    objective = goal.margin if goal.target is None else goal.objective("ce")
    return run(search, algorithm, algorithm.init(search.threat, start), objective)


class SquareState(NamedTuple):
    points: Tensor
    kept: Tensor
    score: Tensor


@dataclass(frozen=True)
class SquareSteps(Algorithm[SquareState]):
    """It keeps the model's precision: a small square moves a score by less than 16 bits resolve."""

    areas: list[float] = field(compare=False)

    def init(self, threat: Threat, start: Tensor | None) -> SquareState:
        if start is None:
            start = _place(threat, _MOVES[threat.norm].first(_planar(threat.origin), threat.eps))
        return SquareState(start, start, start.new_full((len(start),), -torch.inf))

    def phases(self) -> list[float | None]:
        """The area of the square to try next."""
        return [*self.areas, None]

    def needs_gradient(self, phase: float | None) -> bool:
        return False

    def step(
        self, state: SquareState, probe: Probe, threat: Threat, goal: Goal, phase: float | None
    ) -> SquareState:
        # Accepting ties lets the search cross the plateaus of a quantised model.
        points = kept = pick(probe.loss >= state.score, state.points, state.kept)
        if phase is not None:
            change = _MOVES[threat.norm].next(_planar(kept - threat.origin), phase, threat.eps)
            points = _place(threat, change)
        return SquareState(points, kept, torch.fmax(state.score, probe.loss))

    def answer(self, state: SquareState) -> Tensor:
        return state.kept


def _place(threat: Threat, change: Tensor) -> Tensor:
    return threat.project(threat.origin + change.reshape(threat.origin.shape))


class _SignMoves:
    """Every pixel sits at a corner of the L-infinity ball."""

    def first(self, like: Tensor, eps: float) -> Tensor:
        return eps * random_signs(like, *like.shape[:2], 1, like.shape[3]).expand_as(like)

    def next(self, change: Tensor, area: float, eps: float) -> Tensor:
        inside = _Window(change, area).inside
        signs = random_signs(change, *change.shape[:2], 1, 1)
        # A square that holds these signs already would waste its query.
        idle = ((change * signs >= 0) | ~inside).flatten(1).all(1)
        return torch.where(inside, eps * pick(idle, -signs, signs), change)


class _MassMoves:
    """The L2 budget moves from one window into a pair of opposed bumps in another."""

    def first(self, like: Tensor, eps: float) -> Tensor:
        height, width = (max(side // 5, 1) for side in like.shape[2:])
        rows, columns = -(-like.shape[2] // height), -(-like.shape[3] // width)
        down = torch.arange(height, device=like.device).view(-1, 1)
        across = torch.arange(width, device=like.device)
        tiles = _bumps(down, across, height, width).to(like.dtype)
        change = torch.kron(random_signs(like, *like.shape[:2], rows, columns), tiles[None, None])
        return eps * unit(change[:, :, : like.shape[2], : like.shape[3]], 2)

    def next(self, change: Tensor, area: float, eps: float) -> Tensor:
        area = max(area, 16 / change.shape[2:].numel())  # less would hold too little to move
        filled, emptied = _Window(change, area), _Window(change, area)
        bumps = _unit_planes(filled.bumps()) * random_signs(change, *change.shape[:2], 1, 1)
        patch = _unit_planes(bumps + _unit_planes(change * filled.inside))
        both = filled.inside | emptied.inside
        unused = (eps**2 - magnitude(change, 2).square()).clamp_min(0) / change.shape[1]
        mass = (change * both).square().sum((2, 3), keepdim=True) + unused
        return change * ~both + patch * mass.sqrt()


_MOVES: dict[object, _SignMoves | _MassMoves] = {
    NORMS["linf"]: _SignMoves(),
    NORMS["l2"]: _MassMoves(),
}


def _planar(batch: Tensor) -> Tensor:
    """See any batch as (N, C, H, W): rows become a line of pixels, and frames become channels."""
    if batch.ndim < 4:
        return batch.reshape(len(batch), -1, 1, batch.shape[-1])
    return batch.flatten(1, -3)


class _Window:
    """A randomly placed square for each image, or a stretch if the image is too narrow for one."""

    def __init__(self, like: Tensor, area: float) -> None:
        count, _, rows, columns = like.shape
        pixels, device = area * rows * columns, like.device
        self.height = min(max(round(math.sqrt(pixels)), 1), rows)
        self.width = min(max(round(pixels / rows), self.height), columns)
        top = torch.randint(rows - self.height + 1, (count, 1, 1, 1), device=device)
        left = torch.randint(columns - self.width + 1, (count, 1, 1, 1), device=device)
        self.down = down = torch.arange(rows, device=device).view(-1, 1) - top
        self.across = across = torch.arange(columns, device=device) - left
        self.inside = ((down >= 0) & (down < self.height)) & ((across >= 0) & (across < self.width))

    def bumps(self) -> Tensor:
        upright = _bumps(self.down, self.across, self.height, self.width)
        sideways = _bumps(self.across, self.down, self.width, self.height)
        return pick(random_signs(upright, len(upright)) > 0, upright, sideways) * self.inside


def _unit_planes(planes: Tensor) -> Tensor:
    return unit(planes.flatten(0, 1), 2).view_as(planes)


def _bumps(down: Tensor, across: Tensor, height: int, width: int) -> Tensor:
    """A peak in the upper half of a window, and a trough in the lower half."""
    half = height // 2
    upper = down < half
    middle = torch.where(upper, half // 2, (half + height) // 2)
    ring = torch.maximum((down - middle).abs(), (across - width // 2).abs())
    profile = 1 / (ring + 1)  # flatter than the paper's, which loses more to clipping
    return torch.where(upper, profile, -profile)
