"""Universal noise by gradient ascent: the default recipe, and the paper's as a preset."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from advnoise._helpers.settings import check_count, check_positive
from advnoise.backends.kernels import pair
from advnoise.data.loaders import Loader
from advnoise.data.ranks import Distributed
from advnoise.engine.invariance import SMALLEST_PHOTOGRAPH
from advnoise.threat.norms import NORMS
from advnoise.universal.adam import ADAM_EPSILON, Adam
from advnoise.universal.ascent import Ascent
from advnoise.universal.augmentations import ResizeCropRotate
from advnoise.universal.base import Sources
from advnoise.universal.fitting import Fitting
from advnoise.universal.pattern import TiledNoise
from advnoise.universal.recipe import Recipe, Start
from advnoise.universal.signatures import RecipeOf


class _Defaults(NamedTuple):
    tile: int
    rate: float
    """Adam's, as a share of eps."""
    soft_relu: float | None
    eases_in: bool


# Ours, chosen on held-out fitting images. Any strong texture drowns an image's class, and a small
# tile learns one soonest. A given class needs room for its parts, and units that are off at first.
_UNTARGETED = _Defaults(tile=24, rate=0.8, soft_relu=None, eases_in=True)
_TARGETED = _Defaults(tile=112, rate=0.4, soft_relu=0.3, eases_in=False)


@dataclass(frozen=True, kw_only=True)
class UniversalNoise(Recipe):
    """One noise for all images, learned with Adam. :doc:`/universal-noise` explains the recipe.

    Args:
        eps: The bound, in pixel units. By default, 0.05 of the range.
        budget: The image-gradients to spend, over all starts, source networks and ranks.
            By default 2,000 on a CPU and 20,000 on a GPU.
        epochs: Passes over the loader for each start, in place of ``budget``.
        starts: Independent runs, of which the best is kept.
        batch_size: Images per step, whatever the loader's batch size. It grows with the budget.
        tile: The side of the square that is learned and repeated, or None for a full-size noise.
        step_size: Adam's rate, in pixel units. By default, in proportion to ``eps``.
        betas: Adam's decay rates.
        anneal: Lower the rate to zero along a cosine, and start with the noise weakened and the
            tile displaced at random.
        random_start: Start from a random noise, not from zero.
        replay: The share of each step's images that are earlier ones, not fooled yet.
        equalize: Scale each image's gradient to the same length. By default, only with a target.
        loss: ``"margin"``, ``"ce"``, or a function as for :class:`BIM`. By default, ``"ce"`` with a
            target and ``"margin"`` without.
        soft_relu: As for :class:`BIM`, or None for true gradients. By default, only with a target.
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

    tile: int | Literal["auto"] | None = "auto"
    soft_relu: float | Literal["auto"] | None = "auto"
    random_start: bool = False
    limits: tuple[float | Tensor, float | Tensor] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("tile", None if self.tile == "auto" else self.tile)
        check_positive("soft_relu", None if self.soft_relu == "auto" else self.soft_relu)
        if self.limits and not torch.le(*map(torch.as_tensor, self.limits)).all():
            raise ValueError("limits must be (lower, upper), with lower <= upper everywhere.")

    @classmethod
    def paper(cls, **settings: Any) -> Self:
        """The method of Karpenko and Ovchinnikov (2021). Any setting can be overridden.

        The paper states neither its batch size (32 here) nor its number of starts (one here).

        Args:
            settings: Any of :class:`UniversalNoise`, in place of the paper's.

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
            "equalize": False,
            "loss": "ce",
            "soft_relu": None,
            "augment": ResizeCropRotate(),
        }
        return cls(**(recipe | settings))

    def for_fixed_places(self) -> Self:
        recipe = super().for_fixed_places()
        return replace(recipe, tile=None) if self.tile == "auto" else recipe

    def learn(self, fitting: Fitting, loader: Loader | None) -> None:
        Ascent(self, fitting, loader).run()

    def start(self, image: Tensor, networks: Sequence[nn.Module], gradients: int) -> Start:
        norm, shortest = NORMS[self.norm], min(image.shape[-2:])
        usual = _UNTARGETED if self.target is None else _TARGETED
        side = _tile_side(usual.tile, networks, shortest) if self.tile == "auto" else self.tile
        side = None if side is None or image.ndim < 4 or self.limits else min(side, shortest)
        return Start(
            TiledNoise(image.shape, side, norm, self.radius, self.space, usual.eases_in),
            self.radius * norm.sample(image) if self.random_start else torch.zeros_like(image),
            Adam((*self.betas,), ADAM_EPSILON / self.space.span, self.norm == "linf"),
            self.step_size or usual.rate * norm.per_value(self.radius, image.numel()),
            tuple(torch.as_tensor(one, dtype=image.dtype).to(image) for one in self.limits or ()),
            usual.soft_relu if self.soft_relu == "auto" else self.soft_relu,
        )


def _tile_side(least: int, networks: Sequence[nn.Module], shortest: int) -> int | None:
    """A tile spans whole patches of a vision transformer, which are a convolution's stride."""
    layers = (layer for network in networks for layer in network.modules())
    strides = [pair(layer.stride)[0] for layer in layers if isinstance(layer, nn.Conv2d)]
    patch: int = max(strides, default=1)
    return math.ceil(least / patch) * patch if shortest >= SMALLEST_PHOTOGRAPH else None


@RecipeOf(UniversalNoise)
def universal_noise(
    model: Sources,
    loader: Loader | None = None,
    *,
    progress: bool | None = None,
    distributed: Distributed = True,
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
    recipe = UniversalNoise(**settings)
    noise: Tensor = recipe.fit(model, loader, progress=progress, distributed=distributed)
    return noise
