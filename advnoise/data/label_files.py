"""Files of labels, as data sets publish them and as spreadsheets and people save them."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from advnoise._helpers.files import write_atomically
from advnoise.data.classes import Classes
from advnoise.data.imagenet import wordnet_id
from advnoise.data.images import image_suffixes

Rows = list[tuple[int, list[str]]]  # each with its line number

# Headings, in order of preference and without case or punctuation.
_INDEX_COLUMN = "classindex"
_LABEL_COLUMNS = (
    *("label", "labels", "truelabel", "labelid", "class", "classid", _INDEX_COLUMN, "classname"),
    *("category", "synset", "wnid", "predictionstring", "target"),
)
_FILE_COLUMN = re.compile(r"(file|image|img)(name|id|path)?|path")
_ROW_NUMBER_COLUMN = re.compile(r"(unnamed\d+)?")  # as pandas and R write it, and read it back
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]000")  # or a whole number with three decimals
_SAMPLE_LINES = 100  # enough to get past any title
# Caffe's lists put a space before the label, and do not quote spaces within either.
_NAME_AND_LABEL = re.compile(r"(.+?\.[a-zA-Z]\w{1,3})\s+(.+)")


class FileNames:
    """The ways in which a table may name a folder's images: by path, name or stem."""

    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self.root = root
        self._files: dict[str, list[Path]] = {}
        exact: dict[str, list[Path]] = {}
        parent = os.path.basename(os.path.abspath(root))
        for file in files:
            relative = "/".join(file.parts[len(root.parts) :])
            exact.setdefault(_key(relative), []).append(file)
            for key in set(map(_key, (f"{parent}/{relative}", str(file), file.name, file.stem))):
                self._files.setdefault(key, []).append(file)
        self._files |= exact

    def find(self, cell: str) -> list[Path]:
        found = self._files.get(_key(cell), [])
        if len(found) > 1:  # on Linux, A.png may lie beside a.png
            cased = [file for file in found if cell.endswith((file.name, file.stem))]
            return cased if len({file.parent for file in found}) == len(cased) == 1 else found
        return found

    def resembles(self, cell: str) -> bool:
        """Whether a cell names an image, present or not."""
        return bool(self.find(cell)) or _has_image_suffix(cell)


def read_labels(table: Path, root: Path, files: Sequence[Path], classes: Classes) -> list[int]:
    """One class per file."""
    names = FileNames(root, files)
    rows = _rows(table, names)
    header, body, file_column, label_column = _columns(table, rows, names)
    given = {row[label_column] for _, row in body}
    index_of = _lookup(header, label_column, given, classes)
    three_decimals = len(given) > 1 and all(one.endswith((".000", ",000")) for one in given)
    labels: dict[Path, int] = {}
    for line, row in body:
        name, label = row[file_column], row[label_column]
        try:
            found = names.find(name)
            if len(found) != 1:
                raise ValueError(f"{name!r} names {len(found) or 'no'} images in {root}.")
            if not label:
                raise ValueError(f"{name} has no label.")
            if _THOUSANDS.fullmatch(label) and not three_decimals:
                raise ValueError(
                    f"{label!r} may be {label[:-4]} or {label[:-4]}000. Write it in digits alone."
                )
            if labels.setdefault(found[0], index := index_of(label)) != index:
                raise ValueError(f"{name} is listed twice, with different labels.")
        except ValueError as error:
            raise ValueError(f"{table}, line {line}: {error}") from None
    if missing := [file for file in files if file not in labels]:
        raise ValueError(
            f"{table} has no row for {len(missing)} of the images, such as {missing[0]}."
        )
    return [labels[file] for file in files]


def write_labels(
    table: Path, names: Sequence[str], labels: Sequence[int], class_names: Sequence[str] | None
) -> None:
    """Write indices so that :func:`read_labels` gives them back."""
    numbered = any(str(name).isdecimal() for name in class_names or ())
    text = io.StringIO()
    writer = csv.writer(text)
    # Under "label", a number that is some class's name would be read as that class.
    writer.writerow(("file", "class_index" if numbered else "label"))
    # The leading ./ keeps a spreadsheet from running a file name as a formula.
    writer.writerows(zip((f"./{_escaped(name)}" for name in names), labels, strict=True))
    write_atomically(table, text.getvalue().encode())


def lists_labels(table: Path, names: FileNames, headed: bool = False) -> bool:
    """Whether a table's first lines label these images. ``headed`` asks more of a CSV file."""
    is_text = table.suffix.lower() == ".txt"
    try:
        rows = _rows(table, names, _SAMPLE_LINES)
    except ValueError:
        return False
    if not any(names.find(cell) for _, row in rows for cell in row):
        return False
    if any(_heading(cell) in _LABEL_COLUMNS for _, row in rows for cell in row if len(row) > 1):
        return True
    if is_text:  # a numbered list of classes would match images that are named by number
        return any(len(row) > 1 and "." in row[0] and names.find(row[0]) for _, row in rows)
    return not headed and all(len(row) <= 2 for _, row in rows) and len(rows[-1][1]) == 2


def _rows(table: Path, names: FileNames, limit: int | None = None) -> Rows:
    def split(lines: list[str], mark: str) -> Rows:
        reader = csv.reader(lines, delimiter=mark, skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        for _, row in rows if mark == " " else ():
            if match := _NAME_AND_LABEL.fullmatch(" ".join(row).strip()):
                row[:] = match.groups()
        return [(line, row) for line, row in rows if any(row)]

    def fit(mark: str) -> tuple[int, int]:
        parted = [row for _, row in split(lines[:_SAMPLE_LINES], mark) if len(row) > 1]
        naming = sum(any(map(names.find, row)) for row in parted)
        return naming, 0 if mark == " " else len(parted)  # titles and names have spaces too

    try:
        with table.open(encoding="utf-8-sig", newline="") as file:
            lines = list(islice(file, limit))
        return split(lines, max("\t;, ", key=fit))
    except (UnicodeDecodeError, csv.Error):
        raise ValueError(f"{table} is not CSV text in UTF-8. Save it as 'CSV UTF-8'.") from None


def _columns(table: Path, rows: Rows, names: FileNames) -> tuple[list[str], Rows, int, int]:
    """The headings (none, if no row heads the labels), the data, and its file and label columns."""
    naming = (i for i, (_, row) in enumerate(rows) if any(map(names.resembles, row)))
    if (first := next(naming, None)) is None:
        raise ValueError(f"No row of {table} names an image in {names.root}.")
    width = max(len(row) for _, row in rows)
    rows = [(line, row + [""] * (width - len(row))) for line, row in rows]
    # A heading such as "label" may be the stem of an image, and a class may be called "target".
    lowest = first - any(map(_has_image_suffix, rows[first][1]))
    above = [(i, list(map(_heading, rows[i][1]))) for i in reversed(range(lowest + 1))]
    last, header = next(((i, h) for i, h in above if set(h) & set(_LABEL_COLUMNS)), (first - 1, []))
    body = rows[last + 1 :]
    columns = enumerate(zip(*(row for _, row in body), strict=True))
    filled = {column: cells for column, cells in columns if any(cells)}

    if header:
        label = next(header.index(name) for name in _LABEL_COLUMNS if name in header)
        filled.pop(label, None)
        return header, body, _file_column(table, header, filled, names), label
    # Headings of the user's own stand above every column, but for pandas' row numbers.
    if first and len(filled) > 1 and all(rows[first - 1][1][c] for c in filled if c):
        header = list(map(_heading, rows[first - 1][1]))
    files = _file_column(table, header, filled, names)
    others = [c for c in filled if c != files and not _numbers_the_rows(header, c, filled[c])]
    if len(others) > 1:  # Tiny-ImageNet has no headings, and a box after each WordNet id
        others = [column for column in others if all(map(wordnet_id, filled[column]))]
    if len(others) != 1:
        raise ValueError(f"{table} needs a column of file names, and one headed 'label'.")
    return [], body, files, others[0]


def _numbers_the_rows(header: list[str], column: int, cells: tuple[str, ...]) -> bool:
    if header:
        return bool(_ROW_NUMBER_COLUMN.fullmatch(header[column]))
    counts = (tuple(map(str, range(start, start + len(cells)))) for start in (0, 1))
    return column == 0 and cells in counts


def _file_column(
    table: Path, header: list[str], columns: dict[int, tuple[str, ...]], names: FileNames
) -> int:
    spelt = {
        column: {cell for cell in cells if not cell.isdecimal() and names.resembles(cell)}
        for column, cells in columns.items()
    }
    found = {column: len(set(filter(names.find, cells))) for column, cells in columns.items()}
    if candidates := [column for column in columns if spelt[column]]:
        return max(candidates, key=lambda column: found[column])
    if not header:
        return max(columns, key=lambda column: found[column])
    # Images that are named by number match row numbers and other counts just as well.
    candidates = [c for c in columns if _FILE_COLUMN.fullmatch(header[c])] or [
        c for c in columns if not _ROW_NUMBER_COLUMN.fullmatch(header[c])
    ]
    most = max((found[column] for column in candidates), default=0)
    rivals = {columns[c]: c for c in candidates if 2 * found[c] > most}
    if len(rivals) != 1:
        raise ValueError(
            f"It is unclear which column of {table} names the images, and which only numbers the "
            "rows. Head the right one 'file'."
        )
    return next(iter(rivals.values()))


def _lookup(
    header: list[str], column: int, labels: set[str], classes: Classes
) -> Callable[[str], int]:
    heading = header[column] if header else None
    numbers = all(label[:1].isdecimal() for label in labels if label)
    if heading == _INDEX_COLUMN and numbers:
        return classes.numbered
    # NIPS 2017 follows TensorFlow's Inception, whose output 0 is the background.
    if heading == "truelabel" and "imageid" in header and numbers and classes.are_imagenet:
        return partial(classes.numbered, first=1)
    return classes.lookup(labels)


def _has_image_suffix(cell: str) -> bool:
    return os.path.splitext(cell)[1].lower() in image_suffixes()


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _escaped(name: str) -> str:
    """A file's name, with any bytes that are not UTF-8 spelt out."""
    return name.encode(errors="backslashreplace").decode()


def _key(name: str) -> str:
    path = unicodedata.normalize("NFC", _escaped(name)).replace("\\", "/")
    return path.removeprefix("./").casefold()
