"""Checks of settings, made when an object is built so that a mistake shows at once."""

import math
from collections.abc import Collection
from dataclasses import replace
from numbers import Integral
from typing import Any


def with_settings[T](original: T, **settings: Any) -> T:
    """A copy of a frozen dataclass, with those of ``settings`` that are not None."""
    given = {name: value for name, value in settings.items() if value is not None}
    return replace(original, **given) if given else original  # type: ignore[type-var]


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_count(name: str, value: int | None, least: int = 1) -> None:
    if value is not None and not (isinstance(value, Integral) and int(value) >= least):
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def check_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"{name} must be a finite number above zero, not {value!r}.")
