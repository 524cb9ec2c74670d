"""What an audit found."""

from dataclasses import dataclass
from os import PathLike
from typing import Any

from advnoise.attacks.auto_attack import AutoAttack
from advnoise.attacks.base import Attack
from advnoise.attacks.worst_case import WorstCase
from advnoise.auditing.gate import Gate, doubts_of
from advnoise.auditing.noise import NoiseTrial
from advnoise.evaluation import saving
from advnoise.evaluation.report import Curve, Report, encoded
from advnoise.metrics import Rate
from advnoise.plot.units import amount, are_decimal
from advnoise.tables import Doubt, Table, Tabular, with_interval

_WEAK_ATTACK = (
    "The attack was {}, not the whole of WorstCase or AutoAttack. A stronger one may break more "
    "images, so the figure may overrate the model."
)


@dataclass(frozen=True, repr=False, kw_only=True)
class Audit(Tabular):
    """What :func:`audit` found, and wrote to its page."""

    name: str
    attack: Attack
    curve: Curve
    """A report for each bound from zero to ``eps``. Below ``eps``, short runs attacked."""
    examples: Report | None
    """The failures that the page shows, with their :meth:`~Report.images`. None if none failed."""
    universal: NoiseTrial | str
    """The ``noise`` and its random ``control`` with their ``report`` and ``control_report``, or
    the reason why none was fitted."""
    available: int
    """The images in the data set, of which the audit may have had a sample."""
    fail_under: float | None
    command: str

    @property
    def report(self) -> Report:
        """The rows at ``eps``, which the verdict is counted from."""
        return self.curve[self.attack.eps]

    @property
    def robust_accuracy(self) -> Rate:
        """The verdict's figure, at top-1."""
        return self.report.robust_accuracy[1]

    @property
    def gate(self) -> Gate | None:
        if self.fail_under is None:
            return None
        return Gate.of(self.report, self.fail_under)._replace(doubts=self.doubts)

    @property
    def passed(self) -> bool:
        """Whether nothing is in doubt, and the figure reaches ``fail_under`` if that was given."""
        return not self.doubts if self.gate is None else self.gate.outcome == "passed"

    @property
    def doubts(self) -> list[Doubt]:
        attack = self.attack
        whole = isinstance(attack, AutoAttack) or (
            isinstance(attack, WorstCase) and attack.effort >= 1
        )
        # No attack could take the figure below zero.
        weak = not whole and self.robust_accuracy > 0
        doubt = Doubt("weak_attack", _WEAK_ATTACK.format(attack.name))
        return doubts_of(self.report) + [doubt] * weak

    @property
    def notes(self) -> list[str]:
        skipped = isinstance(self.universal, str)
        return self.warnings + [f"No universal noise was tried: {self.universal}."] * skipped

    @property
    def noise_reports(self) -> dict[str, Report]:
        if isinstance(trial := self.universal, str):
            return {}
        return {"random noise": trial.control_report, "universal noise": trial.report}

    def size(self, distance: float) -> str:
        """A distance in the way that eps was written, such as 4/255 or 0.3."""
        if self.attack.norm == "linf" and are_decimal([self.attack.eps]):
            return f"{distance:.3g}"
        return amount(distance, self.attack.norm, self.attack.space.width)

    def records(self) -> list[dict[str, Any]]:
        eps = self.attack.eps
        return [{"change": "attack"} | row for row in self.curve.records()] + [
            {"change": name, "eps": eps} | row
            for name, report in self.noise_reports.items()
            for row in report.records()
        ]

    def tables(self) -> list[Table]:
        def row(name: str, report: Report) -> list[str]:
            rate = report.robust_accuracy[1]
            return [name, with_interval(rate), f"{rate.hits} of {rate.count}"]

        rows = [row(f"short runs at {self.size(eps)}", one) for eps, one in self.curve.items()]
        rows[0][0], rows[-1][0] = "none", f"{self.attack.name} at {self.size(self.attack.eps)}"
        rows += [row(name, report) for name, report in self.noise_reports.items()]
        what = "Accuracy" if self.report.labelled else "Unchanged answers"
        title = f"{self.name}, {self.attack.norm}. {what} in %, with 95 % intervals"
        return [Table(title, ["change", "top-1", "images"], rows)]

    def summary(self) -> dict[str, Any]:
        verdict = {
            "eps": self.attack.eps,
            "norm": self.attack.norm,
            "robust_accuracy": float(self.robust_accuracy),
            "fail_under": self.fail_under,
            "passed": self.passed,
        }
        return {"verdict": verdict, "command": self.command} | super().summary()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the summary and all rows as JSON. It loads as the :attr:`curve`."""
        reports = [encoded(report, path) for report in self.curve.values()]
        noises = {name: encoded(report, path) for name, report in self.noise_reports.items()}
        saving.write_result(path, "curve", self, reports=reports, noise_reports=noises)
