"""Universal noise by gradient ascent: the default recipe, and the paper's as a preset."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from typing_extensions import Self

from advnoise.core.classifier import pull_back
from advnoise.core.goal import Goal
from advnoise.core.losses import Loss
from advnoise.core.norms import NORMS
from advnoise.core.pixels import holds_data
from advnoise.core.settings import check_choice, check_count, check_positive
from advnoise.data.loaders import Loader
from advnoise.evaluation import evaluate
from advnoise.models import input_shape
from advnoise.universal import stream
from advnoise.universal.augmentations import ResizeCropRotate, jitter
from advnoise.universal.base import Epoch, Fitting, Sources, Universal
from advnoise.universal.objectives import SoftMargin, cross_entropy
from advnoise.universal.pattern import Adam, Pattern
from advnoise.universal.replay import Replay
from advnoise.universal.synthetic import DeadLeaves


class _Plan(NamedTuple):
    steps: int
    batch_size: int
    """Images per step on each rank."""
    epoch_ends: list[int]


@dataclass(frozen=True, kw_only=True)
class UniversalNoise(Universal):
    """One noise for all images, learned with Adam. :doc:`/universal-noise` explains the recipe.

    Args:
        eps: The bound, in pixel units. By default, 0.05 of the range.
        budget: The image-gradients to spend, over all starts, source networks and ranks.
            By default 2,000 on a CPU and 20,000 on a GPU.
        epochs: Passes over the loader for each start, in place of ``budget``.
        starts: Independent runs, of which the best is kept.
        batch_size: Images per step, whatever the loader's batch size. It grows with the budget.
        tile: The side of the patch that is learned and repeated, or None for a full-size noise.
        step_size: Adam's rate, in pixel units. By default, in proportion to ``eps``.
        betas: Adam's decay rates.
        anneal: Lower the rate to zero along a cosine, and start with the noise weakened and the
            tile displaced at random.
        random_start: Start from a random noise, not from zero.
        replay: The share of each step's images that are earlier ones, not fooled yet.
        loss: ``"margin"``, ``"ce"``, or a function as for :class:`BIM`.
        augment: A random change of a batch of pixels, or None.
        limits: ``(lower, upper)`` for each component of the noise, within ``eps``. Zeros protect
            a region. They make the noise full-size.
        shape: The shape of one image, for a data-free fit. ``models.load`` networks know theirs.
        norm, target, bounds, normalization, seed: As for :class:`Attack`, with a single target.

    Example:
        >>> fit = advnoise.UniversalNoise(budget=32, seed=0).run(model, loader)
        >>> fit.noise.shape, fit.gradients
        (torch.Size([3, 32, 32]), 32)
    """

    epochs: int | None = None
    starts: int = 1
    batch_size: int | None = None
    tile: int | Literal["auto"] | None = "auto"
    step_size: float | None = None
    betas: tuple[float, float] = (0.5, 0.999)
    anneal: bool = True
    random_start: bool = False
    replay: float = 0.5
    loss: Literal["margin", "ce"] | Loss = "margin"
    augment: Callable[[Tensor], Tensor] | None = jitter
    limits: tuple[float | Tensor, float | Tensor] | None = field(default=None, repr=False)
    shape: Sequence[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("epochs", "starts", "batch_size"):
            check_count(name, getattr(self, name))
        check_count("tile", None if self.tile == "auto" else self.tile)
        check_positive("step_size", self.step_size)
        if not callable(self.loss):
            check_choice("loss", self.loss, ("margin", "ce"))
        if not 0 <= self.replay < 1:
            raise ValueError(f"replay must lie in [0, 1), not {self.replay}.")
        if self.epochs and self.budget:
            raise ValueError("Give budget or epochs, not both.")
        if (
            self.limits
            and not (torch.as_tensor(self.limits[0]) <= torch.as_tensor(self.limits[1])).all()
        ):
            raise ValueError("limits must be (lower, upper), with lower <= upper everywhere.")

    @classmethod
    def paper(cls, **settings: Any) -> Self:
        """The method of Karpenko and Ovchinnikov (2021). Any setting can be overridden.

        The paper states neither its batch size (32 here) nor its number of starts (one here).

        Example:
            >>> recipe = advnoise.UniversalNoise.paper(epochs=2, starts=2)
            >>> len(recipe.run(model, loader, validation_loader=loader).history)
            4
        """
        low, high = settings.get("bounds", (0, 1))
        recipe: dict[str, Any] = {
            "epochs": None if "budget" in settings else 20,
            "batch_size": 32,
            "tile": None,
            "step_size": 0.01 * (high - low),
            "betas": (0.9, 0.999),
            "anneal": False,
            "random_start": True,
            "replay": 0,
            "loss": "ce",
            "augment": ResizeCropRotate(),
        }
        return cls(**(recipe | settings))

    def learn(self, fitting: Fitting, loader: Loader | None) -> None:
        if loader is None and self.epochs:
            raise ValueError("A data-free fit has no epochs. Give budget= instead.")
        share = None if loader is None else fitting.ranks.share(loader)
        plan = self._plan(fitting, share)
        needed = self.starts * plan.steps * plan.batch_size
        fitting.bar.reset(needed * len(fitting.classifiers) * fitting.ranks.size)
        examples = stream.examples(
            self._stand_ins(fitting, needed) if share is None else share, needed, fitting.predict
        )

        fit, best = fitting.fit, -math.inf
        for start in range(self.starts):
            values = []
            for step, (noise, value) in enumerate(self._ascend(fitting, examples, plan), 1):
                fit.noise = fit.noise if fit.noises else noise
                values.append(value)
                if step in plan.epoch_ends:
                    mean = fitting.ranks.mean(torch.stack(values).nanmean())
                    objective, values = float(mean) if holds_data(mean) else math.nan, []
                    epoch = plan.epoch_ends.index(step) + 1
                    fit.history.append(
                        Epoch(start, epoch, objective, self._validate(fitting, noise))
                    )
            score = fit.history[-1].error.get(1, objective)
            if score > best:
                fit.noise, best = noise, score
            fit.noises.append(noise)

    def _plan(self, fitting: Fitting, share: Loader | None) -> _Plan:
        ranks, device = fitting.ranks, fitting.device
        if self.epochs and share is not None:
            epoch = sum(ranks.gather(stream.size(share)))
            images = self.epochs * epoch
        else:
            budget = self.budget or (2000 if device is None or device.type == "cpu" else 20_000)
            images = epoch = budget // (self.starts * len(fitting.classifiers))
        if epoch < ranks.size:
            raise ValueError(
                f"budget={self.budget} is too small for the starts, networks and ranks."
            )
        # Many small steps beat few large ones, up to a few hundred steps.
        wanted = min(self.batch_size or min(images // 300, 256), epoch)
        batch_size = max(wanted // ranks.size, 1)
        steps = images // (batch_size * ranks.size)
        epochs = self.epochs or 1
        return _Plan(steps, batch_size, [steps * (n + 1) // epochs for n in range(epochs)])

    def _stand_ins(self, fitting: Fitting, count: int) -> Loader:
        channels, size = input_shape(fitting.classifiers[0].model)
        if self.shape is None and size is None:
            raise ValueError("Pass a loader or, for a data-free fit, shape= of one image.")
        return DataLoader(DeadLeaves(self.shape or (channels, *(size or ())), self.space, count))

    def _ascend(
        self, fitting: Fitting, examples: Iterator[stream.Example], plan: _Plan
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """One start. After each step, it yields the noise and the objective that it climbed."""
        objectives = [self._objective() for _ in fitting.classifiers]
        adam = Adam(self.betas, 1e-8 / self.space.width, NORMS[self.norm].order == math.inf)
        supply = Replay(examples, fitting, plan.steps, plan.batch_size, self.replay)
        pattern = None
        for step, (points, labels) in enumerate(supply):
            points = points if self.augment is None else self.augment(points).clamp(*self.bounds)
            pattern = pattern or self._pattern(points[:1], fitting)
            progress = step / plan.steps if self.anneal else 1
            noisy, carry_back = pull_back(
                partial(self._add, pattern, points, progress), pattern.tile
            )

            gradient, value = torch.zeros_like(points), points.new_zeros(())
            for classifier, objective in zip(fitting.classifiers, objectives, strict=True):
                search = fitting.search(classifier, points, labels)
                probe = search.gradient(
                    noisy.to(classifier.device), partial(objective, search.goal)
                )
                gradient += probe.gradient.to(points.device) / len(points)
                value += probe.loss.nanmean().to(points.device) / len(objectives)
                supply.judge(search.goal, probe.logits)
                fitting.spend(search, len(points))

            # By default, the rate is in proportion to the pixels of a flat noise of size eps.
            rate = self.step_size or 0.8 * self.radius / points[0].numel() ** (
                1 / NORMS[self.norm].order
            )
            rate *= (1 + math.cos(math.pi * progress)) / 2 if self.anneal else 1
            pattern.move(rate * adam.direction(fitting.ranks.mean(carry_back(gradient))))
            yield pattern.noise, value

    def _add(self, pattern: Pattern, points: Tensor, progress: float, tile: Tensor) -> Tensor:
        """Early in a run the noise is weakened and displaced, so that it must not be brittle."""
        displaced = float(torch.rand((), device="cpu")) > 2 * progress
        noise = (0.6 + 0.4 * progress) * pattern.view(tile, points, displaced)
        return (points + noise).clamp(*self.bounds)

    def _pattern(self, image: Tensor, fitting: Fitting) -> Pattern:
        norm, start = NORMS[self.norm], torch.zeros_like(image)
        if self.random_start:
            drawn = self.radius * norm.sample(image)
            start = fitting.ranks.mean(drawn * fitting.ranks.size * (fitting.ranks.rank == 0))
        side = (32 if min(image.shape[-2:]) >= 64 else None) if self.tile == "auto" else self.tile
        side = None if image.ndim < 4 or self.limits else side and min(side, *image.shape[-2:])
        limits = [
            torch.as_tensor(limit, dtype=image.dtype).to(image.device)
            for limit in self.limits or ()
        ]
        return Pattern(start, side, norm, self.radius, limits)

    def _objective(self) -> Callable[[Goal, Tensor], Tensor]:
        if self.loss == "margin":
            return SoftMargin()
        loss = self.loss if callable(self.loss) else cross_entropy
        return lambda goal, logits: goal.objective(loss)(logits)

    def _validate(self, fitting: Fitting, noise: Tensor) -> dict[int, float]:
        if fitting.validation is None:
            return {}
        shared: dict[str, Any] = {
            "progress": False,
            "distributed": fitting.ranks.size > 1,
            **vars(self.space),
        }
        reports = [
            evaluate(c.model, fitting.validation, noise, **shared) for c in fitting.classifiers
        ]
        return {k: float(rate) for k, rate in sum(reports[1:], reports[0]).error.items()}


def universal_noise(
    model: Sources,
    loader: Loader | None = None,
    *,
    progress: bool | None = None,
    distributed: bool = True,
    **settings: Any,
) -> Tensor:
    """Fit one noise that fools the model on most images. It is shaped like one image.

    Args:
        model: The source network, or a list or dict of them to fool at once.
        loader: The fitting images, with or without labels. Without one, the fit is data-free.
        progress, distributed: As for :func:`evaluate`.
        settings: Those of :class:`UniversalNoise`, such as ``eps``, ``budget`` and ``seed``.

    Example:
        >>> noise = advnoise.universal_noise(model, loader, eps=10 / 255, budget=50, seed=0)
        >>> adversarial = advnoise.apply_noise(images, noise)
    """
    return UniversalNoise(**settings).fit(model, loader, progress=progress, distributed=distributed)
