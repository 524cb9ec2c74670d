"""The file format of results: JSON, with each column as a list."""

import json
import os
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from advnoise._helpers.files import write_atomically
from advnoise.evaluation.rows import FAULTS, Columns
from advnoise.tables import Tabular

FORMAT_KEY, REPORT_FORMAT = "advnoise_format", 1
WRITTEN_FILES = ("kept_file", "saved_file")
"""These columns are stored relative to the file, so that a run's folder may move."""

_DTYPES = (
    dict.fromkeys(("file", "stage", *WRITTEN_FILES), "object")
    | dict.fromkeys(("robust", *FAULTS), "bool")
    | {"distance": "float64"}
)


def write(path: str | PathLike[str], content: dict[str, Any]) -> None:
    text = json.dumps({FORMAT_KEY: REPORT_FORMAT} | content, separators=(",", ":"))
    write_atomically(path, text.encode())


def write_result(path: str | PathLike[str], kind: str, result: Tabular, **content: Any) -> None:
    """The summary is for people and other programs. Loading counts everything from the rows."""
    write(path, {"kind": kind, "summary": result.summary(), **content})


def encoded(columns: Columns, file: str | PathLike[str]) -> dict[str, list[Any]]:
    def relative(path: str) -> str:
        with suppress(ValueError):  # it is on another drive
            return Path(os.path.relpath(path, Path(file).absolute().parent)).as_posix()
        return path

    return _with_paths({name: column.tolist() for name, column in columns.items()}, relative)


def decoded(lists: dict[str, list[Any]], file: Path) -> Columns:
    lists = _with_paths(lists, lambda path: os.path.abspath(file.parent / path))
    columns = {name: np.array(one, _DTYPES.get(name, "int64")) for name, one in lists.items()}
    if {column.shape for column in columns.values()} != {(len(columns["robust"]),)}:
        raise ValueError("The columns differ in length.")
    return columns


def _with_paths(lists: dict[str, list[Any]], change: Any) -> dict[str, list[Any]]:
    changed = dict(lists)
    for name in lists.keys() & set(WRITTEN_FILES):
        paths = {path: change(path) for path in set(lists[name])}
        changed[name] = [paths[path] for path in lists[name]]
    return changed
