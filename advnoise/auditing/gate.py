"""Whether a figure is good enough to pass, for CI."""

from typing import Literal, NamedTuple

from advnoise.evaluation.report import Report
from advnoise.metrics import Rate
from advnoise.tables import Doubt, percent

_UNLABELLED = Doubt(
    "unlabelled",
    "The images have no labels, so the figure counts answers that stay the same, right or wrong. "
    "A model that always gave one answer would score 100 %.",
)


class Gate(NamedTuple):
    """A figure against the least that is required of it."""

    name: str
    rate: Rate
    least: float
    doubts: list[Doubt]

    @classmethod
    def of(cls, report: Report, least: float) -> "Gate":
        """On the share that is right both before and under the attack, at the smallest k."""
        k = report.topk[0]
        name = "Robust accuracy" if k in report.aimed else "Accuracy"
        name = name if report.labelled else "The share of unchanged answers"
        name += f" at top-{k}" * (k > 1)
        return cls(name, report.robust_accuracy[k], least, doubts_of(report))

    @property
    def outcome(self) -> Literal["passed", "below", "doubtful"]:
        return "below" if self.rate < self.least else "doubtful" if self.doubts else "passed"

    def __str__(self) -> str:
        figure = f"{self.name} is {percent(self.rate)} % ({self.rate.hits} of {self.rate.count})"
        required = f"the required {100 * self.least:g} %"
        codes = ", ".join(doubt.code for doubt in self.doubts)
        return {
            "passed": f"Passed. {figure}, which meets {required}.",
            "below": f"Failed. {figure}, below {required}.",
            "doubtful": f"Failed. {figure}, which would meet {required}, but is in doubt: {codes}.",
        }[self.outcome]


def doubts_of(report: Report) -> list[Doubt]:
    """What stands between a report and a claim about accuracy."""
    return report.doubts + [_UNLABELLED] * (not report.labelled)


def check_least(least: float | None) -> None:
    if least is not None and not 0 <= least <= 1:
        raise ValueError(f"fail_under is a fraction from 0 to 1, such as 0.5, not {least:g}.")
