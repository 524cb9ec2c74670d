"""What counts as success, and so which way each loss points."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advnoise._helpers.trees import tree
from advnoise.threat import losses
from advnoise.threat.labels import Labels, rank
from advnoise.threat.objective import AnyObjective, Objective

Target = Labels | str
AUTOMATIC_TARGETS = ("least_likely", "least-likely", "random")
_FAR_BELOW = 1000  # ours, in logits: no probability is left


@tree
@dataclass(frozen=True)
class Goal:
    """Push ``labels`` out of the top ``k`` classes or, given a ``target``, pull that into them.

    An attack finds it as ``search.goal``.
    """

    labels: Tensor
    target: Tensor | None = None
    k: int = 1
    confidence: float = 0
    """How far past the decision boundary, in logits, the :attr:`margin` is zero."""

    @property
    def classes(self) -> Tensor:
        """The class that the goal is about."""
        return self.labels if self.target is None else self.target

    @property
    def plain(self) -> bool:
        """Whether any one class that overtakes the label meets the goal."""
        return self.target is None and self.k == 1

    @property
    def margin(self) -> Objective:
        """From logits to how far past the decision boundary each image is."""
        return Objective(_margin, (self,))

    def objective(self, loss: losses.LossName | losses.Loss) -> AnyObjective:
        """Turn a ``loss``, as for :class:`~advnoise.BIM`, into what an attack should raise."""
        if isinstance(loss, str):
            return self.by_rows(losses.LOSSES[loss])

        def finite(logits: Tensor, classes: Tensor) -> Tensor:
            floor = logits.detach().nan_to_num(0, 0, 0).amin(1, keepdim=True) - _FAR_BELOW
            return loss(torch.where(logits.isneginf(), floor, logits), classes)

        # A user's loss may hold tensors of the whole batch, and may not expect -inf.
        return lambda logits: _signed(logits, self, finite)

    def by_rows(self, loss: losses.Loss) -> Objective:
        """The same, for a loss that is known to treat each row by itself."""
        return Objective(_signed, (self, loss))

    def contenders(self, logits: Tensor) -> Tensor:
        """Mask the k - 1 best other classes, which turns a top-k goal into a top-1 goal."""
        if self.k >= logits.shape[1]:
            raise ValueError(f"k={self.k} needs more than the model's {logits.shape[1]} classes.")
        if self.k == 1:
            return logits
        ahead = losses.other_logits(logits, self.classes).topk(self.k - 1).indices
        return logits.scatter(1, ahead, -torch.inf)

    def rivals(self, logits: Tensor, count: int) -> Tensor:
        """The likeliest classes to take the label's place, best first: shape (N, up to count)."""
        others = losses.other_logits(self.contenders(logits), self.labels)
        ranked = others.topk(min(count, logits.shape[1] - self.k))
        masked = ranked.values.isneginf()
        rivals = torch.where(masked, ranked.indices[:, :1], ranked.indices)
        return rivals[:, : max(int((~masked).sum(1).max()), 1)]

    def met(self, logits: Tensor) -> Tensor:
        """Whether each row of ``logits`` meets the goal."""
        inside = rank(logits, self.classes) < self.k
        return ~inside if self.target is None else inside


def is_per_image(target: Any) -> bool:
    """Whether a target is one class for each image, rather than one for all or none."""
    return bool(target.ndim if isinstance(target, Tensor) else np.ndim(target))


def automatic_target(name: str, logits: Tensor, labels: Tensor) -> Tensor:
    """A class for each image that is neither its label nor masked."""
    preference = torch.rand_like(logits) if name == "random" else -logits.nan_to_num()
    preference = preference.masked_fill(logits.isneginf(), -torch.inf)
    return losses.other_logits(preference, labels).argmax(1)


def _margin(logits: Tensor, goal: Goal) -> Tensor:
    margin = _signed(logits, goal, losses.margin)
    return margin - goal.confidence if goal.confidence else margin


def _signed(logits: Tensor, goal: Goal, loss: losses.Loss) -> Tensor:
    value = loss(goal.contenders(logits), goal.classes)
    return value if goal.target is None else -value
