"""Walking a loader part by part: over the ranks, onto the device, and past what is done already."""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from advnoise._helpers.state import global_generators, seeded
from advnoise.backends import options
from advnoise.backends.backend import Backend
from advnoise.data import loaders
from advnoise.data.fingerprints import image_fingerprints
from advnoise.data.loaders import Batch, Loader
from advnoise.data.ranks import Ranks
from advnoise.data.source import Source, class_names, contents, describe
from advnoise.evaluation import provenance
from advnoise.evaluation.baseline import Baseline, Topk
from advnoise.evaluation.pooling import leaving_the_model, pooled
from advnoise.evaluation.progress import RunningFigure, progress_bar
from advnoise.evaluation.provenance import Provenance, described, hashed
from advnoise.evaluation.report import Report, together, with_columns
from advnoise.evaluation.resuming import Done, Run
from advnoise.evaluation.rows import on_host
from advnoise.threat.pixels import PixelSpace


class Part(NamedTuple):
    """A batch, or a pool of them, that is to be rated."""

    number: int
    start: int
    """How many of this rank's images came before."""
    baselines: list[Baseline]
    """One for each model."""


class Walk:
    """One pass of some models over a loader. With a ``run``, each part's rows are stored there."""

    def __init__(
        self,
        backends: Sequence[Backend],
        loader: Loader,
        space: PixelSpace,
        topk: Topk,
        seed: int | None,
        ranks: Ranks,
        run: Run | None = None,
    ) -> None:
        self._backends, self._loader, self._space, self._topk = backends, loader, space, topk
        self._seed, self._ranks, self._run = seed, ranks, run
        self._devices = [backend.device for backend in backends if backend.device]
        self._batches_read = 0
        self.models = {backend: provenance.of_model(backend.model) for backend in backends}
        self._facts: Provenance = {
            "data": described(describe(loader)),
            "seed": described(seed),
            "speed": {name: str(one) for name, one in options.current.get()._asdict().items()},
            "versions": provenance.versions(),
            "ranks": ranks.size,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": 0,
        }

    def tally(
        self, rate: Callable[[Part], list[Report]], progress: bool | None, pool: bool = False
    ) -> list[Report]:
        """Join the reports that ``rate`` makes of each part, by their place in its list.

        With ``pool``, the batches are pooled if the model allows it.
        """
        share = self._ranks.share(self._loader)
        with seeded(self._ranks.seed(self._seed), *self._devices):
            source = Source(share)
            if self._run is not None:
                data = {name: hashed(one) for name, one in contents(self._loader).items()}
                started = self._run.begin(self._settings(), data, self._facts["started"], source)
                self._facts["started"] = started
            parts = []
            with progress_bar(progress, "Evaluating", source.length, "batch") as bar:
                figure = RunningFigure(bar)
                for reports in self._rated(source, rate, pool):
                    parts.append(reports)
                    if len(self._backends) == 1:
                        figure.add(reports[-1])
                    bar.update(self._batches_read - bar.n)
        own = [*map(together, zip(*parts, strict=True))]
        origins = source.origins(own[0].count, whole=self._ranks.size == 1) if own else {}
        return self._gathered([replace(one, per_image=origins | one.per_image) for one in own])

    def signed(self, report: Report, backend: Backend, done: Provenance) -> Report:
        """One of the tallied reports, with its provenance. ``done`` tells of the attack."""
        names = backend.class_names
        if names is None and len(listed := class_names(self._loader) or ()) == report.classes:
            names = listed
        return replace(
            report,
            provenance={"model": self.models[backend], **done, **self._facts},
            class_names=None if names is None else tuple(map(str, names)),
        )

    def _settings(self) -> dict[str, Any]:
        """Whatever the walk knows of that would change a row."""
        model, facts = self.models[self._backends[0]], self._facts
        return {
            "weights": model["weights"],
            "layers": model["layers"],
            "topk": None if self._topk is None else np.unique(self._topk).tolist(),
            **vars(self._space),
            **{name: facts[name] for name in ("seed", "speed", "ranks")},  # type: ignore[literal-required]
            "device": [*map(provenance.device_name, self._devices)],
            "versions": [facts["versions"][name] for name in ("advnoise", "torch")],
        }

    def _rated(
        self, source: Source, rate: Callable[[Part], list[Report]], pool: bool
    ) -> Iterator[list[Report]]:
        run, backend = self._run, self._backends[0]
        generators = [] if self._seed is None else global_generators(*self._devices)
        number, start, clock = 0, 0, time.perf_counter()
        for batch, baselines in self._parts(self._read(source), pool):
            marks = on_host(fingerprint=image_fingerprints(batch.images))
            done = run and run.recall(number, batch, marks["fingerprint"])
            if done:
                done.restore(backend, batch.images, generators)
                reports, seconds = done.reports, done.seconds
            else:
                reports = [with_columns(r, marks) for r in rate(Part(number, start, baselines()))]
                seconds = time.perf_counter() - clock
                if run is not None:
                    run.store(number, Done.of(reports, seconds, backend, generators))
            self._facts["seconds"] += seconds
            number, start, clock = number + 1, start + len(batch.images), time.perf_counter()
            yield reports
        if run is not None:
            run.end(number)

    def _read(self, source: Source) -> Iterator[Batch]:
        for batch in loaders.on_device(source.batches(), self._backends[0].device):
            self._batches_read += 1
            yield batch

    def _parts(
        self, batches: Iterator[Batch], pool: bool
    ) -> Iterator[tuple[Batch, Callable[[], list[Baseline]]]]:
        """Each part, and how to get its baselines. The first batch shows what the model is."""
        if (batch := next(batches, None)) is None:
            return
        backend, first = self._backends[0], self._baselines(batch)
        self._facts["device"] = provenance.device_name(first[0].images.device)
        if self._run is not None:
            self._run.check_answers(first[0])
        if pool and backend.examine(first[0].images).stable:
            rest = leaving_the_model(backend, batches)
            batches = pooled(chain([batch], rest), growing=self._run is not None)
            batch = next(batches)
            yield batch, partial(self._baselines, batch, first[0].logits)
        else:
            yield batch, first.copy
        for batch in batches:
            yield batch, partial(self._baselines, batch)

    def _baselines(self, batch: Batch, known: Tensor | None = None) -> list[Baseline]:
        return [Baseline(one, batch, self._space, self._topk, known) for one in self._backends]

    def _gathered(self, own: list[Report]) -> list[Report]:
        """The rows of all ranks, by index if they have one."""
        everyone = self._ranks.gather((own, self._facts, [*self.models.values()]))
        if not (held := [reports for reports, *_ in everyone if reports]):
            raise ValueError(loaders.EMPTY)
        totals = [*map(together, zip(*held, strict=True))]
        if (index := totals[0].per_image.get("index")) is not None:
            if len(held) > 1 and _overlap([reports[0].per_image["index"] for reports in held]):
                for total in totals:
                    del total.per_image["index"]  # each rank counted in a data set of its own
            elif (np.diff(index) < 0).any():
                order = index.argsort(kind="stable")
                totals = [total.select(order) for total in totals]
        _, facts, models = next(one for one in everyone if one[0])
        self.models = dict(zip(self._backends, models, strict=True))
        self._facts = facts | {
            "data": facts["data"] | {"count": totals[0].count, "hash": _images_hash(totals[0])},
            "seconds": max(theirs["seconds"] for _, theirs, _ in everyone),
        }
        return totals


def _overlap(indices: list[Any]) -> bool:
    distinct = np.concatenate([*map(np.unique, indices)])
    return len(np.unique(distinct)) < len(distinct)


def _images_hash(report: Report) -> str:
    """Of the images and their labels, in any order."""
    marks = report.per_image["fingerprint"] + report.per_image.get("label", -1)
    return hashlib.sha256(np.sort(marks).astype("<i8").tobytes()).hexdigest()
