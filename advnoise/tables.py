"""Showing and exporting results. Users' names stay text in every format."""

import csv
import html
import io
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, NamedTuple

from tabulate import LATEX_ESCAPE_RULES, tabulate

from advnoise._helpers.files import write_atomically
from advnoise.metrics import Rate

# A row that starts with [ or * would be read as an argument of the line break before it.
_LATEX = str.maketrans(
    LATEX_ESCAPE_RULES | {"|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)
# What CommonMark and GitHub read as markup, mathematics or the start of a link.
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~$#@]|:(?=\S)|(?<=www)\.")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class Doubt(NamedTuple):
    """A reason not to trust a figure."""

    code: str
    """For programs. :doc:`/reports` lists them."""
    message: str


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def render(self, style: str) -> str:
        alignment = ["left", *["right"] * (len(self.header) - 1)]
        return tabulate(self.rows, self.header, style, disable_numparse=True, colalign=alignment)

    def escaped(self, escape: Callable[[str], str]) -> "Table":
        rows = [[*map(escape, row)] for row in self.rows]
        return Table(escape(self.title), [*map(escape, self.header)], rows)


class Tabular(ABC):
    """A result that prints as tables, in terminals and notebooks, and exports its figures."""

    @abstractmethod
    def tables(self) -> list[Table]:
        """What is printed, with rates as percentages."""

    @abstractmethod
    def records(self) -> list[dict[str, Any]]:
        """Flat rows for ``pandas.DataFrame``, with rates as fractions."""

    @property
    @abstractmethod
    def notes(self) -> list[str]:
        """What a reader must know before trusting the figures."""

    @property
    def doubts(self) -> list[Doubt]:
        """The notes that put a figure in doubt, each with a code. Empty if nothing does."""
        return []

    @property
    def warnings(self) -> list[str]:
        """The messages of the :attr:`doubts`."""
        return [doubt.message for doubt in self.doubts]

    def __repr__(self) -> str:
        parts = [f"{table.title}\n{table.render('simple')}" for table in self.tables()]
        return "\n\n".join([*parts, *(f"Note: {note}" for note in self.notes)])

    def _repr_html_(self) -> str:
        parts = [f"<p><b>{html.escape(t.title)}</b></p>{t.render('html')}" for t in self.tables()]
        return "".join([*parts, *(f"<p>Note: {html.escape(note)}</p>" for note in self.notes)])

    def to_json(self, path: str | PathLike[str] | None = None) -> str:
        """The :meth:`summary` as JSON, also written to ``path`` if given."""
        return _save(json.dumps(self.summary(), indent=2), path)

    def summary(self) -> dict[str, Any]:
        """The records, notes and doubts as plain values. What is not finite is None."""
        records = [{key: _defined(value) for key, value in row.items()} for row in self.records()]
        doubts = [doubt._asdict() for doubt in self.doubts]
        return {"records": records, "notes": self.notes, "doubts": doubts}

    def to_csv(self, path: str | PathLike[str] | None = None) -> str:
        """The records as CSV, also written to ``path`` if given."""
        records, text = self.records(), io.StringIO()
        columns = list(dict.fromkeys(key for row in records for key in row))
        writer = csv.DictWriter(text, columns)
        writer.writeheader()
        writer.writerows({key: _inert(value) for key, value in row.items()} for row in records)
        return _save(text.getvalue(), path)

    def to_markdown(self, path: str | PathLike[str] | None = None) -> str:
        """The printed tables and notes as Markdown, also written to ``path`` if given."""
        tables = (table.escaped(_markdown) for table in self.tables())
        parts = [f"**{table.title}**\n\n{table.render('pipe')}" for table in tables]
        notes = (f"Note: {_markdown(note)}" for note in self.notes)
        return _save("\n\n".join([*parts, *notes]) + "\n", path)

    def to_latex(self, path: str | PathLike[str] | None = None) -> str:
        """The printed tables for LaTeX with ``booktabs``, also written to ``path`` if given.

        The notes stand under the first table, so that they are not lost on the way to a paper.
        """
        first, *others = self.tables()
        parts = [_latex_table(first, self.notes), *(_latex_table(one, []) for one in others)]
        return _save("\n".join(parts), path)


def percent(rate: float) -> str:
    if math.isnan(rate):
        return "-"
    # Rounding must not turn "nearly all" into "all".
    return f"{100 * rate:.1f}" if rate in (0, 1) or 0.0005 <= rate < 0.9995 else f"{100 * rate:.3f}"


def with_interval(rate: Rate) -> str:
    return f"{percent(rate)} ({interval(rate)})"


def interval(rate: Rate) -> str:
    return "{:.1f} to {:.1f}".format(*(100 * end for end in rate.interval))


def _markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", _CONTROL.sub(" ", text)).strip()


def _latex(text: str) -> str:
    return _CONTROL.sub(" ", text).translate(_LATEX)


def _latex_table(table: Table, notes: Sequence[str]) -> str:
    title, header, rows = table.escaped(_latex)
    head, *body = (" & ".join(row) + r" \\" for row in (header, *rows))
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{title}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
        *(rf"\par\smallskip{{\footnotesize Note: {_latex(note)}\par}}" for note in notes),
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _defined(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else _defined(value)


def _save(text: str, path: str | PathLike[str] | None) -> str:
    if path is not None:
        write_atomically(path, text.encode())
    return text
