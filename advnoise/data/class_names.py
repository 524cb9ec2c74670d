"""Finding a class by a name as people spell it."""

import csv
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from advnoise.data.imagenet import wordnet_id

# ImageNet calls two classes "crane" and two "maillot". torchvision renames one of each, but a
# folder with the bare name may still hold either.
_RENAMED_BY_TORCHVISION = {"crane bird": "crane", "maillot tank suit": "maillot"}
_NUMBER = re.compile(r"\d+([.,]0+)?|\d(\.\d+)?[eE]\+\d\d")


class ClassNames:
    """A table of a model's names, built once so that each look-up takes constant time.

    Args:
        class_names: One per output. Commas separate synonyms, of which the first is the main one.
        given: All the names that a data set uses. They settle a name that several classes share.
    """

    def __init__(self, class_names: Sequence[str], given: Iterable[str] = ()) -> None:
        self._class_names = class_names
        self._main: dict[str, set[int]] = defaultdict(set)
        self._synonyms: dict[str, set[int]] = defaultdict(set)
        self._cased: dict[str, set[int]] = defaultdict(set)
        for index, entry in enumerate(map(str, class_names)):
            first, *others = map(_spelling, entry.split(","))
            if synset := wordnet_id(first):  # as in synset_words.txt: "n01440764 tench"
                first = first.removeprefix(synset).strip() or synset
            main = (_spelling(entry), _RENAMED_BY_TORCHVISION.get(first, first))
            others.append(plain_number(entry))  # a spreadsheet turns the class "007" into 7
            for table, words in ((self._main, main), (self._synonyms, others)):
                for word in words:
                    table[word.casefold()].add(index)
                    self._cased[word].add(index)
        known = {_spelling(name): found for name in given if (found := self.matches(name))}
        self._taken = {min(found) for found in known.values() if len(found) == 1}
        self._case_is_kept = all(spelling in self._cased for spelling in known)

    def matches(self, name: str) -> set[int]:
        """Every class that the name may mean."""
        key = _spelling(name).casefold()
        return self._main.get(key) or self._synonyms.get(key, set())

    def index(self, name: str) -> int:
        """The one class that the name means."""
        found = self.matches(name)
        if not found:
            close = get_close_matches(_spelling(name).casefold(), self._main | self._synonyms)
            hint = f" Did you mean {close}?" if close else ""
            raise ValueError(f"No class is named {name!r}.{hint}")
        # "Cardigan" is the dog and "cardigan" the garment, unless the data set changes case.
        same_case = found & self._cased.get(_spelling(name), set()) if self._case_is_kept else found
        for narrowed in (found, same_case, found - self._taken):
            if len(narrowed) == 1:
                return min(narrowed)
        choices = " and ".join(f"{i} ({self._class_names[i]})" for i in sorted(found))
        raise ValueError(f"{name!r} names the classes {choices}. Give one of these indices.")


def in_output_order(class_names: Any) -> list[str]:
    """Names from a sequence, from ``id2label`` or from ``class_to_idx``."""
    if isinstance(class_names, str | Path | Set):
        raise TypeError(
            f"class_names must list a name for each output in order, not be a "
            f"{type(class_names).__name__}."
        )
    if isinstance(class_names, Mapping):
        inverted = {index: name for name, index in class_names.items() if isinstance(index, int)}
        by_index = {str(index): name for index, name in (inverted or class_names).items()}
        if by_index.keys() != set(map(str, range(len(class_names)))):
            raise ValueError("class_names must give one name to each index from 0.")
        class_names = [by_index[str(index)] for index in range(len(by_index))]
    return list(map(str, class_names))


def read_class_names(path: Path) -> list[str]:
    """A text or CSV file with a line for each output, or a JSON list or dict."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text in UTF-8. Save it as such.") from None
    if path.suffix.lower() == ".json":
        return in_output_order(json.loads("\n".join(lines)))
    if path.suffix.lower() == ".csv":  # a spreadsheet adds quotes and empty cells
        lines = [",".join(filter(str.strip, row)) for row in csv.reader(lines)]
    if not (names := [" ".join(line.split()) for line in lines if line.strip()]):
        raise ValueError(f"{path} holds no class names.")
    return names


def plain_number(label: str) -> str:
    """A label, with a whole number as a spreadsheet writes it (2.0, 2,0, 2.00E+00) made plain."""
    if _NUMBER.fullmatch(label) and (number := float(label.replace(",", "."))).is_integer():
        return str(int(number))
    return label


def _spelling(name: str) -> str:
    # macOS stores accents apart from their letters (NFD).
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").replace(",", " ").split())
