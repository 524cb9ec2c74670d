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
        decay: Lower the rate to zero along a cosine.
        random_start: Start from a random noise, not from zero.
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
    decay: bool = True
    random_start: bool = False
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
            "decay": False,
            "random_start": True,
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
            for noise in self._ascend(fitting, examples, plan, start):
                if not fit.noises:
                    fit.noise = noise
            fit.noises.append(noise)
            last = fit.history[-1]
            score = last.error.get(1, last.objective)
            if score > best or start == 0:
                fit.noise, best = noise, score

    def _plan(self, fitting: Fitting, share: Loader | None) -> _Plan:
        ranks, device = fitting.ranks, fitting.classifiers[0].device
        if self.epochs and share is not None:
            epoch = sum(ranks.gather(stream.size(share)))
            images = self.epochs * epoch
        else:
            budget = self.budget or (2000 if device is None or device.type == "cpu" else 20_000)
            images = budget // (self.starts * len(fitting.classifiers))
        if images < ranks.size:
            raise ValueError(
                f"budget={self.budget} is too small for the starts, networks and ranks."
            )
        # Many small steps beat few large ones, up to a few hundred steps.
        wanted = min(self.batch_size or min(images // 300, 256), images)
        batch_size = max(wanted // ranks.size, 1)
        steps = images // (batch_size * ranks.size)
        epochs = self.epochs or 1
        return _Plan(steps, batch_size, [max(steps * (n + 1) // epochs, 1) for n in range(epochs)])

    def _stand_ins(self, fitting: Fitting, count: int) -> Loader:
        channels, size = input_shape(fitting.classifiers[0].model)
        if self.shape is None and size is None:
            raise ValueError("Pass a loader or, for a data-free fit, shape= of one image.")
        return DataLoader(DeadLeaves(self.shape or (channels, *(size or ())), self.space, count))

    def _ascend(
        self, fitting: Fitting, examples: Iterator[stream.Example], plan: _Plan, start: int
    ) -> Iterator[Tensor]:
        """One start. It yields the noise after each step."""
        objectives = [self._objective() for _ in fitting.classifiers]
        pattern, values = None, []
        for step in range(plan.steps):
            images, labels = stream.take(examples, plan.batch_size)
            points = fitting.points(images)
            points = points if self.augment is None else self.augment(points).clamp(*self.bounds)
            pattern = pattern or _Pattern(self, points[:1], fitting)

            noisy, carry_back = pull_back(partial(pattern.added_to, points), pattern.tile)
            gradient = torch.zeros_like(points)
            for classifier, objective in zip(fitting.classifiers, objectives, strict=True):
                search = fitting.search(classifier, points, labels)
                probe = search.gradient(
                    noisy.to(classifier.device), partial(objective, search.goal)
                )
                gradient += probe.gradient.to(points.device)
                values.append(probe.loss.nanmean().to(points.device))
                fitting.spend(search, len(points))

            rate = (1 + math.cos(math.pi * step / plan.steps)) / 2 if self.decay else 1
            noise = pattern.step(fitting.ranks.mean(carry_back(gradient / len(points))), rate)
            yield noise
            for epoch in (n for n, end in enumerate(plan.epoch_ends, 1) if end == step + 1):
                mean = fitting.ranks.mean(torch.stack(values).nanmean())
                fitting.fit.history.append(
                    Epoch(
                        start,
                        epoch,
                        float(mean) if holds_data(mean) else math.nan,
                        self._validate(fitting, noise),
                    )
                )
            values = [] if step + 1 in plan.epoch_ends else values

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


class _Pattern:
    """The noise being learned: a tile repeated over the image, and its optimiser."""

    def __init__(self, settings: UniversalNoise, image: Tensor, fitting: Fitting) -> None:
        self._settings, self._shape, self._norm = settings, image.shape, NORMS[settings.norm]
        self._limits = [torch.as_tensor(limit).to(image) for limit in settings.limits or ()]
        self._side = None if image.ndim < 4 or self._limits else _tile_side(settings.tile, image)
        start = self._norm.sample(image) * settings.radius * settings.random_start
        self.tile = self._corner(self._project(start)).clone()
        if settings.random_start and fitting.ranks.size > 1:
            self.tile.copy_(fitting.ranks.gather(self.tile.cpu())[0])
        # The value of each pixel in a flat noise of size eps.
        amplitude = settings.radius / image.numel() ** (1 / self._norm.order)
        self._rate = settings.step_size or 0.8 * amplitude
        epsilon = 1e-8 / settings.space.width
        self._adam = torch.optim.Adam([self.tile], betas=settings.betas, eps=epsilon, maximize=True)

    def added_to(self, points: Tensor, tile: Tensor) -> Tensor:
        if points.shape[1:] != self._shape[1:]:
            raise ValueError(stream.MIXED_SIZES)
        return (points + self._repeat(tile)).clamp(*self._settings.bounds)

    def step(self, gradient: Tensor, rate: float) -> Tensor:
        """Climb, project, and give the whole noise."""
        self.tile.grad, self._adam.param_groups[0]["lr"] = gradient, rate * self._rate
        self._adam.step()
        noise = self._project(self._repeat(self.tile))
        self.tile.copy_(self._corner(noise))
        return noise[0].contiguous()

    def _project(self, noise: Tensor) -> Tensor:
        noise = noise.clamp(*self._limits) if self._limits else noise
        return self._norm.project(noise, self._settings.radius)

    def _corner(self, noise: Tensor) -> Tensor:
        return noise if self._side is None else noise[..., : self._side, : self._side]

    def _repeat(self, tile: Tensor) -> Tensor:
        if self._side is None:
            return tile
        height, width = self._shape[-2:]
        return tile.tile(-(-height // self._side), -(-width // self._side))[..., :height, :width]


def _tile_side(tile: int | Literal["auto"] | None, image: Tensor) -> int | None:
    if tile != "auto":
        return tile
    return 32 if min(image.shape[-2:]) >= 64 else None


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
