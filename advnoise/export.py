"""From a folder of images to a folder of adversarial ones."""

import io
import os
from dataclasses import replace
from itertools import count
from os import PathLike
from pathlib import Path

import numpy as np
from torch import nn
from torch.utils.data import DataLoader

from advnoise import plot
from advnoise._helpers.extras import require
from advnoise._helpers.files import collision_key, remove_drafts, write_atomically
from advnoise._helpers.state import entry_point
from advnoise.attacks.base import AnyAttack, as_attack
from advnoise.backends.backend import Backend
from advnoise.data import ImageFolder
from advnoise.data.label_files import write_labels
from advnoise.data.ranks import Distributed, Ranks
from advnoise.engine.diagnostics import warn
from advnoise.evaluation import provenance
from advnoise.evaluation.rating import rate_search
from advnoise.evaluation.report import Report, with_columns
from advnoise.evaluation.resuming import REPORT, Run
from advnoise.evaluation.walking import Part, Walk
from advnoise.io import save_images
from advnoise.models.normalization import check_takes_files


@entry_point
def attack_folder(
    model: nn.Module,
    images: ImageFolder,
    attack: AnyAttack,
    out: str | PathLike[str],
    *,
    pictures: int = 0,
    batch_size: int = 32,
    progress: bool | None = None,
    distributed: Distributed = True,
) -> Report:
    """Attack every image, save the results as PNG files, and rate the pixels as saved.

    The folder gets ``images/``, laid out as the original and with a ``labels.csv`` if there were
    labels, ``pictures/`` and ``report.json``. If the call is cut short, the same call resumes it.

    Args:
        model: The network to attack.
        images: The originals.
        attack: An attack, or a function ``(model, images, labels) -> images``.
        out: A new or empty folder, or that of an unfinished export.
        pictures: How many of the first images also get a picture of three panels.
        batch_size: The images that are attacked, and saved, at a time.
        progress: Show a bar with the running figure. By default, in terminals and notebooks.
        distributed: Whether the ranks share the work, as for :func:`~advnoise.evaluate`.

    Example:
        >>> originals = advnoise.data.ImageFolder(photos / "cat", model, size=32)
        >>> attack = advnoise.PGD(eps=0.03)
        >>> report = advnoise.attack_folder(model, originals, attack, folder / "out")
        >>> report.count, [path.name for path in (folder / "out" / "images").iterdir()]
        (1, ['0.png'])
    """
    check_takes_files(model)
    folder, ranks = Path(out), Ranks.of(distributed)
    chosen, names = as_attack(attack, eight_bit=True), _output_names(images)
    if pictures:
        require("matplotlib", "Drawing the three panels (pictures=0 or --pictures 0 skips them)")
    if not images.single and images.root.resolve() in folder.resolve().parents:
        raise ValueError(f"{folder} lies among the originals, where it would be read as a class.")
    ranks.attempt(lambda: _check_unfinished(folder))
    share = range(ranks.rank, len(images), ranks.size)

    def rate(part: Part) -> list[Report]:
        (clean,) = part.baselines
        search = clean.search(chosen, chosen.stops_early)
        adversarial = search.threat.images(chosen.answer(search))
        rows = share[part.start : part.start + len(adversarial)]
        paths = [os.path.abspath(folder / "images" / names[row]) for row in rows]
        # A part that was cut short may have left files.
        saved = save_images(adversarial, paths, overwrite=True)
        for row, original, result in zip(rows, clean.images, saved, strict=True):
            if row < pictures:
                drawn = io.BytesIO()
                label = None if images.labels is None else images.labels[row]
                figure = plot.panels(model, original, result, label, norm=chosen.norm)
                figure.savefig(drawn, format="png")
                write_atomically(folder / "pictures" / names[row], drawn.getvalue())
        report = rate_search(chosen, search, clean, saved)
        return [with_columns(report, {"saved_file": np.array(paths, object)})]

    def write_last_files() -> None:
        remove_drafts(folder)
        if images.labels is not None:
            class_names = images.class_names or getattr(model, "class_names", None)
            write_labels(folder / "images" / "labels.csv", names, images.labels, class_names)

    done = provenance.of_attack(chosen)
    run = Run(folder, ranks, {"attack": done["attack"], "pictures": pictures}, alone=True)
    with Backend.borrow(model) as backend, run:
        loader = DataLoader(images, batch_size, sampler=share)
        shards = replace(ranks, distributed="shards")
        walk = Walk([backend], loader, chosen.space, None, chosen.seed, shards, run)
        report = walk.signed(walk.tally(rate, progress)[0], backend, done)
        ranks.on_rank_0(write_last_files)
        run.finish(report)
    for note in report.warnings:
        warn(note)
    return report


def _check_unfinished(folder: Path) -> None:
    if os.path.exists(folder / REPORT):
        raise FileExistsError(
            f"{folder} is not empty: it holds a finished {REPORT}. Choose a new folder, so that "
            "nothing is lost."
        )


def _output_names(images: ImageFolder) -> list[str]:
    """Each image's path as a PNG file. A number tells apart those that would share one."""
    names, taken = [], set()
    for path in images.paths:
        stem = path.relative_to(images.root).with_suffix("").as_posix()
        candidates = (f"{stem}{f'-{number}' if number > 1 else ''}.png" for number in count(1))
        names.append(next(name for name in candidates if collision_key(name) not in taken))
        taken.add(collision_key(names[-1]))
    return names
