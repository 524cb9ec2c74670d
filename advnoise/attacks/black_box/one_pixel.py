"""The one-pixel attack: differential evolution over a few pixels' places and colours."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from advnoise._helpers.settings import check_count
from advnoise._helpers.trees import take
from advnoise.attacks.black_box.base import BlackBoxAttack
from advnoise.engine.search import Search
from advnoise.threat.pixels import check_planar
from advnoise.threat.threat import Threat

_ELEMENTS_PER_BATCH = 1 << 22
_GENERATIONS, _POPULATION = 100, 400  # the paper's
_LEAST_POPULATION = 4  # a parent and three others
_LEAST_GENERATIONS = 10  # ours: a small budget shrinks the default population to leave this many


@dataclass(frozen=True, kw_only=True)
class OnePixel(BlackBoxAttack):
    """The one-pixel attack (Su et al., 2019). It needs the model's scores alone.

    ``eps`` is optional, and limits how far each of the pixels moves.

    Args:
        pixels: How many pixels to repaint.
        steps: The number of generations after the first: by default 100, or what ``budget`` allows.
        population: Candidates per image, which are scored in large batches: by default 400, or
            fewer if ``budget`` is small. A generation costs one query more than this.
        budget: The most queries for one image, in place of ``steps``.

    Example:
        >>> attack = advnoise.OnePixel(pixels=3, steps=5, population=20)
        >>> changed = (attack(model, images, labels) != images).any(1)
        >>> bool(changed.flatten(1).sum(1).max() <= 3)
        True
    """

    eps: float = torch.inf
    pixels: int = 1
    steps: int | None = None
    population: int | None = None

    norms: ClassVar[tuple[str, ...]] = ("linf",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("pixels", self.pixels)
        self.check_steps(self.steps)
        check_count("population", self.population, least=_LEAST_POPULATION)
        check_count("budget", self.budget, least=self.reserved + self._members + 1)
        self.space.check_finite(self.name)

    @property
    def _members(self) -> int:
        if self.population or self.budget is None:
            return self.population or _POPULATION
        return min(max(self.budget // _LEAST_GENERATIONS, _LEAST_POPULATION), _POPULATION)

    @property
    def _generations(self) -> int:
        cost = self._members + 1
        return self.search_queries((1 + (self.steps or _GENERATIONS)) * cost) // cost

    def perturb(self, search: Search) -> Tensor:
        origin = search.threat.origin
        check_planar(origin, self.name)
        # A candidate has (row, column, colours...) for each pixel, all scaled to [0, 1].
        genes = origin.new_empty(len(origin), self._members, self.pixels, 2 + origin.shape[1])
        genes.normal_(0.5, 0.5).clamp_(0, 1)[..., :2].uniform_()
        points, fitness = origin, torch.full_like(genes[..., 0, 0], -torch.inf)
        if search.stopping:
            _ = search.best  # the clean images, of which some may need no work

        for generation in range(self._generations):
            if search.done:
                break
            children = self._breed(genes) if generation else genes
            scores = self._score(search, children)
            fitter = scores > fitness
            genes = torch.where(fitter[..., None, None], children, genes)
            fitness = torch.where(fitter, scores, fitness)
            fittest = genes.take_along_dim(fitness.argmax(1).view(-1, 1, 1, 1), 1)[:, 0]
            points = _paint(search.threat, fittest)
            search.logits(points)
        return search.best.points if search.stopping else points

    def _breed(self, genes: Tensor) -> Tensor:
        """Each child is a + (b - c) / 2, for three different members."""
        order = torch.rand_like(genes[..., :1, :1]).argsort(1)
        a, b, c = (genes.take_along_dim(order.roll(shift, 1), 1) for shift in range(3))
        return (a + 0.5 * (b - c)).clamp(0, 1)

    def _score(self, search: Search, genes: Tensor) -> Tensor:
        """The fitness of every candidate of the open images, a bounded batch at a time."""
        scores, rows = torch.full_like(genes[..., 0, 0], -torch.inf), search.open_rows()
        rows = torch.arange(len(search), device=genes.device) if rows is None else rows
        members = torch.arange(self._members, device=genes.device)
        size = max(_ELEMENTS_PER_BATCH // search.threat.origin[0].numel(), 1)
        if not search.backend.examine(search.threat.source).independent:
            size = len(rows)  # each pass then holds the whole batch, in its order
        search.backend.expect(search.threat.source, self._members)
        search.queries.add(rows, self._members)
        for pairs in torch.cartesian_prod(members, rows).split(size):
            member, row = pairs.T
            threat, goal = take((search.threat, search.goal), row)
            logits = search.backend.logits(threat.images(_paint(threat, genes[row, member])))
            scores[row, member] = goal.objective("ce")(logits).to(scores.dtype)
        return scores


def _paint(threat: Threat, genes: Tensor) -> Tensor:
    count, _, height, width = threat.origin.shape
    rows = (genes[..., 0] * height).long().clamp_max(height - 1)
    columns = (genes[..., 1] * width).long().clamp_max(width - 1)
    images = torch.arange(count, device=genes.device)[:, None]
    points = threat.origin.clone()
    points[images, :, rows, columns] = threat.space.bounds[0] + threat.space.width * genes[..., 2:]
    return threat.project(points)
