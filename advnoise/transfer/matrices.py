"""The errors of every network on the changes made for each."""

import base64
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import nn

from advnoise._helpers.settings import with_settings
from advnoise._helpers.state import entry_point
from advnoise.attacks.base import AnyAttack, as_attack
from advnoise.backends.backend import Backend
from advnoise.data.loaders import Loader
from advnoise.data.ranks import Distributed, Ranks
from advnoise.data.source import describe
from advnoise.engine.diagnostics import warn
from advnoise.evaluation import provenance, saving
from advnoise.evaluation.provenance import Provenance, described
from advnoise.evaluation.rating import rate_search
from advnoise.evaluation.report import UNLABELLED, Report, encoded
from advnoise.evaluation.walking import Part, Walk
from advnoise.models.normalization import normalization_of
from advnoise.tables import Doubt, Table, Tabular, percent
from advnoise.threat.change import Change, apply_change, norm_of, target_of
from advnoise.threat.goal import Target
from advnoise.threat.norms import magnitude, pick, random_signs
from advnoise.threat.patch import Patch
from advnoise.threat.pixels import Bounds, Normalization, PixelSpace
from advnoise.universal.base import Universal

CONTROL = "(random noise)"


@dataclass(frozen=True, repr=False)
class Matrix(Tabular):
    """Errors of each target network (columns) on the changes made for each source (rows).

    Example:
        >>> models = {"a": model, "b": model}
        >>> table = advnoise.transfer.matrix(models, loader, advnoise.FGSM(eps=0.1))
        >>> table.sources, table.error[1].shape, table.reports["a"]["b"].count
        (['a', 'b'], (2, 2), 16)
    """

    reports: dict[str, dict[str, Report]]
    """The full report for each source, then target."""
    control: dict[str, Report]
    """Each target's report under the largest change of any source, with its signs made random."""
    noises: dict[str, Any]
    """The universal noise or patch of each source, if the attack had one."""

    @property
    def sources(self) -> list[str]:
        return list(self.reports)

    @property
    def targets(self) -> list[str]:
        return list(self.control)

    @property
    def error(self) -> dict[int, NDArray[np.float64]]:
        """Top-k error by k, shape (sources, targets)."""
        rows = [self._row(reports, "error") for reports in self.reports.values()]
        return {k: np.stack([row[k] for row in rows]) for k in rows[0]}

    @property
    def clean_error(self) -> dict[int, NDArray[np.float64]]:
        """Top-k error on the clean images, shape (targets,)."""
        return self._row(self.control, "clean_error")

    @property
    def control_error(self) -> dict[int, NDArray[np.float64]]:
        """Top-k error under random noise of the same size, shape (targets,)."""
        return self._row(self.control, "error")

    @property
    def fooling_rate(self) -> NDArray[np.float64]:
        """The share of predictions that changed, shape (sources, targets)."""
        return np.array([[r.fooling_rate for r in row.values()] for row in self.reports.values()])

    @property
    def target_rate(self) -> NDArray[np.float64] | None:
        """The share predicted as the attack's target, if it had one, shape (sources, targets)."""
        rates = [[report.target_rate for report in row.values()] for row in self.reports.values()]
        return np.array(rates, float) if any(row[0] is not None for row in rates) else None

    @property
    def provenance(self) -> Provenance:
        """As a report's, with ``model`` by target, and ``attack`` and ``eps`` by source."""
        by_source = {name: row[self.targets[0]].provenance for name, row in self.reports.items()}
        return by_source[self.sources[0]] | {
            "model": {name: report.provenance["model"] for name, report in self.control.items()},
            "attack": {name: one["attack"] for name, one in by_source.items()},
            "eps": {name: one["eps"] for name, one in by_source.items()},
        }

    def save(self, path: str | PathLike[str]) -> None:
        """Write every report and noise to one JSON file, for :func:`advnoise.io.load_report`.

        Args:
            path: The file. An existing one is replaced, atomically.
        """
        rows = [*self.reports.values(), self.control]
        patches = {name: one for name, one in self.noises.items() if isinstance(one, Patch)}
        values = self.noises | {name: patch.pixels for name, patch in patches.items()}
        noises = (one.detach().cpu().contiguous().clone() for one in values.values())
        packed = safetensors.torch.save({str(row): one for row, one in enumerate(noises)})
        saving.write_result(
            path,
            "matrix",
            self,
            sources=self.sources,
            targets=self.targets,
            reports=[[encoded(report, path) for report in row.values()] for row in rows],
            noises=base64.b64encode(packed).decode() if self.noises else None,
            patches=[patches[name].settings() if name in patches else None for name in values],
        )

    @property
    def notes(self) -> list[str]:
        return self.warnings + ([] if self.control[self.targets[0]].labelled else [UNLABELLED])

    def records(self) -> list[dict[str, Any]]:
        return [
            {"source": source, "target": target} | record
            for source, row in (self.reports | {CONTROL: self.control}).items()
            for target, report in row.items()
            for record in report.records()
        ]

    def tables(self) -> list[Table]:
        def line(name: str, reports: Mapping[str, Report], rating: str) -> list[str]:
            cells = (map(percent, getattr(report, rating).values()) for report in reports.values())
            return [str(name), *(" / ".join(cell) for cell in cells)]

        first = self.control[self.targets[0]]
        rows = [line(name, row, "error") for name, row in self.reports.items()]
        rows.append(line(CONTROL, self.control, "error"))
        if first.labelled:
            rows.append(line("(clean)", self.control, "clean_error"))
        ratings = " / ".join(f"top-{k}" for k in first.topk)
        title = f"Error in % ({ratings}) on {first.count} images"
        columns = ["source \\ target", *map(str, self.targets)]
        tables = [Table(title, columns, rows)]
        if (hits := self.target_rate) is not None:
            rows = [
                [str(name), *map(percent, row)]
                for name, row in zip(self.sources, hits, strict=True)
            ]
            tables.append(Table("Predicted as the target, in %", columns, rows))
        return tables

    @property
    def doubts(self) -> list[Doubt]:
        found = dict.fromkeys(
            Doubt(code, f"{name}: {note}")
            for row in (*self.reports.values(), self.control)
            for name, report in row.items()
            for code, note in report.doubts
        )
        notes = [doubt.message for doubt in found]  # a source's own may go on with advice
        return [one for one in found if sum(note.startswith(one.message) for note in notes) == 1]

    @staticmethod
    def _row(reports: Mapping[str, Report], rating: str) -> dict[int, NDArray[np.float64]]:
        cells = [getattr(report, rating) for report in reports.values()]
        return {k: np.array([cell[k] for cell in cells]) for k in cells[0]}


@entry_point
def matrix(
    models: Mapping[str, nn.Module],
    loader: Loader,
    attack: AnyAttack | Universal | Change | Mapping[str, Change],
    *,
    fit_loader: Loader | None = None,
    sources: Sequence[str] | None = None,
    topk: int | Sequence[int] | None = None,
    target: Target | None = None,
    bounds: Bounds | None = None,
    normalization: Normalization | None = None,
    seed: int | None = None,
    progress: bool | None = None,
    distributed: Distributed = True,
) -> Matrix:
    """Attack each source network once, without stopping early, and score every network.

    Args:
        models: The networks by name. All take the same images: give each its own mean, std and
            size with :class:`~advnoise.models.Preprocessed`, as ``models.load`` does.
        loader: The images to score.
        attack: A per-image attack; a :class:`~advnoise.UniversalNoise` or
            :class:`~advnoise.UniversalPatch` to fit on each source; or a ready-made noise or
            patch, or a dict of them by name.
        fit_loader: The images to fit a universal noise on. Keep them apart from ``loader``'s.
        sources: The names of the networks to attack. By default, all.
        topk: The values of k. By default 1 and, if there are more classes, 5.
        target: The class to reach, as for :class:`~advnoise.Attack`. This and the next three
            replace the attack's own.
        bounds: The range of the pixels. By default, 0 to 1.
        normalization: ``(mean, std)``, if the loader's images are already normalised.
        seed: Makes the call repeatable.
        progress: Show a bar. By default, in terminals and notebooks.
        distributed: Whether and how the ranks share the work, as for :func:`~advnoise.evaluate`.

    Returns:
        A :class:`Matrix`, with a report and its rows for each source and target.

    Example:
        >>> fit = advnoise.UniversalNoise(budget=16)
        >>> table = advnoise.transfer.matrix({"net": model}, loader, fit, fit_loader=loader)
        >>> table.noises["net"].shape
        torch.Size([3, 32, 32])
    """
    if not isinstance(models, Mapping) or not models:
        raise ValueError("models must be a dict from names to networks, with at least one.")
    names = list(models if sources is None else sources)
    if not names or not set(names) <= set(models):
        raise ValueError(f"sources must be among {list(models)}, not {names}.")
    if (fit_loader is None) == isinstance(attack, Universal):
        raise ValueError(
            "Pass fit_loader= with a universal noise that is to be fitted, and only then."
        )

    given = normalization or getattr(attack, "normalization", None)
    normalization = normalization_of(*models.values(), given=given)
    settings = {"target": target, "bounds": bounds, "normalization": normalization, "seed": seed}
    space, per_image, noises = PixelSpace(bounds or (0, 1), normalization), None, {}
    fitting = {}
    if isinstance(attack, Universal):
        fitter = with_settings(attack, **settings)
        space, target, seed = fitter.space, fitter.target, fitter.seed
        fitting = {"fit": described(fitter), "fit_data": described(describe(fit_loader))}
        for name in names:
            noises[name] = fitter.fit(
                models[name], fit_loader, progress=progress, distributed=distributed
            )
    elif isinstance(attack, Change | Mapping):
        name = "patch" if isinstance(attack, Patch) else "noise"
        noises = dict(attack) if isinstance(attack, Mapping) else {name: attack}
        if not noises:
            raise ValueError("The dict of noises is empty.")
    else:
        per_image = as_attack(attack, **settings)
        space, seed = per_image.space, per_image.seed

    changes = list(noises or names)
    norms = {name: per_image.norm if per_image else norm_of(noises[name]) for name in changes}
    norm = norms[changes[0]]

    def rate(part: Part) -> list[Report]:
        """Each source's report on each target, and then the controls."""
        clean, first = dict(zip(models, part.baselines, strict=True)), part.baselines[0]
        counts = {name: baseline.logits.shape[1] for name, baseline in clean.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(f"The networks must share their classes, but they have {counts}.")
        origin, largest, reports = first.origin, torch.zeros_like(first.origin), []
        for source in changes:
            if per_image is None:
                images = apply_change(first.images, noises[source], space)
                aim, search = first.target(target_of(noises[source], target)), None
            else:
                search = clean[source].search(per_image, stop_early=False)
                images, aim = search.threat.images(per_image.answer(search)), search.goal.target
            distance = first.distance(images, norms[source])
            for name, one in clean.items():
                if per_image is not None and search is not None and name == source:
                    reports.append(rate_search(per_image, search, one, images))
                else:
                    reports.append(one.rate(one.logits_of(images), distance, aim))
            change = space.points(images).to(origin.device) - origin
            largest = pick(magnitude(change, 2) > magnitude(largest, 2), change, largest)

        scrambled = (origin + largest * random_signs(origin, *origin.shape)).clamp(*space.bounds)
        control = space.images(scrambled, origin, first.images)
        distance = first.distance(control, norm)
        return reports + [one.rate(one.logits_of(control), distance) for one in clean.values()]

    def done_by(source: str) -> Provenance:
        if per_image is None:
            done = provenance.of_change(noises[source], space, target_of(noises[source], target))
        else:
            done = provenance.of_attack(per_image)
        made_on = walk.models[backends[source]] if per_image or fitting else None
        about = {"source": str(source), "source_model": made_on, **fitting}
        return {**done, "attack": (done["attack"] or {}) | about}

    def row(done: Provenance) -> dict[str, Report]:
        return {name: walk.signed(next(cells), one, done) for name, one in backends.items()}

    with ExitStack() as stack:
        backends = {name: stack.enter_context(Backend.borrow(m)) for name, m in models.items()}
        walk = Walk([*backends.values()], loader, space, topk, seed, Ranks.of(distributed))
        cells = iter(walk.tally(rate, progress))
    done = {source: done_by(source) for source in changes}
    signs = {"name": "random signs", "of": [one["attack"] for one in done.values()]}
    rows = {source: row(one) for source, one in done.items()}
    table = Matrix(rows, row({"attack": signs, "eps": None, "norm": norm}), noises)
    for note in table.warnings:
        warn(note)
    return table
