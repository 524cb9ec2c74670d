"""Ratings of logits. Each is a :class:`Rate`: a fraction that remembers its counts."""

import math
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advnoise.models import outputs
from advnoise.models.readout import AMBIGUOUS_COLUMN, Readout
from advnoise.threat.labels import Labels, as_labels, check_class, check_k, predictions, rank

_Z_95 = 1.959963984540054


class Rate(float):
    """``hits / count`` as a float, NaN when there is nothing to count.

    Args:
        count: How many there are in all.

    Example:
        >>> rate = advnoise.metrics.Rate(9, 10)
        >>> rate, [round(end, 2) for end in rate.interval]
        (0.9, [0.6, 0.98])
    """

    hits: int
    count: int

    def __new__(cls, hits: int, count: int) -> Self:
        rate = super().__new__(cls, hits / count if count else math.nan)
        rate.hits, rate.count = hits, count
        return rate

    @classmethod
    def of(cls, flags: Tensor | NDArray[np.bool_]) -> Self:
        """The share of these booleans that are true."""
        return cls(int(flags.sum()), len(flags))

    def __getnewargs__(self) -> tuple[int, int]:  # type: ignore[override]
        return self.hits, self.count

    @property
    def interval(self) -> tuple[float, float]:
        """The 95 % Wilson score interval."""
        if not self.count:
            return 0, 1
        centre, weight = self.hits + _Z_95**2 / 2, self.count + _Z_95**2
        reach = _Z_95 * math.sqrt(self.hits * (1 - self) + _Z_95**2 / 4)
        low, high = (centre - reach) / weight, (centre + reach) / weight
        return (low if self.hits else 0), (high if self.hits < self.count else 1)


def topk_error(logits: Tensor, labels: Labels, k: int = 1) -> Rate:
    """The share of images whose label is not among the ``k`` best classes.

    Args:
        logits: Shape (N, classes), or one logit per image. A row with NaN counts as wrong.
        labels: One class per image.
        k: From 1 to the number of classes.

    Example:
        >>> advnoise.metrics.topk_error(torch.tensor([[3.0, 2, 1], [3, 2, 1]]), [1, 2], k=2)
        0.5
    """
    return Rate.of(_ranks(logits, labels, k, "labels") >= k)


def target_rate(logits: Tensor, target: Labels, k: int = 1) -> Rate:
    """The share of images whose ``k`` best classes include the target: one class, or one each.

    Args:
        logits: Shape (N, classes).
        target: An index, or one for each image.

    Example:
        >>> advnoise.metrics.target_rate(torch.tensor([[0.0, 1], [1, 0]]), 1)
        0.5
    """
    if torch.as_tensor(target).ndim == 0:
        target = torch.as_tensor(target).expand(len(_read(logits)))
    return Rate.of(_ranks(logits, target, k, "target") < k)


def fooling_rate(clean_logits: Tensor, logits: Tensor) -> Rate:
    """The share of images whose predicted class has changed, rightly or wrongly.

    Args:
        clean_logits: Those of the originals, shape (N, classes).
        logits: Those of the changed images.

    Example:
        >>> advnoise.metrics.fooling_rate(torch.eye(2), torch.tensor([[1.0, 0], [1, 0]]))
        0.5
    """
    before, after = _read(clean_logits), _read(logits)
    if before.shape != after.shape:
        raise ValueError(f"The logits differ in shape: {(*before.shape,)} and {(*after.shape,)}.")
    return Rate.of(predictions(before) != predictions(after).to(before.device))


def _read(output: Any) -> Tensor:
    output = getattr(output, "logits", output)
    output = output if isinstance(output, dict | tuple) else torch.as_tensor(output)
    values = outputs.scores(output)
    if not len(values):
        raise ValueError("There are no logits to rate.")
    if values.shape[1] > 1:
        return values
    if (readout := Readout.of(values)) is None:
        raise ValueError(AMBIGUOUS_COLUMN)
    return readout.logits(values)


def _ranks(output: Any, labels: Labels, k: int, name: str) -> Tensor:
    logits = _read(output)
    classes, largest = as_labels(labels, len(logits), name)
    check_class(largest, logits.shape[1], name)
    check_k(k, logits.shape[1])
    return rank(logits, classes.to(logits.device))
