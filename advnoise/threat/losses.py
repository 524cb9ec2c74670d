"""Per-image losses of logits against classes. Each is low when the model answers that class."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]
LossName = Literal["ce", "margin", "mse", "dlr"]

_FAR_BELOW = -1e30  # ours: stands in for a masked logit where -inf would give NaN
_LEAST_DROP = 1e-12  # AutoAttack's


def own_logit(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None]).squeeze(1)


def other_logits(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -torch.inf)


def log_odds(logits: Tensor, classes: Tensor) -> Tensor:
    """The u of cross-entropy = softplus(u): the same gradient direction, but it never vanishes."""
    return other_logits(logits, classes).logsumexp(1) - own_logit(logits, classes)


def log_odds_tangent(logits: Tensor, classes: Tensor) -> Tensor:
    """The gradient of :func:`log_odds` but not its value, for a third of the operations."""
    slope = other_logits(logits.detach(), classes).softmax(1).scatter_(1, classes[:, None], -1)
    return (logits * slope).sum(1)


def margin(logits: Tensor, classes: Tensor) -> Tensor:
    """How far the best other class is ahead."""
    return other_logits(logits, classes).max(1).values - own_logit(logits, classes)


def softmax_mse(logits: Tensor, classes: Tensor) -> Tensor:
    """log(e / (2 - e)), where e is the squared error between the softmax and the one-hot class.

    This has the gradient direction of e. Unlike e, it does not go flat once any class takes all
    the probability, because both terms are built from the logs of the small probabilities.
    """
    log_p = logits.clamp_min(_FAR_BELOW).log_softmax(1)
    others = other_logits(log_p, classes)
    log_error = torch.logaddexp(2 * others.logsumexp(1), (2 * others).logsumexp(1))
    # 2 - e = 2 p_own + (1 - p_top)(1 + p_top) - the squares of all but the top.
    log_top, top = log_p.max(1)
    rest = other_logits(log_p, top)
    log_rest, log_squares = rest.logsumexp(1), (2 * rest).logsumexp(1)
    log_spread = log_rest + (1 + log_top.exp() - (log_squares - log_rest).exp()).log()
    return log_error - torch.logaddexp(own_logit(log_p, classes) + math.log(2), log_spread)


def lead(logits: Tensor, classes: Tensor, rival: Tensor) -> Tensor:
    """How far the rival class is ahead."""
    return own_logit(logits, rival) - own_logit(logits, classes)


def dlr(logits: Tensor, classes: Tensor) -> Tensor:
    """The margin over the spread of the top three logits (Croce and Hein, 2020)."""
    return margin(logits, classes) / _drop(logits, 3)


def targeted_dlr(logits: Tensor, classes: Tensor, rival: Tensor) -> Tensor:
    """The rival's lead over the drop from the best logit to between the third and fourth."""
    return lead(logits, classes, rival) / _drop(logits, 4)


def _drop(logits: Tensor, last: int) -> Tensor | float:
    """From the best logit to the mean of the third to the ``last``. One, with too few classes."""
    if logits.shape[1] < last:
        return 1
    top = logits.topk(last).values
    return (top[:, 0] - top[:, 2:].mean(1) + _LEAST_DROP).nan_to_num(posinf=1)


def unmasked(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The logits less their mean, with zero for masked classes; and how many are not masked."""
    live = ~logits.isneginf()
    count = live.sum(1, keepdim=True)
    mean = torch.where(live, logits, 0).sum(1, keepdim=True) / count
    return torch.where(live, logits - mean, 0), count[:, 0]


LOSSES: dict[str, Loss] = {"ce": log_odds, "margin": margin, "mse": softmax_mse, "dlr": dlr}
