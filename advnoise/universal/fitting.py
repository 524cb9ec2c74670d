"""One fit in progress: its source networks, what it has spent, and what it has found."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advnoise._helpers.torch_private import holds_data
from advnoise.backends.backend import Backend
from advnoise.data.loaders import Batch, Loader
from advnoise.data.ranks import Distributed, Ranks
from advnoise.engine.diagnostics import Faults
from advnoise.evaluation.evaluate import evaluate
from advnoise.evaluation.report import Report
from advnoise.threat.change import Change, apply_change
from advnoise.threat.labels import Labels, predictions
from advnoise.threat.pixels import PixelSpace
from advnoise.universal.scoring import Score

# Images that are thoroughly fooled have no gradient either, so only nearly all is a fault.
_FAULTY_SHARE_OF_ZEROS = 0.9


class Epoch(NamedTuple):
    """The state of one start after one pass over the fitting images."""

    start: int
    epoch: int
    objective: float
    """The mean, over the pass, of what the fit raises."""
    error: dict[int, float]
    """Top-k error on the validation images, if there are any."""


@dataclass
class Fit:
    """What :meth:`UniversalNoise.run` found."""

    noise: Any
    """The best noise, shaped like one image and in pixel units, or patch. On the model's device."""
    noises: list[Any] = field(default_factory=list)
    """The noise of each finished start."""
    history: list[Epoch] = field(default_factory=list)
    """The objective and the validation errors after each epoch of each start."""
    gradients: int = 0
    """The image-gradients that this process spent."""
    score: Score | None = None
    """How it did on images that were kept out of the fit, if the loader and budget allowed that."""


class FitInterrupted(KeyboardInterrupt):
    """Ctrl-C during a fit. ``noise`` is the best noise or patch so far."""

    def __init__(self, noise: Any) -> None:
        super().__init__()
        self.noise = noise

    def __str__(self) -> str:
        return (
            "The best noise so far is this exception's .noise: in a notebook, sys.last_value.noise"
        )


@dataclass
class Fitting:
    backends: list[Backend]
    space: PixelSpace
    ranks: Ranks
    validation: Loader | None
    bar: Any
    fit: Fit = field(default_factory=lambda: Fit(torch.empty(0)))
    latest: Callable[[], Change] | None = None
    """Gives the change of the start that is running."""
    faults: Tensor | None = None
    doubts: list[str] = field(default_factory=list)

    @property
    def device(self) -> torch.device | None:
        return self.backends[0].device

    def points(self, images: Tensor) -> Tensor:
        """Check images, and give them in pixel units on the first network's device."""
        return self.space.points(images).to(self.device)

    def predict(self, points: Tensor) -> Tensor:
        return self.backends[0].logits(self.space.normalize(points)).argmax(1)

    def labels(self, points: Tensor, given: Labels | None) -> Tensor:
        """The labels, or the first network's predictions. Every network checks their range."""
        if given is None:
            if len(self.backends) == 1:
                return self.predict(points)
            given = self.predict(points)
        checked = [backend.classes.read(given, points) for backend in self.backends]
        return checked[0]

    def rate(
        self, loader: Loader, noise: Change, distributed: Distributed, target: Any = None
    ) -> list[Report]:
        """A noise's report on each source network."""
        settings = {
            "target": target,
            "progress": False,
            "distributed": distributed,
            **vars(self.space),
        }
        return [evaluate(backend.model, loader, noise, **settings) for backend in self.backends]

    def validate(self, change: Change, target: Any) -> tuple[dict[int, float], float | None]:
        """Top-k errors and the share of successes on the validation images, if there are any."""
        if self.validation is None:
            return {}, None
        reports = self.rate(self.validation, change, self.ranks.distributed, target)
        errors = {k: fmean(report.error[k] for report in reports) for k in reports[0].error}
        hits = [report.target_rate for report in reports if report.target_rate is not None]
        return errors, fmean(hits) if hits else errors[1]

    def success(self, batches: list[Batch], targets: list[int | None], change: Change) -> float:
        """The share of these points, over all networks and ranks, on which a change succeeds."""
        met: list[bool] = []
        for points, given in batches:
            changed = apply_change(points, change, PixelSpace(self.space.bounds))
            labels = self.labels(points, given) if targets[0] is None else None
            for backend, target in zip(self.backends, targets, strict=True):
                found = predictions(
                    backend.logits(self.space.normalize(changed.to(backend.device)))
                )
                hits = found.eq(target or 0) if labels is None else found.ne(labels.to(found))
                met += hits.tolist()
        return fmean(chain.from_iterable(self.ranks.gather(met)))

    def best_so_far(self) -> Change | None:
        if self.fit.noise.shape.numel():
            return self.fit.noise  # type: ignore[no-any-return]
        return self.latest() if self.latest else None

    def spend(self, gradients: int, faults: Tensor) -> None:
        """Count gradients, with their :func:`count_faults`, without waiting for the device."""
        self.faults = faults if self.faults is None else self.faults + faults
        self.fit.gradients += gradients
        self.bar.update(gradients * self.ranks.size)

    def notes(self) -> list[str]:
        readable = self.faults is not None and holds_data(self.faults)
        zero, nonfinite, count = self.faults.tolist() if readable else (0, 0, 0)  # type: ignore[union-attr]
        zero = zero if zero > _FAULTY_SHARE_OF_ZEROS * count else 0
        randomised = any(one.randomised for one in self.backends)
        # A fault explains a weak result better than anything that could be added.
        faults = Faults(zero, nonfinite)
        return faults.notes(count, randomised) + ([] if any(faults) else self.doubts)


def count_faults(sizes: Tensor) -> Tensor:
    """Of gradients of these sizes: how many are zero, how many are not finite, and how many."""
    return torch.stack(
        [sizes == 0, ~sizes.isfinite(), torch.ones_like(sizes, dtype=torch.bool)]
    ).sum(1)
