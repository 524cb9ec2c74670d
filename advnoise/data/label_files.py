"""Reading a CSV file of labels, as spreadsheets and people save it."""

import csv
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

_LABEL_COLUMNS = (
    *("label", "labels", "truelabel", "labelid", "class", "classid", "classindex", "classname"),
    *("category", "synset", "wnid", "predictionstring", "target"),
)


def read_labels(
    table: Path, root: Path, files: Sequence[Path], index_of: Callable[[str], int]
) -> list[int]:
    """One class per file. The table names each file by its path under ``root``, name or stem."""
    rows, matches = _rows(table), _spellings(root, files)
    suffixes = tuple({file.suffix.casefold() for file in files})
    naming = (any(_key(c) in matches or _key(c).endswith(suffixes) for c in row) for _, row in rows)
    first = next((index for index, names_a_file in enumerate(naming) if names_a_file), None)
    if first is None:
        raise ValueError(f"No row of {table} names an image in {root}.")
    file_column, label_column, start = _columns(table, rows, first, matches)

    labels: dict[Path, int] = {}
    for line, row in rows[start:]:
        name, label = (
            row[column] if column < len(row) else "" for column in (file_column, label_column)
        )
        try:
            found = matches.get(_key(name), [])
            if len(found) != 1:
                raise ValueError(f"{name!r} names {len(found) or 'no'} images in {root}.")
            if not label:
                raise ValueError(f"{name} has no label.")
            if labels.setdefault(found[0], index_of(label)) != index_of(label):
                raise ValueError(f"{name} is listed twice, with different labels.")
        except ValueError as error:
            raise ValueError(f"{table}, line {line}: {error}") from None
    if missing := [file for file in files if file not in labels]:
        raise ValueError(
            f"{table} has no row for {len(missing)} of the images, such as {missing[0]}."
        )
    return [labels[file] for file in files]


def _rows(table: Path) -> list[tuple[int, list[str]]]:
    def read(lines: list[str], mark: str) -> list[tuple[int, list[str]]]:
        rows = enumerate(csv.reader(lines, delimiter=mark, skipinitialspace=True), 1)
        return [
            (line, [cell.strip() for cell in row]) for line, row in rows if "".join(row).strip()
        ]

    try:
        lines = table.read_text("utf-8-sig").splitlines()
        readings = [read(lines, mark) for mark in "\t;,"]
    except (UnicodeDecodeError, csv.Error):
        raise ValueError(f"{table} is not CSV text in UTF-8. Save it as 'CSV UTF-8'.") from None
    return max(readings, key=lambda rows: sum(len(row) > 1 for _, row in rows))


def _columns(
    table: Path, rows: list[tuple[int, list[str]]], first: int, matches: dict[str, list[Path]]
) -> tuple[int, int, int]:
    """The file column, the label column, and the first row of data."""
    body = [row for _, row in rows[first:]]
    filled = sorted({column for row in body for column, cell in enumerate(row) if cell})

    def likeness_to_files(column: int) -> tuple[int, bool]:
        # Files named by number also match labels and row numbers, but those have no suffix.
        cells = {row[column] for row in body if column < len(row)}
        named = [cell for cell in cells if _key(cell) in matches]
        return len(named), any("." in cell for cell in named)

    files = max(filled, key=likeness_to_files)
    for index in reversed(range(first + 1)):
        header = [re.sub(r"[\W_]", "", cell.casefold()) for cell in rows[index][1]]
        for name in _LABEL_COLUMNS:
            if name in header and header.index(name) != files:
                return files, header.index(name), index + 1
    if len(filled) != 2:
        raise ValueError(f"{table} needs a column of file names, and one headed 'label'.")
    return files, sum(filled) - files, first


def _spellings(root: Path, files: Sequence[Path]) -> dict[str, list[Path]]:
    matches: dict[str, list[Path]] = {}
    for file in files:
        relative = file.relative_to(root)
        for spelling in {
            _key(str(p)) for p in (relative, root.name / relative, file, file.name, file.stem)
        }:
            matches.setdefault(spelling, []).append(file)
    return matches


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./").casefold()
