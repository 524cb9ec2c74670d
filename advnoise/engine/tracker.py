"""Each image's best point so far. Nothing else declares a success."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from advnoise._helpers.trees import cloned, take
from advnoise.threat.goal import Goal
from advnoise.threat.labels import rank
from advnoise.threat.norms import pick
from advnoise.threat.threat import Threat

# A float32 logit moves by up to about this share of the largest with batch size, layout and route.
_LEAST_CLEARANCE = 2e-5


class Best(NamedTuple):
    """One point for each image, and how good it is."""

    points: Tensor
    logits: Tensor
    success: Tensor
    """Whether it meets the goal by more than rounding could undo."""
    merit: Tensor
    """The goal's margin or, for a success when ranking by norm, minus the distance."""
    scale: Tensor
    """The size of the largest logit seen, which sets how they round."""


@dataclass(frozen=True)
class Criterion:
    """Ranks points by their margin or, given a distance that is small ``enough``, by their norm."""

    resolution: float
    enough: float | None = None
    depth: int = 0
    """For an attack that cannot aim at top-k: go on until the label has also sunk this far."""

    def clearance(self, scale: Tensor) -> Tensor:
        """The margin that a success needs, so as not to fall back when scored in another batch."""
        return max(self.resolution, _LEAST_CLEARANCE) * scale

    def succeeds(self, logits: Tensor, goal: Goal, scale: Tensor) -> Tensor:
        return self._judge(logits, goal, scale)[0]

    def update_best(
        self,
        best: Best | None,
        points: Tensor,
        logits: Tensor,
        threat: Threat,
        goal: Goal,
        valid: Tensor | None = None,
        margin: Tensor | None = None,
        scale: Tensor | None = None,
    ) -> Best:
        """Take the new points, with the model's logits for them, wherever they are better.

        Pass the goal's ``margin`` for these logits if it is known and, for a first offer, the
        ``scale`` of any earlier logits.
        """
        scale = scale if best is None else best.scale
        success, merit, scale = self._judge(logits, goal, scale, margin)
        if self.enough is not None:
            merit = torch.where(success, -threat.distance(threat.snapped(points)), merit)
        if best is None:
            return Best(points, logits, success, merit, scale)
        better = torch.where(success == best.success, merit > best.merit, success)
        better = better if valid is None else better & valid
        points, logits = pick(better, points, best.points), pick(better, logits, best.logits)
        success = success.where(better, best.success)
        return Best(points, logits, success, merit.where(better, best.merit), scale)

    def decided(self, best: Best) -> Tensor:
        """The images that need no more work."""
        return best.success if self.enough is None else best.success & (-best.merit <= self.enough)

    def _judge(
        self, logits: Tensor, goal: Goal, scale: Tensor | None, margin: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        size = logits.nan_to_num(0, 0, 0).abs_().amax(1)
        scale = size if scale is None else torch.maximum(size, scale)
        # NaN is never a right answer, nor the target.
        broken = torch.inf if goal.target is None else -torch.inf
        margin = goal.margin(logits) if margin is None else margin
        margin = margin.nan_to_num(broken, torch.inf, -torch.inf)
        success = margin > self.clearance(scale)
        if not self.depth:
            return success, margin, scale
        sunk = rank(logits, goal.labels).clamp_max(self.depth)
        merit = (self.depth + 1) * success + sunk + margin.atan() / torch.pi
        return success & (sunk == self.depth), merit, scale


class Tracker:
    """The best allowed points of one search, by logits that have the model's own precision."""

    def __init__(self, criterion: Criterion) -> None:
        self.criterion = criterion
        self.best: Best | None = None

    def update(
        self,
        points: Tensor,
        logits: Tensor,
        threat: Threat,
        goal: Goal,
        rows: Tensor | None = None,
        check: bool = False,
    ) -> None:
        """Offer points for the whole batch, as the first offer must be, or for ``rows`` of it.

        With ``check``, points outside the threat are passed over.
        """
        old = self.best
        if rows is not None:
            old, threat, goal = take((old, threat, goal), rows)
        valid = threat.contains(points) if check else None
        new = self.criterion.update_best(old, points.detach(), logits, threat, goal, valid)
        if self.best is None:
            assert rows is None and not check
            self.best = cloned(new)
            return
        for whole, part in zip(self.best, new, strict=True):
            whole.copy_(part) if rows is None else whole.index_copy_(0, rows, part.to(whole.dtype))
