"""What an evaluation found: its rows, what puts them in doubt, and where they came from."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from advnoise.engine.diagnostics import Faults
from advnoise.evaluation import saving
from advnoise.evaluation.provenance import Provenance, headline, joined, treatment
from advnoise.evaluation.rows import Columns, Rows, concatenated
from advnoise.metrics import Rate
from advnoise.tables import Doubt, Table, Tabular, interval, percent, with_interval
from advnoise.threat.labels import check_k

DEFAULT_TOPK = (1, 5)
UNLABELLED = "There were no labels, so errors are counted against the model's own predictions."
UNATTACKED = "No attack ran, so these figures say nothing about robustness."

_FEWEST_TO_JUDGE = 8  # ours: fewer images say too little about a model's clean answers


def choose_topk(topk: int | Sequence[int] | None, classes: int) -> tuple[int, ...]:
    """The user's values of k, checked, or the defaults that this many classes allow."""
    if topk is None:
        return tuple(k for k in DEFAULT_TOPK if k < classes)
    chosen = (topk,) if isinstance(topk, int) else tuple(sorted({*map(operator.index, topk)}))
    if not chosen:
        raise ValueError("topk must name at least one k.")
    for k in chosen:
        check_k(k, classes)
    return chosen


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Report(Rows, Tabular):
    """The ratings of one model under one attack, counted from one row per image.

    Every rate is a :class:`~advnoise.metrics.Rate`, with ``.hits``, ``.count`` and a 95 %
    ``.interval``. Those that depend on k are dicts by k. ``first + second`` joins two reports
    of one model and attack. Two reports are equal if all their figures are.

    Example:
        >>> report = advnoise.evaluate(model, loader, advnoise.PGD(eps=0.1, seed=0))
        >>> report.count, report.clean_error[1], report.robust_accuracy[1].hits
        (16, 0.0, 0)
        >>> report.per_image["index"][:3].tolist(), report.provenance["attack"]["steps"]
        ([0, 1, 2], 10)
    """

    classes: int
    """The number of classes that compete."""
    provenance: Provenance
    """The model, attack, data, seed, versions, device and time, as a dict of plain values."""
    class_names: tuple[str, ...] | None = None
    """By label, if the model or the data set has them."""
    aimed: tuple[int, ...] = ()
    """Each k that an attack aimed at. Only these are printed or exported as robust accuracy."""
    randomised: bool = False
    needs_draws: bool = False

    def save(self, path: str | PathLike[str]) -> None:
        """Write the rows and the provenance as JSON, for :func:`advnoise.io.load_report`.

        Args:
            path: The file. An existing one is replaced, atomically.
        """
        saving.write_result(path, "report", self, report=encoded(self, path))

    def __add__(self, other: "Report") -> "Report":
        if not isinstance(other, Report):
            return NotImplemented
        total = together([self, other])
        mine, theirs = ((r.provenance["model"], treatment(r.provenance)) for r in (self, other))
        if mine != theirs:
            raise ValueError("These reports are of different models, attacks or noises.")
        total.per_image.pop("index", None)  # each counted in a loader of its own
        return replace(total, provenance=joined(self.provenance, other.provenance))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Report) and self._figures() == other._figures()

    @property
    def doubts(self) -> list[Doubt]:
        count = self.count
        found = {
            "zero_gradients": Faults(zero=self.zero_gradients).notes(count, False),
            "nonfinite_gradients": Faults(nonfinite=self.nonfinite_gradients).notes(count, False),
            "masked_gradients": Faults(masked=self.masked_gradients).notes(count, False),
            "randomised": Faults().notes(count, self.randomised, self.needs_draws),
        }
        if self.nan_outputs:
            found["nan_outputs"] = [
                f"The model returned NaN for {self.nan_outputs} images, counted as errors."
            ]
        k = self.topk[0]
        chance, accuracy = k / self.classes, 1 - self.clean_error[k]
        luck = chance + 0.01 + 2 * math.sqrt(chance * (1 - chance) / max(count, 1))
        if self.labelled and count >= _FEWEST_TO_JUDGE and accuracy <= luck < 1:
            found["chance_accuracy"] = [
                f"Clean top-{k} accuracy is {percent(accuracy)} %, about chance level. The likely "
                "cause is wrong preprocessing, or labels in another order than the model's."
            ]
        answers, labels = (self.per_image.get(name, ()) for name in ("clean_prediction", "label"))
        if count >= _FEWEST_TO_JUDGE and len(np.unique(answers)) == 1 < len(np.unique(labels)):
            found["one_answer"] = [
                "The model gives one answer for all clean images. It is right only because that "
                "class is common, and robust only because it ignores what it sees."
            ]
        return [Doubt(code, note) for code, notes in found.items() for note in notes]

    @property
    def notes(self) -> list[str]:
        unattacked = self.provenance["attack"] is None
        return self.warnings + [UNLABELLED] * (not self.labelled) + [UNATTACKED] * unattacked

    def records(self) -> list[dict[str, Any]]:
        return [
            {"rating": name, "k": k, "rate": float(rate), "hits": rate.hits, "count": rate.count}
            | dict(zip(("low", "high"), rate.interval, strict=True))
            for name, k, rate in self._rates()
        ]

    def tables(self) -> list[Table]:
        rows = [
            [
                name.replace("_", " ") + (f", top-{k}" if k else ""),
                percent(rate),
                interval(rate),
                f"{rate.hits} of {rate.count}",
            ]
            for name, k, rate in self._rates()
        ]
        title = f"{headline(self.provenance)}: {self.count} images"
        tables = [Table(title, ["", "%", "95 % interval", "images"], rows)]
        if self.survivors:
            stages = [[name, str(count)] for name, count in self.survivors]
            tables.append(Table("Images still robust", ["after", "images"], stages))
        return tables

    def _rates(self) -> Iterator[tuple[str, int | None, Rate]]:
        names = ["clean_error", "error", "robust_accuracy", "success_rate"]
        for name in names[0 if self.labelled else 1 :]:
            for k, rate in getattr(self, name).items():
                if name != "robust_accuracy" or k in self.aimed:
                    yield name, k, rate
        yield "fooling_rate", None, self.fooling_rate
        if self.target_rate is not None:
            yield "target_rate", None, self.target_rate

    def _figures(self) -> list[Any]:
        rates = [(name, k, rate.hits, rate.count) for name, k, rate in self._rates()]
        faults = self.zero_gradients, self.nonfinite_gradients, self.masked_gradients
        return [rates, faults, self.survivors, self.nan_outputs, self.classes, self.randomised]


class Curve(Tabular, Mapping[float, Report]):
    """One :class:`Report` for each eps, in rising order.

    Example:
        >>> curve = advnoise.evaluate(model, loader, advnoise.FMN(steps=10), eps=[0, 50])
        >>> {eps: report.robust_accuracy[1] for eps, report in curve.items()}
        {0.0: 1.0, 50.0: 0.0}
    """

    def __init__(self, reports: Mapping[float, Report]) -> None:
        self._reports = dict(reports)

    def __getitem__(self, eps: float) -> Report:
        return self._reports[eps]

    def __iter__(self) -> Iterator[float]:
        return iter(self._reports)

    def __len__(self) -> int:
        return len(self._reports)

    @property
    def provenance(self) -> Provenance:
        """As a report's, with a list as ``eps``."""
        each = [report.provenance for report in self.values()]
        return {**each[0], "eps": [one["eps"] for one in each]}

    def save(self, path: str | PathLike[str]) -> None:
        """Write every report to one JSON file, for :func:`advnoise.io.load_report`.

        Args:
            path: The file. An existing one is replaced, atomically.
        """
        saving.write_result(path, "curve", self, reports=[encoded(r, path) for r in self.values()])

    @property
    def doubts(self) -> list[Doubt]:
        return list(dict.fromkeys(doubt for report in self.values() for doubt in report.doubts))

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for report in self.values() for note in report.notes))

    def records(self) -> list[dict[str, Any]]:
        return [{"eps": eps} | row for eps, report in self.items() for row in report.records()]

    def tables(self) -> list[Table]:
        first = next(iter(self.values()))
        ks = [k for k in first.topk if k in first.aimed]
        name, columns = "Robust accuracy", [f"top-{k}" for k in ks]
        rates = [[report.robust_accuracy[k] for k in ks] for report in self.values()]
        if not ks:
            name, columns = "Error", [f"top-{k}" for k in first.topk]
            rates = [[*report.error.values()] for report in self.values()]
        if first.target_rate is not None:
            name, columns = f"{name} and target rate", [*columns, "target"]
            for row, report in zip(rates, self.values(), strict=True):
                row.append(report.target_rate)  # type: ignore[arg-type]
        rows = [
            [f"{eps:.4g}", *map(with_interval, row)] for eps, row in zip(self, rates, strict=True)
        ]
        title = f"{name} in % on {first.count} images, with 95 % intervals"
        title = f"{headline(self.provenance)}, {first.provenance['norm']}. {title}"
        return [Table(title, ["eps", *columns], rows)]


def with_columns(report: Report, columns: Columns) -> Report:
    return replace(report, per_image=report.per_image | columns)


def together(parts: Sequence[Report]) -> Report:
    """One report with the rows of all, and the provenance of the first."""
    if len({(r.classes, r.labelled, r.topk, "target" in r.per_image) for r in parts}) > 1:
        raise ValueError("These reports differ in their classes, labels, k or target.")
    columns = concatenated([part.per_image for part in parts])
    # A part with no image left to attack goes through no stage.
    stages = max((part.stages for part in parts), key=len) if "stage" in columns else ()
    return replace(
        parts[0],
        per_image=columns,
        stages=stages,
        aimed=tuple(k for k in parts[0].aimed if all(k in part.aimed for part in parts)),
        randomised=any(part.randomised for part in parts),
    )


def encoded(report: Report, file: str | PathLike[str]) -> dict[str, Any]:
    """A report as plain values, to be written to this file."""
    return vars(report) | {"per_image": saving.encoded(report.per_image, file)}


def decoded(content: dict[str, Any], file: Path) -> Report:
    values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in content.items()}
    return Report(saving.decoded(values.pop("per_image"), file), **values)
