"""Writing files so that a crash or a clash of names loses nothing."""

import errno
import json
import os
import tempfile
import unicodedata
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any


class DamagedError(ValueError):
    def __str__(self) -> str:
        return f"{self.args[0]} is damaged, or is another kind of file."


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """Remove what :func:`write_atomically` left under this folder when its process was killed."""
    for draft in folder.rglob(f".{'?' * 32}.part"):
        draft.unlink(missing_ok=True)


def read_versioned(path: Path, key: str, newest: int) -> dict[str, Any]:
    """A JSON object that has its format's version under ``key``."""
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        newer = stored[key] > newest
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DamagedError(path) from None
    if newer:
        raise ValueError(f"{path} was written by a newer advnoise. Upgrade to read it.")
    return stored


def check_writable(path: str | os.PathLike[str], *, folder: bool = False) -> None:
    """Refuse now a file, or a folder of files, that could not be written after the work.

    It tries, because permissions do not tell of a read-only or full disk. It leaves nothing behind.
    """
    target = Path(path).absolute()
    try:
        if not folder and target.is_dir():
            raise IsADirectoryError(errno.EISDIR, "It is a folder")
        places = [target, *target.parents] if folder else target.parents
        nearest = next(place for place in places if os.path.lexists(place))
        for name in target.relative_to(nearest).parts:
            with suppress(FileNotFoundError):
                (nearest / name).lstat()  # fails differently for a name that is too long
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(b"0")
    except OSError as error:
        message = f"{path} cannot be written: {error.strerror}. Choose another place."
        raise type(error)(message) from None


def collision_key(path: str | os.PathLike[str]) -> str:
    """The same for paths that macOS or Windows would take for one file."""
    return unicodedata.normalize("NFC", os.fspath(path)).casefold()
