"""Norms and sizes as papers write them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from advnoise.evaluation.report import Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SYMBOLS = {"linf": r"$L_\infty$", "l2": "$L_2$", "l1": "$L_1$", "l0": "$L_0$"}
_LEVELS = 255
_CHARACTERS = 40  # that fit between the first and last tick, at the default width


def threat_of(report: Report) -> tuple[str, float] | None:
    """The norm of the attack that a report is about, and the width of its pixels' range."""
    attack = report.provenance["attack"] or {}
    if "norm" not in attack:
        return None
    low, high = map(float, attack["bounds"])
    return attack["norm"], high - low


def amount(size: float, norm: str, width: float) -> str:
    """The size of a change, in pixel units."""
    if norm == "l0":
        return f"{size:.0f} pixel{'s' * (size != 1)}"
    return _in_levels(size) if norm == "linf" and width == 1 else _number(size)


def are_decimal(radii: Sequence[float]) -> bool:
    """MNIST's 0.3 stays as it is: nobody writes 76.5/255."""
    return np.allclose(radii, np.round(radii, 3), atol=1e-9)


def eps_axis(ax: "Axes", radii: Sequence[float], threat: tuple[str, float] | None) -> None:
    """Name the norm on the x axis, and write its ticks as the radii were given."""
    from matplotlib.ticker import MaxNLocator

    norm, width = threat or ("", 1)
    label = rf"Bound $\varepsilon$ in the {SYMBOLS[norm]} norm" if norm else r"Bound $\varepsilon$"
    ax.set_xlabel(label + ", pixels" * (norm == "l0"))
    levels = norm == "linf" and width == 1 and not are_decimal(radii)
    scale, ticks = _LEVELS if levels else 1, np.unique(radii)
    write = _in_levels if levels else _number
    lengths = np.array([len(write(tick)) + 1 for tick in ticks])
    if (np.diff(ticks) * _CHARACTERS < (lengths[1:] + lengths[:-1]) / 2 * np.ptp(ticks)).any():
        locator: Any = MaxNLocator(5, steps=[1, 2, 4, 5, 10], integer=levels or norm == "l0")
        even = locator.tick_values(scale * ticks[0], scale * ticks[-1]) / scale
        ticks = even[(even > ticks[0] - 1e-9) & (even < ticks[-1] + 1e-9)]
    ax.set_xticks(ticks, [*map(write, ticks)])


def _in_levels(size: float) -> str:
    return f"{_number(_LEVELS * size)}/{_LEVELS}" if size else "0"


def _number(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"
