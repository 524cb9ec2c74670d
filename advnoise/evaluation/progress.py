"""Progress bars for terminals and notebooks."""

import sys
from typing import Any

from advnoise.data.ranks import rank
from advnoise.evaluation.report import Report
from advnoise.tables import percent


def progress_bar(progress: bool | None, name: str, total: int | None, unit: str) -> Any:
    """A tqdm bar. By default it shows only where a person is watching, and on one rank."""
    from tqdm.auto import tqdm  # in a notebook, this import looks for widgets

    if progress is None:
        progress = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(desc=name, total=total, unit=unit, leave=False, disable=not progress or rank() > 0)


class RunningFigure:
    """Shows beside a bar how the rows so far have come out."""

    def __init__(self, bar: Any) -> None:
        self._bar, self._hits, self._count = bar, 0, 0

    def add(self, report: Report) -> None:
        if self._bar.disable:
            return
        k = report.topk[0]
        name, rate = f"error, top-{k}", report.error[k]
        if k in report.aimed:
            name, rate = f"robust accuracy, top-{k}", report.robust_accuracy[k]
        elif report.target_rate is not None:
            name, rate = "target rate", report.target_rate
        self._hits, self._count = self._hits + rate.hits, self._count + rate.count
        first = self._count == rate.count
        self._bar.set_postfix_str(f"{name}: {percent(self._hits / self._count)} %", refresh=first)
