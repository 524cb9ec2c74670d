"""Pictures of figures: accuracy against eps, the course of a fit, and the transfer matrix."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from advnoise.evaluation.report import Curve
from advnoise.plot.canvas import band, canvas, legend, literal, named
from advnoise.plot.units import eps_axis, threat_of
from advnoise.transfer import Matrix
from advnoise.universal.fitting import Epoch, Fit

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

History = Fit | Sequence[Epoch]

_DARK_TEXT_FROM = 55  # per cent, where viridis turns light


def accuracy(
    by_name: Curve | Mapping[str, Curve], *, k: int = 1, ax: "Axes | None" = None
) -> "Figure":
    """Robust accuracy against eps, with its 95 % interval.

    Args:
        by_name: What :func:`~advnoise.evaluate` gives for several ``eps``, or a dict of such
            curves by name. All are in one norm.
        k: Draw top-k accuracy.
        ax: The axes to draw on.

    Example:
        >>> attack, radii = advnoise.PGD(eps=4 / 255), [0, 2 / 255, 4 / 255]
        >>> figure = advnoise.plot.accuracy(advnoise.evaluate(model, loader, attack, eps=radii))
        >>> [tick.get_text() for tick in figure.axes[0].get_xticklabels()]
        ['0', '2/255', '4/255']
    """
    lines = named(by_name, isinstance(by_name, Curve), "a curve, from evaluate(..., eps=[...])")
    if not all(isinstance(curve, Curve) for curve in lines.values()):
        raise TypeError("Each line needs a curve: give evaluate a list as eps.")
    reports = [report for curve in lines.values() for report in curve.values()]
    for report in reports:
        _check_rated(k, report.error)
    threats = {*map(threat_of, reports)} - {None}
    if len(threats) > 1:
        raise ValueError("These curves differ in their norm or bounds, so they share no axis.")
    figure, (ax, *_) = canvas(ax, 1, 1, (4.6, 3.2))
    for curve in lines.values():
        rates = [report.robust_accuracy[k] for report in curve.values()]
        band(ax, list(curve), *(100 * np.array([(rate, *rate.interval) for rate in rates]).T))
    aimed = all(k in report.aimed for report in reports)
    label = f"Robust top-{k} accuracy, %" if aimed else f"Top-{k} accuracy (not aimed at), %"
    ax.set(ylabel=label, ylim=(0, 100))
    eps_axis(ax, [eps for curve in lines.values() for eps in curve], next(iter(threats), None))
    legend(ax, list(lines))
    return figure


def curves(
    histories: History | Mapping[str, History], *, axes: "Sequence[Axes] | None" = None
) -> "Figure":
    """The objective and validation errors by epoch: the mean over starts, and one deviation.

    Args:
        histories: A :class:`~advnoise.Fit` or its ``history``, or a dict of them by name.
        axes: One for the objective, and one for each k.

    Example:
        >>> recipe = advnoise.UniversalNoise(epochs=2, starts=2)
        >>> figure = advnoise.plot.curves(recipe.run(model, loader, validation_loader=loader))
    """
    given = named(histories, isinstance(histories, Fit | Sequence), "a Fit or its history")
    lines = {name: one.history if isinstance(one, Fit) else one for name, one in given.items()}
    if not all(lines.values()):
        raise ValueError("There is nothing to draw for a fit that finished no epoch.")
    ks = sorted({k for history in lines.values() for entry in history for k in entry.error})
    figure, axes = canvas(axes, 1 + len(ks), 1 + len(ks), (3.4, 3))
    for history in lines.values():
        epochs = np.array([entry.epoch for entry in history])
        values = np.array(
            [[e.objective, *(100 * e.error.get(k, np.nan) for k in ks)] for e in history]
        )
        x = sorted({*epochs.tolist()})
        for place, (ax, column) in enumerate(zip(axes, values.T, strict=False)):
            starts = [column[epochs == epoch] for epoch in x]
            mean, deviation = np.array([(one.mean(), one.std()) for one in starts]).T
            ends = np.array([mean - deviation, mean + deviation])
            band(ax, x, mean, *(ends.clip(0, 100) if place else ends))
    axes[0].set_ylabel("Objective on the fitting images")
    for ax, k in zip(axes[1:], ks, strict=False):
        ax.set(ylabel=f"Validation top-{k} error, %", ylim=(0, 100))
    for ax in axes[: 1 + len(ks)]:
        ax.set_xlabel("Epoch")
        ax.locator_params("x", integer=True, min_n_ticks=1)
    legend(axes[0], list(lines))
    return figure


def transfer(
    table: Matrix | Mapping[str, Matrix], *, k: int = 1, ax: "Axes | Sequence[Axes] | None" = None
) -> "Figure":
    """A transfer matrix as a heat map, with the random-noise and clean errors beneath it.

    Args:
        table: What :func:`~advnoise.transfer.matrix` gives, or a dict of them by name, which stand
            side by side on one scale.
        k: Draw top-k error.
        ax: The axes to draw on: one for each matrix.

    Example:
        >>> table = advnoise.transfer.matrix({"net": model}, loader, advnoise.FGSM(eps=0.01))
        >>> figure = advnoise.plot.transfer(table)
    """
    tables = named(table, isinstance(table, Matrix), "a transfer matrix")
    width = 2.8 + 0.7 * max(len(one.targets) for one in tables.values())
    height = 2.5 + 0.45 * max(len(one.sources) for one in tables.values())
    figure, axes = canvas(ax, len(tables), len(tables), (width, height))
    for place, (name, one) in zip(axes, tables.items(), strict=False):
        _heat_map(place, one, k)
        place.set_title(literal(name), fontsize=11)
    figure.colorbar(place.images[-1], ax=place, label=f"Top-{k} error, %")
    return figure


def _heat_map(ax: "Axes", table: Matrix, k: int) -> None:
    _check_rated(k, table.error)
    below = {"(random noise)": table.control_error[k]}
    if table.control[table.targets[0]].labelled:
        below["(clean)"] = table.clean_error[k]
    cells, rows = 100 * np.vstack([table.error[k], *below.values()]), [*table.sources, *below]
    ax.imshow(cells, "viridis", vmin=0, vmax=100, aspect="auto")
    for (row, column), value in np.ndenumerate(cells):
        colour = "k" if value > _DARK_TEXT_FROM else "w"
        ax.text(column, row, f"{value:.1f}", ha="center", va="center", color=colour)
    ax.axhline(len(table.sources) - 0.5, color="w", linewidth=3)
    ax.set_xticks(range(len(table.targets)), map(literal, table.targets), rotation=30, ha="right")
    ax.set_yticks(range(len(rows)), map(literal, rows))
    ax.set(xlabel="Scored on", ylabel="Made for")


def _check_rated(k: int, rated: Collection[int]) -> None:
    if k not in rated:
        raise ValueError(
            f"k={k} was not rated. Choose from {sorted(rated)}, or rate with topk={k}."
        )
