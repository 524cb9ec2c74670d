"""Pictures of images: before and after an attack, and noises."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from advnoise._helpers.settings import check_choice
from advnoise._helpers.state import entry_point
from advnoise.backends.backend import Backend
from advnoise.models.exported import static_batch_size
from advnoise.models.function import Model
from advnoise.models.normalization import normalization_of
from advnoise.plot.canvas import canvas, literal, named
from advnoise.plot.units import SYMBOLS, amount
from advnoise.threat.labels import Labels, as_labels, check_class
from advnoise.threat.norms import NORMS, NormName
from advnoise.threat.pixels import Bounds, Normalization, PixelSpace

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_NOISES_A_ROW = 4
_LONGEST_NAME = 24  # characters, which fit above a panel beside a confidence


@entry_point
def panels(
    model: Model,
    image: Tensor,
    adversarial: Tensor | Mapping[str, Tensor],
    labels: Labels | None = None,
    *,
    norm: NormName = "linf",
    bounds: Bounds = (0, 1),
    normalization: Normalization | None = None,
    axes: "Sequence[Axes] | None" = None,
) -> "Figure":
    """A row for each image: the original, the noise with its scale, and the result.

    The model's class stands above the original and the result, and the true one below.

    Args:
        model: Gives the classes, by name if it has ``class_names``.
        image: One image, (C, H, W), or several, (N, C, H, W).
        adversarial: The same after an attack, or a dict by name for several attacks side by side.
        labels: The true class of each image.
        norm: The norm in which the size of each change is stated.
        bounds: The range of the pixels.
        normalization: ``(mean, std)``, if the images are normalised and the model does not say so.
        axes: The axes to draw on, row by row: one for the original, and two for each attack.

    Example:
        >>> adversarial = advnoise.fgsm(model, images, labels, eps=1 / 255)
        >>> advnoise.plot.panels(model, images, adversarial, labels).savefig(folder / "fgsm.png")
    """
    check_choice("norm", norm, NORMS)
    space = PixelSpace(bounds, normalization_of(model, given=normalization))
    space.check_finite("A picture")
    attacks = named(adversarial, isinstance(adversarial, Tensor), "the adversarial images")
    batches = [_batch(one) for one in (image, *attacks.values())]
    if len(shapes := {tuple(one.shape) for one in batches}) > 1:
        raise ValueError(f"The originals and the adversarial images differ in shape: {shapes}.")
    originals, *results = (space.points(one).cpu() for one in batches)
    with Backend.borrow(model, needs_scores=False) as backend:
        logits = [_logits(backend, one.to(backend.device)) for one in batches]
        clean, *attacked = (_verdicts(backend, one) for one in logits)
        truths = None if labels is None else _true_classes(backend, labels, logits[0])

    columns = 1 + 2 * len(attacks)
    figure, axes = canvas(axes, len(originals) * columns, columns, (2.7, 3.4))
    places = iter(axes)
    for row, original in enumerate(originals):
        first = next(places)
        _show(first, space.levels(original) / 255, f"Original\n{clean[row]}")
        if truths is not None:
            first.set_xlabel(literal(f"True class: {truths[row]}"), fontsize=10)
        for name, result, verdicts in zip(attacks, results, attacked, strict=True):
            change, ax = result[row] - original, next(places)
            _show_noise(ax, change, f"Noise of {name}" if name else "Noise", space)
            ax = next(places)
            _show(ax, space.levels(result[row]) / 255, f"{name or 'Adversarial'}\n{verdicts[row]}")
            size = amount(NORMS[norm].size(change[None]).item(), norm, space.width)
            ax.set_xlabel(f"{SYMBOLS[norm]} distance {size}", fontsize=10)
    return figure


def noises(
    by_name: Tensor | Mapping[str, Tensor],
    *,
    bounds: Bounds = (0, 1),
    axes: "Sequence[Axes] | None" = None,
) -> "Figure":
    """Noises around mid-grey, each stretched to the full range, with its scale beneath it.

    Args:
        by_name: One noise, shaped like an image, or a dict of them by name.
        bounds: The range of the pixels that they are for.
        axes: One for each noise.

    Example:
        >>> figure = advnoise.plot.noises({"first": noise, "second": -noise})
    """
    given = named(by_name, isinstance(by_name, Tensor), "a noise")
    figure, axes = canvas(axes, len(given), min(len(given), _NOISES_A_ROW), (2.4, 2.9))
    for ax, (name, noise) in zip(axes, given.items(), strict=False):
        if len(batch := _batch(noise)) > 1:
            raise ValueError(f"Give {len(batch)} noises as a dict by name, not as one tensor.")
        _show_noise(ax, batch[0], name, PixelSpace(bounds))
    for ax in axes[len(given) :]:
        ax.set_axis_off()
    return figure


def stretched(noise: Tensor) -> Tensor:
    """A noise around mid-grey, with its largest change as black or white."""
    return 0.5 + 0.5 * noise.float() / (noise.abs().max().item() or 1)


def _batch(images: Tensor) -> Tensor:
    batch = images[None] if images.ndim == 3 else images
    if batch.ndim != 4 or not len(batch) or batch.shape[1] not in (1, 3):
        raise ValueError(
            f"Give one image of shape (1 or 3, H, W), or a batch, not {tuple(images.shape)}."
        )
    return batch.detach()


def _logits(backend: Backend, images: Tensor) -> Tensor:
    if (size := static_batch_size(backend.model)) is None:
        return backend.logits(images)
    return torch.stack([backend.logits(torch.stack([image] * size))[0] for image in images])


def _verdicts(backend: Backend, logits: Tensor) -> list[str]:
    """Each image's class, with the model's confidence."""
    shares, classes = logits.softmax(1).max(1)
    return [
        _name(backend, index) + ("" if backend.labels_only else f" ({100 * share:.0f} %)")
        for index, share in zip(classes.tolist(), shares.tolist(), strict=True)
    ]


def _true_classes(backend: Backend, labels: Labels, logits: Tensor) -> list[str]:
    indices, largest = as_labels(labels, len(logits))
    check_class(largest, logits.shape[1], "labels")
    return [_name(backend, index) for index in indices.tolist()]


def _name(backend: Backend, index: int) -> str:
    if not backend.class_names:
        return f"class {index}"
    name = str(backend.class_names[index]).partition(",")[0]
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


def _show(ax: "Axes", image: Tensor, title: str) -> None:
    pixels = image.cpu().float().expand(3, -1, -1).permute(1, 2, 0).clamp(0, 1)
    ax.imshow(pixels.numpy(), interpolation_stage="rgba")
    ax.set_title(literal(title), fontsize=10)
    ax.set(xticks=[], yticks=[], frame_on=False)


def _show_noise(ax: "Axes", noise: Tensor, title: str, space: PixelSpace) -> None:
    """Black and white stand for the largest change down and up, as the bar beneath says."""
    peak = noise.abs().max().item()
    _show(ax, stretched(noise), title)
    bar = ax.inset_axes((0.15, -0.07, 0.7, 0.04), yticks=[])
    bar.imshow(np.linspace(0, 1, 256)[None], "gray", aspect="auto", extent=(-1, 1, 0, 1))
    size = amount(peak, "linf", space.width)
    bar.set_xticks([-1, 0, 1], [f"\N{MINUS SIGN}{size}", "0", f"+{size}"], fontsize=9)
    bar.set_visible(bool(peak))
