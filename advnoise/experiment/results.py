"""The study's findings, as the paper's tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from advnoise import transfer
from advnoise.experiment.published import published_error
from advnoise.tables import Doubt, Table, Tabular, percent
from advnoise.transfer.matrices import CONTROL
from advnoise.universal.fitting import Epoch


@dataclass(frozen=True, repr=False)
class Study(Tabular):
    """What :func:`study` found. It prints as the paper's Tables 1 to 3."""

    matrix: transfer.Matrix
    """The errors on the test images, and the noises."""
    histories: dict[str, list[Epoch]]
    """The data of Figure 1."""
    older_noises: Sequence[str] = ()
    """The networks whose noises come from a study of format 1."""

    @property
    def notes(self) -> list[str]:
        quoted = any(published_error(None, name) for name in self.matrix.targets)
        paper = "In brackets: the paper's figures, on 45,000 ImageNet images."
        older = (
            f"An earlier advnoise fitted the noise for {', '.join(self.older_noises)}. It enlarged "
            "the fitting images by a seventh, and recorded only a sample of them. Choose a new "
            "folder to fit again."
        )
        return self.matrix.notes + quoted * [paper] + bool(self.older_noises) * [older]

    @property
    def doubts(self) -> list[Doubt]:
        return self.matrix.doubts

    def records(self) -> list[dict[str, Any]]:
        return self.matrix.records()

    def tables(self) -> list[Table]:
        names, reports = self.matrix.targets, self.matrix.reports
        first = self.matrix.control[names[0]]

        def cell(source: str | None, target: str, ks: Sequence[int]) -> str:
            own = (
                reports[source][target].error if source else self.matrix.control[target].clean_error
            )
            text, paper = " / ".join(percent(own[k]) for k in ks), published_error(source, target)
            return text + (f" ({' / '.join(str(paper[k]) for k in ks)})" if paper else "")

        ks = first.topk
        clean = [[f"top-{k}", *(cell(None, name, [k]) for name in names)] for k in ks]
        attacked = [[f"top-{k}", *(cell(name, name, [k]) for name in names)] for k in ks]
        crossed = [[source, *(cell(source, name, ks) for name in names)] for source in names]
        control = (map(percent, report.error.values()) for report in self.matrix.control.values())
        crossed.append([CONTROL, *map(" / ".join, control)])
        ratings = " / ".join(f"top-{k}" for k in ks)
        return [
            Table(f"Table 1. Clean error in % on {first.count} images", ["", *names], clean),
            Table("Table 2. Error in % under each network's own noise", ["", *names], attacked),
            Table(f"Table 3. Error in % ({ratings})", ["source \\ target", *names], crossed),
        ]
