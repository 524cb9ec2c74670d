"""What the page counts from the rows, beyond a report's own rates."""

import math
from typing import NamedTuple

import numpy as np

from advnoise.evaluation.report import Report
from advnoise.metrics import Rate


class Standing(NamedTuple):
    """How some images fared: those of one class, or all."""

    clean: Rate
    robust: Rate
    halved_at: float
    """A change that broke half of those that were right. Infinite if none did; 0 if none was."""

    @classmethod
    def of(cls, report: Report) -> "Standing":
        clean = clean_accuracy(report)
        distances = [0, *report.failures().per_image["distance"].tolist()]
        half = math.ceil(clean.hits / 2)
        halved_at = distances[half] if half < len(distances) else math.inf
        return cls(clean, report.robust_accuracy[1], halved_at)

    @property
    def strength(self) -> tuple[float, ...]:
        """An order that still tells classes apart when all of them have fallen to zero."""
        # Equal changes differ by rounding.
        return self.robust, float(f"{self.halved_at:.3g}"), self.clean, -self.clean.count


def clean_accuracy(report: Report) -> Rate:
    return Rate(report.count - report.clean_error[1].hits, report.count)


def by_class(report: Report) -> list[tuple[int, Standing]]:
    """Each label's standing, the weakest first."""
    standings = ((label, Standing.of(rows)) for label, rows in report.by_class().items())
    return sorted(standings, key=lambda entry: entry[1].strength)


def copies(report: Report) -> int:
    """The images that have the very pixels of an earlier one."""
    return report.count - len(np.unique(report.per_image["fingerprint"]))
