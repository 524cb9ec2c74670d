"""What the attacks that need only the model's label have in common."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from advnoise.attacks.black_box.base import BlackBoxAttack
from advnoise.engine.diagnostics import warn
from advnoise.engine.search import Search
from advnoise.threat.norms import pick

_QUERIES = 5000  # ours
# Ours. A label does not show how close the call was, and rounding differs from batch to batch.
_SAFETY = 1 + 1e-4

NOTHING_FOUND = (
    "{} found no point at any distance that meets the goal, for {} of {} images. That is not "
    "robustness: give it a larger budget, or give CGBA such images as starts=."
)


@dataclass(frozen=True, kw_only=True)
class LabelAttack(BlackBoxAttack):
    """Seeks the smallest change by the model's label alone.

    Args:
        eps: Optional. It caps the result, and :func:`evaluate` stops an image that is within it.
        budget: The most queries for one image, as :attr:`Result.queries` counts them: by default
            about 5,000.
    """

    eps: float = torch.inf

    stops_early: ClassVar[bool] = False
    seeks_smallest: ClassVar[bool] = True
    needs_scores: ClassVar[bool] = False
    reserved: ClassVar[int] = BlackBoxAttack.reserved + 1  # for the step away from the boundary

    def __post_init__(self) -> None:
        super().__post_init__()
        self.space.check_finite(self.name)

    @abstractmethod
    def approach(self, search: Search, queries: int, batch: Search) -> None:
        """The algorithm, on an unbounded search that ranks by norm: a branch of ``batch``."""

    def perturb(self, search: Search) -> Tensor:
        _, rows = search.clean_logits, search.open_rows()
        if rows is not None and not len(rows):
            return search.best.points
        enough = search.threat.eps if search.stopping else 0
        nearest = search.branch(rows, eps=torch.inf, stop_early=True, enough=enough / _SAFETY)
        if not nearest.done:
            self.approach(nearest, self.search_queries(_QUERIES), search)
        if lost := int((~nearest.best.success).sum()):
            warn(NOTHING_FOUND.format(self.name, lost, len(search)))
        safe = _away_from_the_boundary(nearest)
        search.merge(safe, rows)
        if search.stopping:
            return search.best.points
        return pick(safe.best.success, safe.best.points, search.threat.origin)


def _away_from_the_boundary(nearest: Search) -> Search:
    """A search that holds the same changes, a hair larger wherever they still succeed."""
    threat, best = nearest.threat, nearest.best
    safe = nearest.branch(None, enough=0)
    moved = best.success & (best.merit < 0)
    safe.judge(threat.clip(threat.origin.lerp(best.points, _SAFETY)), moved)
    rows = (~safe.best.success).nonzero()[:, 0]
    if len(rows):
        safe.commit(best.points[rows], best.logits[rows], rows)
    return safe
