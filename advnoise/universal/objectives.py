"""What a universal noise raises."""

import torch
from torch import Tensor
from torch.nn import functional as F

from advnoise.core.goal import Goal
from advnoise.core.losses import log_odds, other_logits, own_logit


class SoftMargin:
    """Rewards sinking the label below the best other classes, less and less once it has sunk.

    Logits are measured in their running spread, so their scale does not matter.
    """

    def __init__(self) -> None:
        self._spread: Tensor | None = None

    def __call__(self, goal: Goal, logits: Tensor) -> Tensor:
        # A search fills the rows of other chunks with zeros, which must not count.
        spreads = logits.detach().std(1).nan_to_num(0, 0)
        spread = spreads.sum() / (spreads > 0).sum().clamp_min(1)
        self._spread = spread if self._spread is None else torch.lerp(self._spread, spread, 0.05)

        rivals = min(max(logits.shape[1] // 20, 1), 5) if goal.target is None else 1
        others = other_logits(logits, goal.classes).topk(rivals).values.mean(1)
        lead = (own_logit(logits, goal.classes) - others) / self._spread.clamp_min(1e-12)
        return -F.softplus((lead if goal.target is None else -lead) / 0.6 + 1)


def cross_entropy(logits: Tensor, classes: Tensor) -> Tensor:
    """The loss itself, where attacks take its log-odds: across images, its scale matters."""
    return F.softplus(log_odds(logits, classes))
