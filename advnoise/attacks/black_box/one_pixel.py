"""The one-pixel attack: differential evolution over a few pixels' places and colours."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from advnoise._helpers.settings import check_count
from advnoise.attacks.black_box.base import BlackBoxAttack
from advnoise.attacks.black_box.candidates import score_candidates
from advnoise.engine.search import Search
from advnoise.threat.losses import log_odds
from advnoise.threat.norms import NORMS, NormName
from advnoise.threat.pixels import check_planar
from advnoise.threat.threat import Threat, check_eps

# The paper's.
_GENERATIONS, _POPULATION, _MUTATION = 100, 400, 0.5
_COLOUR_MEAN, _COLOUR_SPREAD = 0.5, 0.5  # of the first generation: 128 and 127 of 255
_LEAST_POPULATION = 4  # a parent and three others
_LEAST_GENERATIONS = 10  # ours: a small budget shrinks the default population to leave this many


class _ImpliedNorm(str):
    """A norm that the user did not state."""


class _ImpliedEps(float):
    """An eps that follows from the other settings."""


@dataclass(frozen=True, kw_only=True)
class OnePixel(BlackBoxAttack):
    r"""The one-pixel attack (`Su et al., 2019 <https://arxiv.org/abs/1710.08864>`_): differential
    evolution, with the model's scores alone.

    A candidate holds the places and colours of a few pixels, scaled to [0, 1]. In each generation,
    three different random candidates a, b and c breed a child for each member:

    .. math:: \text{child} = \text{clip}(a + (b - c) / 2)

    It replaces that member if it raises the cross-entropy or, with a target, lowers the target's.

    Departures from the paper: an image stops at its first success, and not at a level of
    confidence. The limit on how far a pixel moves, under L-infinity, is ours.

    Args:
        eps: How many pixels to repaint: by default one. Under L-infinity, how far each may move.
        norm: ``"l0"`` or ``"linf"``. By default L0, unless ``eps`` is a fraction such as 0.1, which
            can only be a distance. It must be given where ``eps`` could be either, as 8 could with
            ``bounds=(0, 255)``.
        pixels: How many pixels to repaint, under either norm.
        steps: The number of generations after the first: by default 100, or what ``budget`` allows.
            Give one of the two.
        population: Candidates per image, which are scored in large batches: by default 400, or
            fewer if ``budget`` is small. A generation costs one query more than this.

    Example:
        >>> attack = advnoise.OnePixel(eps=3, steps=5, population=20)
        >>> bool(attack.run(model, images, labels).distance.max() <= 3)
        True
    """

    eps: float = torch.inf
    norm: NormName = None  # type: ignore[assignment]
    pixels: int | None = None
    steps: int | None = None
    population: int | None = None

    norms: ClassVar[tuple[str, ...]] = ("l0", "linf")

    def __post_init__(self) -> None:
        check_count("pixels", self.pixels)
        self._settle_norm()
        super().__post_init__()
        self.check_steps(self.steps)
        check_count("population", self.population, least=_LEAST_POPULATION)
        check_count("budget", self.budget, least=self.reserved + self._members + 1)
        self.space.check_finite(self.name)

    def _settle_norm(self) -> None:
        check_eps(self.eps, NORMS["l2"], self.space)  # that it is a number, in any norm
        norm, eps = self.norm, self.eps
        stated = not isinstance(eps, _ImpliedEps) and eps < torch.inf
        if norm is None or isinstance(norm, _ImpliedNorm):
            could_be_distance = stated and eps < self.space.width
            # A copy with another eps, as evaluate makes, must not change its norm.
            if could_be_distance and eps and (norm or eps == int(eps)):
                raise ValueError(
                    f"Say what eps={eps:g} means to OnePixel: norm='l0' for a number of pixels, or "
                    "norm='linf' for how far each may move."
                )
            norm = norm or ("linf" if could_be_distance else _ImpliedNorm("l0"))  # type: ignore[assignment]
        if not stated:
            eps = _ImpliedEps((self.pixels or 1) if norm == "l0" else torch.inf)
        elif norm == "l0" and self.pixels and eps not in (0, self.pixels):
            raise ValueError("Under L0, eps and pixels both set the number of pixels. Give one.")
        object.__setattr__(self, "norm", norm)
        object.__setattr__(self, "eps", eps)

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
        pixels = self.pixels or 1
        if search.threat.sparse:  # a composition or a curve may have changed eps
            pixels = max(round(min(search.threat.eps, origin.shape[2:].numel())), 1)
        # A candidate has (row, column, colours...) for each pixel, all scaled to [0, 1].
        genes = origin.new_empty(len(origin), self._members, pixels, 2 + origin.shape[1])
        genes.normal_(_COLOUR_MEAN, _COLOUR_SPREAD).clamp_(0, 1)[..., :2].uniform_()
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
        return search.outcome(points)

    def _breed(self, genes: Tensor) -> Tensor:
        """Each child is a + (b - c) / 2, for three different members."""
        order = torch.rand_like(genes[..., :1, :1]).argsort(1)
        a, b, c = (genes.take_along_dim(order.roll(shift, 1), 1) for shift in range(3))
        return (a + _MUTATION * (b - c)).clamp(0, 1)

    def _score(self, search: Search, genes: Tensor) -> Tensor:
        """The fitness of every candidate of the open images."""
        scores, rows = torch.full_like(genes[..., 0, 0], -torch.inf), search.open_indices()
        by_member = genes[rows].transpose(0, 1)

        def painted(members: slice, threat: Threat) -> Tensor:
            return _paint(threat, by_member[members].flatten(0, 1))

        found = score_candidates(
            search, rows, self._members, search.goal.by_rows(log_odds), painted
        )
        return scores.index_copy_(0, rows, found.to(scores.dtype))


def _paint(threat: Threat, genes: Tensor) -> Tensor:
    count, _, height, width = threat.origin.shape
    rows = (genes[..., 0] * height).long().clamp_max(height - 1)
    columns = (genes[..., 1] * width).long().clamp_max(width - 1)
    images = torch.arange(count, device=genes.device)[:, None]
    points = threat.origin.clone()
    points[images, :, rows, columns] = threat.space.bounds[0] + threat.space.width * genes[..., 2:]
    return threat.clip(points) if threat.sparse else threat.project(points)
