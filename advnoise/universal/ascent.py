"""The loop that fits a noise or a patch."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from advnoise._helpers.state import rewinding
from advnoise._helpers.torch_private import holds_data
from advnoise.backends.network import AdaptsError
from advnoise.data import loaders
from advnoise.data.fingerprints import image_fingerprints
from advnoise.data.loaders import Batch, Loader
from advnoise.engine.goals import goal_of
from advnoise.engine.invariance import are_photographs, is_invariant
from advnoise.engine.runner import replay_step
from advnoise.models import input_shape
from advnoise.threat.change import Change, random_control
from advnoise.threat.labels import class_index
from advnoise.universal import holding_out, stream
from advnoise.universal.augmentations import jitter, shifted_far
from advnoise.universal.fitting import Epoch, Fitting
from advnoise.universal.pattern import Pattern
from advnoise.universal.recipe import Recipe
from advnoise.universal.replay import Memory
from advnoise.universal.scoring import Score
from advnoise.universal.step import AscentState, AscentSteps, Outcome
from advnoise.universal.synthetic import DeadLeaves

_CPU_BUDGET, _GPU_BUDGET = 2000, 20_000
# Many small steps beat few large ones, so minibatches grow only once there are this many.
_STEPS_IN_PAIRS, _STEPS, _LARGEST_BATCH = 300, 1000, 256
_GRADIENTS_THAT_REPAY_EXAMINING, _USUAL_BATCH = 100, 32
# An image that is held out costs two forward passes, so their number follows the budget.
_GRADIENTS_PER_HELD_OUT, _HELD_OUT = 32, (16, 128)
_WARM_UP = 0.15  # at first no image is fooled, so there is nothing for the memory to choose between


def _minibatch(gradients: int) -> int:
    return min(gradients // _STEPS_IN_PAIRS, max(gradients // _STEPS, 2), _LARGEST_BATCH)


def _own_batch_size(loader: Any) -> int:
    if isinstance(loader, Sequence):
        return len(next(loaders.batches(loader)).images)
    return getattr(loader, "batch_size", None) or _USUAL_BATCH


class Ascent:
    """Divides a budget into starts and steps, and runs them."""

    def __init__(self, recipe: Recipe, fitting: Fitting, loader: Loader | None) -> None:
        self.recipe, self.fitting = recipe, fitting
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
        self.examined = needed >= _GRADIENTS_THAT_REPAY_EXAMINING
        self.held_out: list[stream.Example] = []
        self.fitted: list[Tensor] = []
        # An epoch is a pass over all of the images.
        if share is None or recipe.epochs or not self.examined:
            self.examples = stream.examples(
                self._stand_ins(needed) if share is None else share, needed, fitting
            )
        else:
            count = min(max(needed // _GRADIENTS_PER_HELD_OUT, _HELD_OUT[0]), _HELD_OUT[1])
            self.held_out, self.examples = holding_out.split(share, needed, count, fitting)
        self.first = [*islice(self.examples, _HELD_OUT[0] if self.examined else 0)]
        self.examples = chain(self.first, self.examples)
        self.mixes = self.examined and self._mixes_rows()
        fixed = recipe.for_fixed_places()
        # Synthetic images show nothing that a network could know again.
        can_tell = self.examined and not (self.mixes or self.data_free)
        if fixed is not recipe and can_tell and not self._takes_shifts():
            self.recipe = fixed
        wanted = recipe.batch_size or (
            _own_batch_size(loader) if self.mixes else _minibatch(epochs * epoch)
        )
        self.batch_size = max(min(wanted, epoch) // ranks.size, 1)
        self.steps = epochs * epoch // (self.batch_size * ranks.size)
        self.epoch_ends = [self.steps * number // epochs for number in range(1, epochs + 1)]

        fitting.bar.reset(recipe.starts * self.steps * self.batch_size * sources * ranks.size)

    def _mixes_rows(self) -> bool:
        """Whether a minibatch of another size than the loader's would meet another model."""
        fitting, points = self.fitting, stream.take(iter(self.first), 1).images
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

    def _takes_shifts(self) -> bool:
        """Whether the networks know a thing in any place, which tiles and jitter rely on."""
        fitting, images = self.fitting, [image for image, _ in self.first]
        points = torch.stack([one for one in images if one.shape == images[0].shape])
        takes = not are_photographs(points) or all(
            is_invariant(one, fitting.space, points.to(one.device), shifted_far)
            for one in fitting.backends
        )
        return all(fitting.ranks.gather(takes))

    def run(self) -> None:
        fit, merits = self.fitting.fit, []
        for start in range(self.recipe.starts):
            change, merit = self._climb(start)
            merits.append(merit)
            fit.noises.append(change)
            fit.noise = fit.noises[merits.index(max(merits))]
        batches, held_out = self._scoring_batches()
        if not batches:
            return
        success = partial(self.fitting.success, batches, self.targets)
        if self.fitting.validation is None and len(merits) > 1:
            ranking = [*zip(map(success, fit.noises), merits, strict=True)]
            fit.noise = fit.noises[ranking.index(max(ranking))]
        count = sum(self.fitting.ranks.gather(sum(len(batch.images) for batch in batches)))
        score = Score(success(fit.noise), success(random_control(fit.noise)), count)
        # What fails on the fitting images will fail on others, but a success there says little.
        fit.score, self.fitting.doubts = score if held_out else None, score.warnings

    def _climb(self, start: int) -> tuple[Change, float]:
        """One start's result, and its success on the validation images or else its objective."""
        fitting, fit, objectives = self.fitting, self.fitting.fit, []
        for step, (pattern, (values, objective, faults)) in enumerate(self._one_start(), 1):
            fitting.spend(self.batch_size * len(fitting.backends), faults)
            fitting.latest = partial(pattern.change, values)
            objectives.append(objective)
            if step in self.epoch_ends:
                errors, success = fitting.validate(fitting.latest(), self.recipe.target)
                number = self.epoch_ends.index(step) + 1
                fit.history.append(Epoch(start, number, self._mean(objectives), errors))
                objectives = []
        return pattern.change(values), fit.history[-1].objective if success is None else success

    def _scoring_batches(self) -> tuple[list[Batch], bool]:
        """The held-out images or, if they are too few, some fitting images; and which it is."""
        agree = self.fitting.ranks.gather
        unseen = holding_out.without_copies(self.held_out, self.fitted, self.fitting.ranks)
        held_out = all(agree(len(unseen) >= holding_out.FEWEST_HELD_OUT))
        examples = [
            (image if image.shape == self.image_shape else self._shown(image[None])[0], label)
            for image, label in (unseen if held_out else self.first)
        ]
        size = self.batch_size if self.mixes else max(len(examples), 1)
        source = iter(examples)
        batches = [stream.take(source, size) for _ in range(len(examples) // size)]
        usable = batches and not self.data_free and holds_data(batches[0].images)
        return batches if all(agree(bool(usable))) else [], held_out

    def _shown(self, points: Tensor) -> Tensor:
        """Augmented, which may change their size."""
        augment = self.recipe.augment
        with rewinding(points.device):
            return points if augment is None else augment(points).clamp(*self.recipe.bounds)

    def _one_start(self) -> Iterator[tuple[Pattern, Outcome]]:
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
            with ExitStack() as stack:
                for backend in backends:
                    stack.enter_context(backend.smoothing(self.soft_relu))
                state, outcome = replay_step(backends[0], name, step, state, fresh, index, True)
            yield algorithm.pattern, outcome

    def _fresh(self, count: int) -> tuple[Tensor, Tensor]:
        points, labels = stream.take(self.examples, count)
        if self.held_out and holds_data(points):
            self.fitted.append(image_fingerprints(points))
        if labels is None and (self.recipe.target is not None or self._loss() == "dissimilarity"):
            labels = [0] * len(points)  # these need none
        return points, self.fitting.labels(points, labels)

    def _loss(self) -> Any:
        recipe, targeted = self.recipe, self.recipe.target is not None
        if self.data_free and not targeted and recipe.loss in ("auto", "margin"):
            return "dissimilarity"
        if recipe.loss == "auto":
            return "ce" if targeted else recipe.untargeted_loss
        return recipe.loss

    def _set_up(
        self, points: Tensor, labels: Tensor, remember: bool
    ) -> tuple[AscentSteps, AscentState]:
        """The first minibatch shows the size of the noise, and lets the networks prepare."""
        recipe, fitting = self.recipe, self.fitting
        shown = self._shown(points)
        self.image_shape = shown.shape[1:]
        self.targets: list[int | None] = []
        for backend in fitting.backends:
            images = fitting.space.normalize(shown.to(backend.device))
            target = recipe.target
            target = class_index(target, backend.class_names) if isinstance(target, str) else target
            goal_of(backend, images, labels, target)  # so that the first pass checks their range
            self.targets.append(None if target is None else int(torch.as_tensor(target)))
            backend.expect(images, self.steps)

        networks = [backend.model for backend in fitting.backends]
        gradients = self.steps * self.batch_size
        start = recipe.start(shown[:1], networks, gradients * fitting.ranks.size)
        self.soft_relu = start.soft_relu
        algorithm = AscentSteps(
            pattern=start.pattern,
            image_shape=self.image_shape,
            adam=start.adam,
            space=fitting.space,
            steps=self.steps,
            rate=start.rate,
            anneal=recipe.anneal,
            equalize=recipe.equalizes,
            loss=self._loss(),
            targets=tuple(self.targets),
            ranks=fitting.ranks,
        )
        memory = Memory.empty(points[0], 2 * self.batch_size, gradients) if remember else None
        return algorithm, algorithm.init(fitting.ranks.first(start.values), start.limits, memory)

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
