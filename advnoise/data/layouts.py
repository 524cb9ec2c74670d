"""Where a folder keeps its images, its label file and its class folders."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from pathlib import Path

from advnoise.data.classes import Classes
from advnoise.data.imagenet import wordnet_id
from advnoise.data.images import is_image
from advnoise.data.label_files import FileNames, lists_labels

_SPLITS = ("val", "valid", "validation", "test", "testing", "train", "training")  # best first
_SPLIT_WORD = re.compile(f"(?<![a-z])({'|'.join(_SPLITS)})(?![a-z])")
_KAGGLE = Path("ILSVRC", "Data", "CLS-LOC")  # from its label files down to its splits
_IMAGES = "images"  # NIPS 2017 and Tiny-ImageNet keep theirs in a folder of this name
_EXPORT = [_IMAGES, "pictures"]  # what attack_folder writes
_SEVERITIES = {"1", "2", "3", "4", "5"}  # ImageNet-C: corruption/severity/class/image
_CSV_SUFFIXES = (".csv", ".tsv")
_PLACEHOLDER_LABELS = ("test.txt", "sample_submission.csv")  # Caffe's and Kaggle's
_ATTACK_TARGETS = "target_class.csv"  # NIPS 2017 puts it among the images
_SYSTEM_FILES = ("__MACOSX", "@eaDir", "Thumbs.db")
_BACKUP_ENDINGS = ("~", ".bak", ".part", ".tmp", "_original")
_CLASS_NAMES = "the class names (class_names=, or --classes)"


def split(root: Path) -> Path:
    """The split to score on, if the folder holds splits, and otherwise the folder."""
    root = root / _KAGGLE if (root / _KAGGLE).is_dir() else root
    folders = [path.name for path in _entries(root) if path.is_dir()]
    if folders == _EXPORT or (len(folders) == 1 and folders[0].lower() in _SPLITS):
        return root / folders[0]
    families = _split_families(folders)
    if len(families) > 1:
        first, second = (family[0] for family in families[:2])
        raise ValueError(f"{root} has several sets of splits. Give one folder: {first}, {second}.")
    return root / families[0][0] if families else root


def image_files(root: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    found = []
    for folder, folders, names in os.walk(root, onerror=fail, followlinks=True):
        here = Path(folder)
        ancestors = {parent.resolve() for parent in (here, *here.parents)}
        folders[:] = [
            f for f in folders if not _is_stray(f) and (here / f).resolve() not in ancestors
        ]
        files = (here / name for name in names if not name.endswith(_BACKUP_ENDINGS))
        found += [file for file in files if not _is_stray(file.name) and is_image(file)]
    return sorted(found)


def label_file(root: Path, paths: Sequence[Path]) -> Path | None:
    """The file that labels these images: in their folder, or else beside it."""
    tables = _tables(root)
    sheets = [table for table in tables if table.suffix.lower() in _CSV_SUFFIXES]
    found = [table for table in sheets if "label" in table.stem.lower()]
    # Beside class folders, a table is the labels only if its name says so.
    if not found and not all(_folders(root, paths)):
        names = FileNames(root, paths)
        found = [table for table in tables if lists_labels(table, names)]
        # A lone CSV file among the images is meant as their labels, so its faults are named.
        found = found or (sheets if paths[0].parent == root else [])
        found = found or [table for table in _tables_beside(root) if lists_labels(table, names)]
    elif not found and len({path.parent for path in paths}) == 1:
        names = FileNames(root, paths)  # the one folder may be no class, whatever its name
        found = [table for table in tables if lists_labels(table, names, headed=True)]
    if len(found) > 1:
        raise ValueError(
            f"{root} has several label files, such as {found[0].name} and {found[1].name}. "
            "Name the right one (labels=, or --labels)."
        )
    return found[0] if found else None


def folder_labels(root: Path, paths: Sequence[Path], classes: Classes) -> list[int] | None:
    """Each image's class by the folder that it lies in, if there are class folders."""
    folders = _folders(root, paths)
    if not any(folders):
        return None
    if not all(folders):
        loose = paths[folders.index(())]
        raise ValueError(f"{loose} lies outside the class folders. Move it into one, or away.")
    depth = _class_depth(root, set(folders), classes)
    names = {parts[depth] for parts in folders}
    if classes.names is None and _IMAGES in map(str.lower, names):
        raise ValueError(
            f"{root} has other pictures beside '{_IMAGES}', which is hardly a class. Give that "
            f"folder, or {_CLASS_NAMES}."
        )
    indices = classes.of_folders(names)
    return [indices[parts[depth]] for parts in folders]


def listed_wordnet_ids(root: Path) -> list[str]:
    """The classes in Tiny-ImageNet's ``wnids.txt``, which lies above ``val/images``."""
    folder = root.resolve()
    while folder.name.lower() in (_IMAGES, *_SPLITS) and not (folder / "wnids.txt").is_file():
        folder = folder.parent
    listing = folder / "wnids.txt"
    return listing.read_text("utf-8-sig").split() if listing.is_file() else []


def _split_families(folders: Iterable[str]) -> list[list[str]]:
    """Folders whose names differ only in the split, as ``seg_test`` and ``seg_train``. Best first.

    One such name by itself is a class: CIFAR-100 has a "train".
    """
    families = defaultdict(list)
    for name in folders:
        if word := _SPLIT_WORD.search(name.lower()):
            rest = word.string[: word.start()], word.string[word.end() :]
            families[rest].append((_SPLITS.index(word[0]), name))
    return [[name for _, name in sorted(one)] for one in families.values() if len(one) > 1]


def _class_depth(root: Path, folders: set[tuple[str, ...]], classes: Classes) -> int:
    """Which level of nested folders names the classes."""
    levels = [set(level) for level in zip(*folders, strict=False)]
    if len(levels) == 1:
        return 0
    below_severities = (
        depth
        for depth, (outer, inner) in enumerate(pairwise(levels), 1)
        if outer <= _SEVERITIES and all(map(wordnet_id, inner))
    )
    one_per_output = [0] if classes.names is None and len(levels[0]) == classes.count else []
    named = [depth for depth, level in enumerate(levels) if classes.are_named_by(level)]
    depth = next(chain(below_severities, one_per_output, named), 0)
    repeated = len({parts[:2] for parts in folders}) > len(levels[1]) > 1
    if depth == 0 and 0 not in named and levels[0] <= _SEVERITIES and repeated:
        raise ValueError(
            f"The numbered folders in {root} may be severities or classes. Give one severity's "
            f"folder, or {_CLASS_NAMES}."
        )
    # As with clean/cat, clean/dog, foggy/cat and foggy/dog for a model with two outputs.
    rivalled = repeated and len(levels[1]) == classes.count
    if depth == 0 and one_per_output and rivalled and not all(map(str.isdecimal, levels[0])):
        raise ValueError(
            f"The classes may be the folders in {root}, or the folders in those. Give one of the "
            f"former, or {_CLASS_NAMES}."
        )
    if any(map(_split_families, levels[: depth + 1])):
        raise ValueError(f"{root} has several splits further down. Give the folder of one.")
    return depth


def _folders(root: Path, paths: Sequence[Path]) -> list[tuple[str, ...]]:
    """The folders between the root and each image, less an ``images`` that holds them all."""
    folders = [path.parts[len(root.parts) : -1] for path in paths]
    wrapped = all(parts and parts[0].lower() == _IMAGES for parts in folders)
    return [parts[1:] for parts in folders] if wrapped else folders


def _tables(folder: Path) -> list[Path]:
    suffixes = (*_CSV_SUFFIXES, ".txt")
    tables = [path for path in _entries(folder) if path.suffix.lower() in suffixes]
    return [path for path in tables if path.is_file() and path.name != _ATTACK_TARGETS]


def _tables_beside(root: Path) -> list[Path]:
    """For ``val/``: val.txt, LOC_val_solution.csv and the like. For ``images/``: any table."""
    folder = Path(os.path.abspath(root))
    words = set(_SPLIT_WORD.findall(folder.name.lower()))
    above = (
        folder.parents[len(_KAGGLE.parts)] if folder.parent.match(str(_KAGGLE)) else folder.parent
    )
    if not (words or folder.name.lower() == _IMAGES) or not os.access(above, os.R_OK):
        return []
    tables = [t for t in _tables(above) if t.name not in _PLACEHOLDER_LABELS]
    return [t for t in tables if words <= set(_SPLIT_WORD.findall(t.stem.lower()))]


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not _is_stray(path.name))


def _is_stray(name: str) -> bool:
    return name.startswith((".", "~$")) or name in _SYSTEM_FILES
