"""Each argument is explained once in the source, and ``help`` shows it wherever it is taken."""

import inspect
import re
from collections.abc import Callable
from typing import Any

_ARGS = re.compile(r"^Args:\n((?:\n*    .*\n)+)", re.MULTILINE)
_ENTRY = re.compile(r"^    (\w[\w, ]*):.*\n(?:\n*     .*\n)*", re.MULTILINE)
_AFTER_ARGS = re.compile(r"^(?=Returns:|Raises:|Example:)|\Z", re.MULTILINE)


def explained(documented: object) -> dict[str, str]:
    """The entries under ``Args:``, by name. Several names may share one."""
    section = _ARGS.search(_text(documented))
    entries = _ENTRY.finditer(section[1]) if section else ()
    return {name: entry[0] for entry in entries for name in entry[1].split(", ")}


def inherit_arguments(cls: type) -> None:
    """Add the entries of the class's bases, unless it has an ``__init__`` of its own."""
    if "__init__" not in vars(cls):
        _write(cls, _merged(*reversed(cls.__mro__)))


def spell_out(function: Callable[..., Any], build: Callable[..., Any], *others: object) -> None:
    """Put the arguments of ``build`` in the place of ``**settings``, in signature and docstring.

    The docstrings of ``others`` explain those of the function's own arguments that its own omits.
    """
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    settings = inspect.signature(build).parameters.values()
    parameters = own + [one for one in settings if one.name not in signature.parameters]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]

    entries = _merged(*others, build, function)
    _write(function, {one.name: entries[one.name] for one in parameters if one.name in entries})


def _merged(*documented: object) -> dict[str, str]:
    return {name: entry for one in documented for name, entry in explained(one).items()}


def _text(documented: object) -> str:
    return inspect.cleandoc(documented.__doc__ or "") + "\n"


def _write(documented: object, entries: dict[str, str]) -> None:
    if not (documented.__doc__ and entries):
        return
    before, after = _AFTER_ARGS.split(_ARGS.sub("", _text(documented)), maxsplit=1)
    section = "".join(dict.fromkeys(entries.values()))
    documented.__doc__ = f"{before.rstrip()}\n\nArgs:\n{section}\n{after}".rstrip()
