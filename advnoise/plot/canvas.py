"""What all pictures share: the figure, the lines and the text."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from advnoise._helpers.extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours without yellow, which colour-blind readers tell apart. The numbers of
# markers and dashes share no factor, so that 55 lines differ even in grey.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^DvPX*<>h"
_DASHES = ("-", "--", "-.", ":", (0, (6, 1.5, 1, 1.5, 1, 1.5)))
_MOST_MARKERS = 12


def named(items: Any, single: bool, what: str) -> dict[str, Any]:
    """A dict by name as it is, and a single item under the empty name."""
    if single:
        return {"": items}
    if not isinstance(items, Mapping):
        raise TypeError(f"Give {what}, or a dict of them by name, not a {type(items).__name__}.")
    if not items:
        raise ValueError(f"There is nothing to draw. Give {what}.")
    return {str(name): item for name, item in items.items()}


def canvas(
    axes: Any, count: int, columns: int, size: tuple[float, float]
) -> tuple["Figure", list["Axes"]]:
    """The caller's axes, or ``count`` new ones in rows, each of ``size`` inches."""
    if axes is not None:
        given = list(np.ravel(axes))
        if len(given) < count:
            raise ValueError(f"This picture needs {count} axes, not {len(given)}.")
        return given[0].figure, given
    pyplot = require("matplotlib.pyplot", "advnoise.plot")
    rows = -(-count // columns)
    inches = size[0] * columns, size[1] * rows
    figure, grid = pyplot.subplots(
        rows, columns, figsize=inches, dpi=150, layout="compressed", squeeze=False
    )
    figure.get_layout_engine().set(w_pad=0.08)  # inches. By default a last 16/255 meets the edge
    # Left open, it would show twice in a notebook, and pile up in a loop.
    pyplot.close(figure)
    return figure, list(grid.flat)


def band(ax: "Axes", x: Sequence[float], middle: Any, low: Any, high: Any) -> None:
    """A line in the next style, with its range shaded."""
    place = len(ax.lines)
    colour = _COLOURS[place % len(_COLOURS)]
    (line,) = ax.plot(x, middle, color=colour, linestyle=_DASHES[place % len(_DASHES)])
    line.set(marker=_MARKERS[place % len(_MARKERS)], markersize=4.5, linewidth=1.4)
    # Unclipped, a marker at 0 or 100 % shows whole.
    line.set(markevery=-(-len(x) // _MOST_MARKERS), clip_on=False, zorder=3, in_layout=False)
    ax.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.3)


def legend(ax: "Axes", names: Sequence[str]) -> None:
    """Name the last lines, unless there is one without a name."""
    if any(names):
        lines = ax.lines[-len(names) :]
        ax.legend(lines, map(literal, names), frameon=False, fontsize=8, handlelength=3.5)


def literal(text: object) -> str:
    """matplotlib would read text between dollar signs as a formula."""
    return str(text).replace("$", r"\$")
