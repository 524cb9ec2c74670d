"""The loop behind :class:`~advnoise.UniversalNoise`."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from advnoise._helpers.state import rewinding
from advnoise._helpers.torch_private import holds_data
from advnoise.backends.kernels import pair
from advnoise.backends.network import AdaptsError
from advnoise.data import loaders
from advnoise.data.loaders import Loader
from advnoise.engine.goals import goal_of
from advnoise.engine.runner import replay_step
from advnoise.models import input_shape
from advnoise.threat.labels import class_index
from advnoise.threat.norms import NORMS
from advnoise.universal import stream
from advnoise.universal.augmentations import SMALLEST_PHOTOGRAPH, jitter
from advnoise.universal.fitting import Epoch, Fitting
from advnoise.universal.pattern import Adam, Pattern
from advnoise.universal.replay import Memory
from advnoise.universal.step import AscentState, AscentSteps, Outcome
from advnoise.universal.synthetic import DeadLeaves

if TYPE_CHECKING:
    from advnoise.universal.gradient import UniversalNoise

_CPU_BUDGET, _GPU_BUDGET = 2000, 20_000
# Many small steps beat few large ones, so minibatches grow only once there are this many.
_STEPS_IN_PAIRS, _STEPS, _LARGEST_BATCH = 300, 1000, 256
# Ours, chosen on held-out fitting images: the tile's side, and Adam's rate as a share of eps.
_TILE, _RATE = 24, 0.8
_GRADIENTS_THAT_REPAY_EXAMINING, _USUAL_BATCH = 100, 32
_ADAM_EPSILON = 1e-8  # the paper's, for pixels in [0, 1]
_WARM_UP = 0.15  # at first no image is fooled, so there is nothing for the memory to choose between


def _minibatch(gradients: int) -> int:
    return min(gradients // _STEPS_IN_PAIRS, max(gradients // _STEPS, 2), _LARGEST_BATCH)


def _own_batch_size(loader: Any) -> int:
    if isinstance(loader, Sequence):
        return len(next(loaders.batches(loader)).images)
    return getattr(loader, "batch_size", None) or _USUAL_BATCH


class Ascent:
    """Divides a budget into starts and steps, and runs them."""

    def __init__(self, recipe: "UniversalNoise", fitting: Fitting, loader: Loader | None) -> None:
        self.recipe, self.fitting, self.norm = recipe, fitting, NORMS[recipe.norm]
        ranks, sources = fitting.ranks, len(fitting.backends)
        self.data_free = loader is None
        share = None if loader is None else ranks.share(loader)
        if recipe.epochs and share is not None:
            epoch = sum(ranks.gather(stream.size(share)))
        else:
            on_cpu = fitting.device is None or fitting.device.type == "cpu"
            budget = recipe.budget or (_CPU_BUDGET if on_cpu else _GPU_BUDGET)
            epoch = budget // (recipe.starts * sources)
        if epoch < ranks.size:
            raise ValueError("The budget is too small for this many starts, networks and ranks.")

        epochs = recipe.epochs or 1
        needed = recipe.starts * epochs * epoch // ranks.size
        self.examples = stream.examples(
            self._stand_ins(needed) if share is None else share, needed, fitting
        )
        wanted = recipe.batch_size or _minibatch(epochs * epoch)
        if (
            not recipe.batch_size
            and needed >= _GRADIENTS_THAT_REPAY_EXAMINING
            and self._mixes_rows()
        ):
            wanted = _own_batch_size(loader)
        self.batch_size = max(min(wanted, epoch) // ranks.size, 1)
        self.steps = epochs * epoch // (self.batch_size * ranks.size)
        self.epoch_ends = [self.steps * number // epochs for number in range(1, epochs + 1)]

        fitting.bar.reset(recipe.starts * self.steps * self.batch_size * sources * ranks.size)

    def _mixes_rows(self) -> bool:
        """Whether a minibatch of another size than the loader's would meet another model."""
        first, fitting = [*islice(self.examples, 1)], self.fitting
        self.examples = chain(first, self.examples)
        points = stream.take(iter(first), 1).images
        images = fitting.space.normalize(points)
        try:
            mixes = not all(
                one.examine(images.to(one.device)).independent for one in fitting.backends
            )
        except AdaptsError:
            raise
        except (RuntimeError, ValueError):  # it takes no small batch; a real fault will show again
            mixes = True
        return holds_data(points) and any(fitting.ranks.gather(mixes))

    def run(self) -> None:
        fit, best = self.fitting.fit, -math.inf
        for start in range(self.recipe.starts):
            values = []
            for step, (noise, value, faults) in enumerate(self._one_start(), 1):
                self.fitting.spend(self.batch_size * len(self.fitting.backends), faults)
                fit.noise = fit.noise if fit.noises else noise
                values.append(value)
                if step in self.epoch_ends:
                    number = self.epoch_ends.index(step) + 1
                    epoch = Epoch(start, number, self._mean(values), self._errors(noise))
                    fit.history.append(epoch)
                    values = []
            score = fit.history[-1].error.get(1, fit.history[-1].objective)
            if score > best:
                fit.noise, best = noise, score
            fit.noises.append(noise)

    def _one_start(self) -> Iterator[Outcome]:
        recipe, backends = self.recipe, self.fitting.backends
        share = 0 if self.data_free else recipe.replay
        fresh: tuple[Tensor, Tensor] | None = self._fresh(self.batch_size)
        assert fresh is not None
        image = fresh[0][0]
        algorithm, state = self._set_up(*fresh, remember=share > 0)
        # A user's own code, a collective call or a second network keeps Python in every step.
        recordable = recipe.augment in (None, jitter) and not callable(recipe.loss)
        recordable &= len(backends) == self.fitting.ranks.size == 1
        owed = 0.0
        for index in range(self.steps):
            owed += share * self.batch_size * (index > _WARM_UP * self.steps)
            replayed, owed = int(owed), owed % 1
            if index:
                fresh = (
                    self._fresh(self.batch_size - replayed) if replayed < self.batch_size else None
                )
            if share and fresh is not None and fresh[0].shape[1:] != image.shape:
                raise ValueError(stream.MIXED_SIZES)
            step = partial(algorithm.step, backends, replayed, recipe.augment)
            name = (algorithm, replayed, recipe.augment) if recordable else None
            state, outcome = replay_step(backends[0], name, step, state, fresh, index, rough=True)
            yield outcome

    def _fresh(self, count: int) -> tuple[Tensor, Tensor]:
        points, labels = stream.take(self.examples, count)
        if labels is None and (self.recipe.target is not None or self._loss() == "dissimilarity"):
            labels = [0] * len(points)  # these need none
        return points, self.fitting.labels(points, labels)

    def _loss(self) -> Any:
        classless = self.data_free and self.recipe.target is None
        return "dissimilarity" if classless and self.recipe.loss == "margin" else self.recipe.loss

    def _set_up(
        self, points: Tensor, labels: Tensor, remember: bool
    ) -> tuple[AscentSteps, AscentState]:
        """The first minibatch shows the size of the noise, and lets the networks prepare."""
        recipe, fitting = self.recipe, self.fitting
        with rewinding(points.device):
            shown = (
                points if recipe.augment is None else recipe.augment(points).clamp(*recipe.bounds)
            )
        targets = []
        for backend in fitting.backends:
            images = fitting.space.normalize(shown.to(backend.device))
            target = recipe.target
            target = class_index(target, backend.class_names) if isinstance(target, str) else target
            goal_of(backend, images, labels, target)  # so that the first pass checks their range
            targets.append(None if target is None else int(torch.as_tensor(target)))
            backend.expect(images, self.steps)

        image, start = shown[:1], torch.zeros_like(shown[:1])
        if recipe.random_start:
            start = fitting.ranks.first(recipe.radius * self.norm.sample(image))
        shortest = min(image.shape[-2:])
        side = self._tile_side(shortest) if recipe.tile == "auto" else recipe.tile
        side = None if side is None or image.ndim < 4 or recipe.limits else min(side, shortest)
        flat_noise = self.norm.per_value(recipe.radius, image.numel())
        width = recipe.space.span
        algorithm = AscentSteps(
            pattern=Pattern(image.shape, side, self.norm, recipe.radius),
            adam=Adam((*recipe.betas,), _ADAM_EPSILON / width, self.norm.order == math.inf),
            space=fitting.space,
            steps=self.steps,
            rate=recipe.step_size or _RATE * flat_noise,
            anneal=recipe.anneal,
            loss=self._loss(),
            targets=tuple(targets),
            ranks=fitting.ranks,
        )
        limits = tuple(
            torch.as_tensor(one, dtype=image.dtype).to(image) for one in recipe.limits or ()
        )
        sizes = 2 * self.batch_size, self.steps * self.batch_size
        return algorithm, algorithm.init(
            start, limits, Memory.empty(points[0], *sizes) if remember else None
        )

    def _tile_side(self, shortest: int) -> int | None:
        """A tile spans whole patches of a vision transformer, which are a convolution's stride."""
        layers = (layer for source in self.fitting.backends for layer in source.model.modules())
        strides = [pair(layer.stride)[0] for layer in layers if isinstance(layer, nn.Conv2d)]
        patch: int = max(strides, default=1)
        return math.ceil(_TILE / patch) * patch if shortest >= SMALLEST_PHOTOGRAPH else None

    def _stand_ins(self, count: int) -> Loader:
        channels, size = input_shape(self.fitting.backends[0].model)
        shape = self.recipe.shape or (size and (channels, *size))
        if not shape or self.recipe.epochs:
            raise ValueError(
                "Pass a loader or, for a data-free fit, a budget and shape= of an image."
            )
        self.recipe.space.check_finite("A data-free fit")
        return DataLoader(DeadLeaves(shape, self.recipe.space, count))

    def _mean(self, values: list[Tensor]) -> float:
        mean = self.fitting.ranks.mean(torch.stack(values).nanmean())
        return float(mean) if holds_data(mean) else math.nan

    def _errors(self, noise: Tensor) -> dict[int, float]:
        if self.fitting.validation is None:
            return {}
        reports = self.fitting.rate(self.fitting.validation, noise, self.fitting.ranks.distributed)
        return {k: fmean(report.error[k] for report in reports) for k in reports[0].error}
