"""Reports of the same images side by side, with a paired test."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from advnoise.evaluation.provenance import headline, treatment
from advnoise.evaluation.report import UNLABELLED, Report
from advnoise.evaluation.rows import always_right
from advnoise.metrics import Rate
from advnoise.tables import Doubt, Table, Tabular, with_interval

Flags = NDArray[np.bool_]

_OTHER_PIXELS = "The reports are of the same files, but the pixels that were read from them differ."


class PairedTest(NamedTuple):
    """The exact McNemar test of two reports on one rating."""

    rating: str
    first: str
    second: str
    difference: float
    """The second's rate less the first's."""
    only_first: int
    """The images that the first has right and the second has not."""
    only_second: int
    p_value: float
    """Two-sided: the chance of so uneven a split of those images, if neither report were better."""
    p_holm: float
    """The same after Holm's correction for all pairs that are tested on this rating."""


@dataclass(frozen=True, repr=False)
class Comparison(Tabular):
    """What :func:`compare` found."""

    reports: dict[str, Report]
    k: int
    rates: dict[str, dict[str, Rate]]
    """By rating, then by name."""
    tests: list[PairedTest]
    """One for each rating and pair of reports."""
    same_pixels: bool = True
    """If not, the reports were paired by their files."""

    @property
    def doubts(self) -> list[Doubt]:
        named = self.reports.items()
        return [Doubt(code, f"{name}: {note}") for name, r in named for code, note in r.doubts]

    @property
    def notes(self) -> list[str]:
        first, *others = self.reports.values()
        notes = self.warnings + [UNLABELLED] * (not first.labelled)
        if any(treatment(one.provenance) != treatment(first.provenance) for one in others):
            each = (f"{name} is {headline(r.provenance)}" for name, r in self.reports.items())
            notes.append(f"The attacks or their settings differ: {'; '.join(each)}.")
        return notes + [_OTHER_PIXELS] * (not self.same_pixels)

    def records(self) -> list[dict[str, Any]]:
        return [
            test._asdict()
            | {"k": self.k, "count": self.reports[test.first].count}
            | {"first_rate": float(self.rates[test.rating][test.first])}
            | {"second_rate": float(self.rates[test.rating][test.second])}
            for test in self.tests
        ]

    def tables(self) -> list[Table]:
        count, several = next(iter(self.reports.values())).count, len(self.reports) > 2
        ratings = [rating.replace("_", " ") for rating in self.rates]
        rates = [
            [str(name), *(with_interval(by_name[name]) for by_name in self.rates.values())]
            for name in self.reports
        ]
        tests = [
            [
                *(test.rating.replace("_", " "), str(test.first), str(test.second)),
                *(f"{100 * test.difference:+.1f}", str(test.only_first), str(test.only_second)),
                *(f"{p:.2g}" if p else "<1e-300" for p in [test.p_value] + [test.p_holm] * several),
            ]
            for test in self.tests
        ]
        columns = ["", "first", "second", "points gained", "only first", "only second", "p"]
        title = f"Top-{self.k} accuracy in % on the same {count} images, with 95 % intervals"
        return [
            Table(title, ["", *ratings], rates),
            Table("Exact McNemar tests", columns + ["p, Holm"] * several, tests),
        ]


def compare(reports: Mapping[str, Report], *, k: int | None = None) -> Comparison:
    """Set models, checkpoints or attacks side by side, and test each pair on the same images.

    Overlapping intervals hide real differences, because both reports had the same hard images.
    McNemar's test looks only at the images on which two reports disagree.

    Args:
        reports: Two or more, by name. Their rows are paired by pixels or else by files, in any
            order. From a curve, give ``curve[eps]``.
        k: The top-k accuracy to compare. By default, the smallest k that all reports have.

    Raises:
        ValueError: If the reports are not of the same images and labels.

    Example:
        >>> weak, strong = (advnoise.evaluate(model, loader, advnoise.BIM(eps=e)) for e in (0, 0.1))
        >>> test = advnoise.compare({"weak": weak, "strong": strong}).tests[-1]
        >>> test.rating, test.difference, test.only_first, test.p_value == 2 / 2**16
        ('robust_accuracy', -1.0, 16, True)
    """
    if not isinstance(reports, Mapping) or len(reports) < 2:
        raise ValueError("reports must be a dict from names to reports, with at least two.")
    for name, report in reports.items():
        if not isinstance(report, Report):
            raise TypeError(
                f"{name!r} is a {type(report).__name__}, not a Report. Of a curve, give curve[eps]."
            )
    shared = sorted(set.intersection(*(set(report.topk) for report in reports.values())))
    if not shared or k not in (None, *shared):
        each = {name: report.topk for name, report in reports.items()}
        raise ValueError(f"Every report must rate the k that is compared, but they rate {each}.")
    k = shared[0] if k is None else k
    by_pixels = _paired(reports, "fingerprint")
    if (paired := by_pixels or _paired(reports, "file")) is None:
        counts = {name: report.count for name, report in reports.items()}
        raise ValueError(
            f"The reports are not of the same images and labels (their counts are {counts}). "
            "Evaluate each model on one loader, with no random augmentation."
        )
    right = _right(paired, k)
    rates = {rating: {n: Rate.of(one) for n, one in by.items()} for rating, by in right.items()}
    tests = [test for rating, flags in right.items() for test in _tests(rating, flags)]
    return Comparison(dict(reports), k, rates, tests, by_pixels is not None)


def _paired(reports: Mapping[str, Report], key: str) -> dict[str, Report] | None:
    """The reports with the same image in each row, if this column shows them to hold the same."""
    paired, first = {}, None
    for name, report in reports.items():
        if key not in report.per_image:
            return None
        keys = [report.per_image[one] for one in ("label", key) if one in report.per_image]
        order = np.lexsort(keys)
        keys = [column[order] for column in keys]
        first = first or keys
        if len(keys) != len(first) or not all(map(np.array_equal, keys, first)):
            return None
        paired[name] = report.select(order)
    return paired


def _right(reports: dict[str, Report], k: int) -> dict[str, dict[str, Flags]]:
    """Which images each report has right, for each rating that they allow."""
    columns = {name: report.per_image for name, report in reports.items()}
    right = {}
    if all(report.labelled for report in reports.values()):
        right["clean_accuracy"] = {name: one["clean_rank"] < k for name, one in columns.items()}
    if all(k in report.aimed for report in reports.values()):
        right["robust_accuracy"] = {name: always_right(one, k) for name, one in columns.items()}
    elif any(report.provenance["attack"] for report in reports.values()):
        right["attacked_accuracy"] = {name: one["rank"] < k for name, one in columns.items()}
    if not right:
        raise ValueError("With neither labels nor an attack, the reports have nothing to compare.")
    return right


def _tests(rating: str, right: dict[str, Flags]) -> list[PairedTest]:
    from scipy.stats import binomtest  # it takes half a second to import

    tests = []
    for (first, one), (second, other) in combinations(right.items(), 2):
        lost, gained = int((one & ~other).sum()), int((other & ~one).sum())
        p = float(binomtest(gained, lost + gained).pvalue) if lost + gained else 1.0
        tests.append(
            PairedTest(rating, first, second, (gained - lost) / len(one), lost, gained, p, p)
        )
    # Holm (1979): the smallest p counts once for each test, the next once less, and so on.
    holm = 0.0
    for place, row in enumerate(np.argsort([test.p_value for test in tests], kind="stable")):
        holm = max(holm, min((len(tests) - place) * tests[row].p_value, 1.0))
        tests[row] = tests[row]._replace(p_holm=holm)
    return tests
