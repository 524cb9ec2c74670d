"""One row per image, and the rates that are counted from the rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from advnoise.evaluation import kept
from advnoise.metrics import Rate

Columns = dict[str, NDArray[Any]]

UNBROKEN, CLEAN = -1, 0
"""The ``stage_number`` of an image that never met the attack's goal, or did so from the start."""
FAULTS = ("zero_gradient", "nonfinite_gradient", "masked_gradient")


class Confusion(NamedTuple):
    label: int
    prediction: int
    images: int


@dataclass(frozen=True, repr=False, eq=False)
class Rows:
    per_image: Columns
    """NumPy columns by name, ready for ``pandas.DataFrame``. :doc:`/reports` lists them."""
    topk: tuple[int, ...]
    """The values of k that are rated."""
    stages: tuple[str, ...] = ()
    """The names of a composed attack's stages."""

    @property
    def count(self) -> int:
        """The number of images."""
        return len(self.per_image["robust"])

    @property
    def labelled(self) -> bool:
        """If not, the model's clean predictions stand in for the labels."""
        return "label" in self.per_image

    @property
    def clean_error(self) -> dict[int, Rate]:
        """Top-k error before the attack."""
        return {k: Rate.of(self.per_image["clean_rank"] >= k) for k in self.topk}

    @property
    def error(self) -> dict[int, Rate]:
        """Top-k error under the attack."""
        return {k: Rate.of(self.per_image["rank"] >= k) for k in self.topk}

    @property
    def robust_accuracy(self) -> dict[int, Rate]:
        """The share that is right both before and under the attack. See also ``aimed``."""
        return {k: Rate.of(always_right(self.per_image, k)) for k in self.topk}

    @property
    def success_rate(self) -> dict[int, Rate]:
        """Of the images that were right before the attack, the share that it made wrong."""
        before, after = self.per_image["clean_rank"], self.per_image["rank"]
        return {k: Rate.of(after[before < k] >= k) for k in self.topk}

    @property
    def fooling_rate(self) -> Rate:
        """The share of predictions that changed."""
        return Rate.of(self.per_image["prediction"] != self.per_image["clean_prediction"])

    @property
    def target_rate(self) -> Rate | None:
        """The share predicted as the target, if there was one."""
        target = self.per_image.get("target")
        return None if target is None else Rate.of(self.per_image["prediction"] == target)

    @property
    def survivors(self) -> tuple[tuple[str, int], ...]:
        """Each stage of a composed attack, with the number of images that were robust after it."""
        broken_by = self.per_image.get("stage_number", np.empty(0))
        return tuple(
            (name, int(((broken_by == UNBROKEN) | (broken_by > number)).sum()))
            for number, name in enumerate(self.stages, 1)
        )

    @property
    def clean_wrong(self) -> dict[int, int]:
        """The number of images that are wrong at top-k before the attack."""
        return {k: rate.hits for k, rate in self.clean_error.items()}

    @property
    def changed(self) -> int:
        """The number of predictions that changed."""
        return self.fooling_rate.hits

    @property
    def nan_outputs(self) -> int:
        """Images for which the model returned NaN. They count as errors."""
        before, after = self.per_image["clean_prediction"], self.per_image["prediction"]
        return int(((before < 0) | (after < 0)).sum())

    @property
    def zero_gradients(self) -> int:
        """Images that were left standing with a gradient of zero."""
        return self._flagged("zero_gradient")

    @property
    def nonfinite_gradients(self) -> int:
        """Images that had a NaN or infinite gradient."""
        return self._flagged("nonfinite_gradient")

    @property
    def masked_gradients(self) -> int:
        """Images on which :class:`WorstCase` found the gradient missing or misleading."""
        return self._flagged("masked_gradient")

    def select(self, rows: ArrayLike | slice) -> Self:
        """The report of some images.

        Args:
            rows: Row numbers, a slice, or one boolean for each row.
        """
        chosen = np.atleast_1d(
            np.arange(self.count)[rows if isinstance(rows, slice) else _index(rows)]
        )
        return replace(self, per_image={name: one[chosen] for name, one in self.per_image.items()})

    def by_class(self) -> dict[int, Self]:
        """The report of each label's images, from the least robust class to the most."""
        order = self._labels.argsort(kind="stable")
        labels, starts = np.unique(self._labels[order], return_index=True)
        parts = zip(labels.tolist(), map(self.select, np.split(order, starts[1:])), strict=False)
        return dict(sorted(parts, key=lambda part: part[1].per_image["robust"].mean()))

    def confusions(self) -> list[Confusion]:
        """What the attack made of the images that it broke, the commonest mistake first."""
        pairs = np.stack([self._labels, self.per_image["prediction"]], 1)[self._broken]
        found, counts = np.unique(pairs, axis=0, return_counts=True)
        confusions = map(Confusion, *found.T.tolist(), counts.tolist())
        return sorted(confusions, key=lambda confusion: -confusion.images)

    def failures(self) -> Self:
        """The report of the images that the attack broke, the smallest change first."""
        rows = self._broken.nonzero()[0]
        return self.select(rows[self.per_image["distance"][rows].argsort(kind="stable")])

    def images(self) -> Tensor:
        """The attacked images that ``keep_images=True`` kept. :meth:`select` a few first."""
        return kept.read(self.per_image, "kept_image")

    def originals(self) -> Tensor:
        """The clean images that go with :meth:`images`."""
        return kept.read(self.per_image, "kept_original")

    @property
    def _labels(self) -> NDArray[np.int64]:
        return self.per_image["label" if self.labelled else "clean_prediction"]

    @property
    def _broken(self) -> NDArray[np.bool_]:
        return (self.per_image["clean_rank"] < self.topk[0]) & ~self.per_image["robust"]  # type: ignore[no-any-return]

    def _flagged(self, fault: str) -> int:
        return int(np.sum(self.per_image.get(fault, 0)))


def always_right(columns: Columns, k: int) -> NDArray[np.bool_]:
    return (columns["clean_rank"] < k) & (columns["rank"] < k)


def on_host(**tensors: Tensor | None) -> Columns:
    """Copies, so that no small tensor pins the memory between an attack's large ones."""
    return {name: one.cpu().numpy().copy() for name, one in tensors.items() if one is not None}


def concatenated(parts: Sequence[Columns]) -> Columns:
    """The rows of all parts, with the columns that all of them have."""
    names = (name for name in parts[0] if all(name in part for part in parts))
    return {name: np.concatenate([part[name] for part in parts]) for name in names}


def _index(rows: ArrayLike) -> NDArray[Any]:
    array = np.asarray(rows)
    return array if array.size else array.astype(np.int64)
