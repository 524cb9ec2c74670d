"""Pictures fit for a paper. Each function returns a matplotlib figure."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from advnoise._helpers.extras import require
from advnoise._helpers.state import entry_point
from advnoise.backends.backend import Backend
from advnoise.evaluation.report import Curve
from advnoise.models.exported import static_batch_size
from advnoise.threat.pixels import Bounds, Normalization, PixelSpace
from advnoise.transfer import Matrix
from advnoise.universal.fitting import Epoch

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@entry_point
def panels(
    model: nn.Module,
    image: Tensor,
    adversarial: Tensor,
    *,
    bounds: Bounds = (0, 1),
    normalization: Normalization | None = None,
    axes: "Sequence[Axes] | None" = None,
) -> "Figure":
    """The original with its class, the noise around mid-grey, and the result with its class.

    Args:
        model: Gives the classes, by name if it has ``class_names``.
        image, adversarial: One image each, of shape (C, H, W).
        bounds, normalization: As for :class:`~advnoise.Attack`.
        axes: Three axes to draw on.

    Example:
        >>> adversarial = advnoise.fgsm(model, images, labels, eps=1 / 255)
        >>> advnoise.plot.panels(model, images[0], adversarial[0]).savefig(folder / "fgsm.png")
    """
    pair = torch.stack([_one(image), _one(adversarial)])
    space = PixelSpace(bounds, normalization)
    before, after = space.levels(space.points(pair)) / 255
    with Backend.borrow(model) as backend:
        confidences, classes = _logits(backend, pair.to(backend.device)).softmax(1).max(1)
        names = backend.class_names
    first, second = (
        f"{names[index].partition(',')[0] if names else f'class {index}'} ({100 * share:.0f} %)"
        for index, share in zip(classes.tolist(), confidences.tolist(), strict=True)
    )
    peak = (after - before).abs().max().item()
    figure, axes = _canvas(axes, 1, 3, (2.8, 3.3))
    _show(axes[0], before, f"Original\n{first}")
    _show(
        axes[1],
        _around_grey(after - before),
        f"Noise\nmagnified {0.5 / peak if peak else 1:.3g} times",
    )
    _show(axes[2], after, f"Adversarial, within {255 * peak:.3g}/255\n{second}")
    return figure


def noises(by_name: Mapping[str, Tensor], *, axes: "Sequence[Axes] | None" = None) -> "Figure":
    """A gallery of noises, each stretched to the full range around mid-grey.

    Example:
        >>> figure = advnoise.plot.noises({"first": noise, "second": -noise})
    """
    columns = min(len(by_name), 4) or 1
    figure, axes = _canvas(axes, math.ceil(len(by_name) / columns), columns, (2.4, 2.6))
    for ax in axes:
        ax.set_axis_off()
    for ax, (name, noise) in zip(axes, by_name.items(), strict=False):
        _show(ax, _around_grey(_one(noise)), name)
    return figure


def transfer(table: Matrix, *, k: int = 1, ax: "Axes | None" = None) -> "Figure":
    """A transfer matrix as a heat map, with the random-noise and clean errors beneath it.

    Example:
        >>> table = advnoise.transfer.matrix({"net": model}, loader, advnoise.FGSM(eps=0.01))
        >>> figure = advnoise.plot.transfer(table)
    """
    cells = 100 * np.vstack([table.error[k], table.control_error[k], table.clean_error[k]])
    rows = [*table.sources, "(random noise)", "(clean)"]
    size = (3.2 + 0.75 * len(table.targets), 1.6 + 0.45 * len(rows))
    figure, (ax,) = _canvas(ax and [ax], 1, 1, size)
    figure.colorbar(
        ax.imshow(cells, "viridis", vmin=0, vmax=100, aspect="auto"), label=f"Top-{k} error, %"
    )
    for (row, column), value in np.ndenumerate(cells):
        ax.text(
            column, row, f"{value:.1f}", ha="center", va="center", color="k" if value > 55 else "w"
        )
    ax.axhline(len(table.sources) - 0.5, color="w", linewidth=3)
    ax.set_xticks(range(len(table.targets)), map(_literal, table.targets), rotation=30, ha="right")
    ax.set_yticks(range(len(rows)), map(_literal, rows))
    ax.set(xlabel="Scored on", ylabel="Made for")
    return figure


def curves(
    histories: Mapping[str, Sequence[Epoch]], *, axes: "Sequence[Axes] | None" = None
) -> "Figure":
    """The objective and validation errors by epoch: the mean over starts, and one deviation.

    Args:
        histories: The ``Fit.history`` of each network, by name.
        axes: One for the objective, and one for each k.

    Example:
        >>> recipe = advnoise.UniversalNoise(epochs=2, starts=2)
        >>> fit = recipe.run(model, loader, validation_loader=loader)
        >>> figure = advnoise.plot.curves({"net": fit.history})
    """
    ks = sorted({k for history in histories.values() for entry in history for k in entry.error})
    figure, axes = _canvas(axes, 1, 1 + len(ks), (3.4, 3))
    for history in histories.values():
        epochs = sorted({entry.epoch for entry in history})
        values = np.array(
            [
                [
                    [e.objective, *(100 * e.error.get(k, np.nan) for k in ks)]
                    for e in history
                    if e.epoch == epoch
                ]
                for epoch in epochs
            ]
        )
        for ax, mean, deviation in zip(axes, values.mean(1).T, values.std(1).T, strict=True):
            _band(ax, epochs, mean, mean - deviation, mean + deviation)
    titles = ["Objective on the fitting images", *(f"Validation top-{k} error, %" for k in ks)]
    for ax, title in zip(axes, titles, strict=True):
        ax.set(xlabel="Epoch", ylabel=title)
        ax.locator_params("x", integer=True)
    _legend(axes[0], list(histories))
    return figure


def accuracy(
    by_name: Curve | Mapping[str, Curve], *, k: int = 1, ax: "Axes | None" = None
) -> "Figure":
    """Robust accuracy against eps with its 95 % interval, for one curve or several by name.

    Example:
        >>> curve = advnoise.evaluate(model, loader, advnoise.PGD(eps=0.1), eps=[0, 0.01, 0.02])
        >>> figure = advnoise.plot.accuracy(curve)
    """
    figure, (ax,) = _canvas(ax and [ax], 1, 1, (4.2, 3.2))
    curves = [by_name] if isinstance(by_name, Curve) else [*by_name.values()]
    aimed = all(k in report.aimed for curve in curves for report in curve.values())
    for curve in curves:
        rates = [report.robust_accuracy[k] for report in curve.values()]
        _band(ax, list(curve), *(100 * np.array([(rate, *rate.interval) for rate in rates]).T))
    label = f"Robust top-{k} accuracy, %" if aimed else f"Top-{k} accuracy (not aimed at), %"
    ax.set(xlabel="eps", ylabel=label, ylim=(-2, 102))
    if not isinstance(by_name, Curve):
        _legend(ax, list(by_name))
    return figure


def _logits(backend: Backend, images: Tensor) -> Tensor:
    if (size := static_batch_size(backend.model)) is None:
        return backend.logits(images)
    return torch.stack([backend.logits(torch.stack([image] * size))[0] for image in images])


def _canvas(
    axes: Any, rows: int, columns: int, size: tuple[float, float]
) -> tuple["Figure", list["Axes"]]:
    if axes is not None:
        given = list(np.ravel(axes))
        if len(given) < rows * columns - (columns - 1) * (rows > 1):
            raise ValueError(f"This picture needs {rows * columns} axes, not {len(given)}.")
        return given[0].figure, given
    pyplot = require("matplotlib.pyplot", "advnoise.plot")
    inches = size[0] * columns, size[1] * rows
    figure, grid = pyplot.subplots(
        rows, columns, figsize=inches, dpi=150, layout="compressed", squeeze=False
    )
    # Left open, it would show twice in a notebook, and pile up in a loop.
    pyplot.close(figure)
    return figure, list(grid.flat)


def _one(image: Tensor) -> Tensor:
    image = image[0] if image.ndim == 4 and len(image) == 1 else image
    if image.ndim != 3 or len(image) not in (1, 3):
        raise ValueError(f"Give one image of shape (1 or 3, H, W), not {tuple(image.shape)}.")
    return image.detach()


def _around_grey(noise: Tensor) -> Tensor:
    return 0.5 + 0.5 * noise.float() / noise.abs().max().float().clamp_min(1e-12)


def _show(ax: "Axes", image: Tensor, title: str) -> None:
    ax.imshow(image.cpu().float().expand(3, -1, -1).permute(1, 2, 0).clamp(0, 1).numpy())
    ax.set_title(_literal(title), fontsize=10)
    ax.set_axis_off()


def _band(ax: "Axes", x: Sequence[float], middle: Any, low: Any, high: Any) -> None:
    (line,) = ax.plot(x, middle, marker="o", markersize=3)
    ax.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.3)


def _legend(ax: "Axes", names: Sequence[str]) -> None:
    ax.legend(ax.lines[-len(names) :], map(_literal, names), frameon=False, fontsize=8)


def _literal(text: str) -> str:
    """matplotlib would read text between dollar signs as a formula."""
    return str(text).replace("$", r"\$")
