"""A universal patch: the fit of a noise, with a placement in place of a norm ball."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor, nn

from advnoise._helpers.settings import check_count
from advnoise.data.loaders import Loader
from advnoise.data.ranks import Distributed
from advnoise.threat.norms import NormName
from advnoise.threat.patch import Patch, Placement
from advnoise.threat.pixels import Bounds, Normalization, check_planar
from advnoise.universal.adam import ADAM_EPSILON, Adam
from advnoise.universal.ascent import Ascent
from advnoise.universal.base import Sources
from advnoise.universal.fitting import Fitting
from advnoise.universal.pattern import PlacedPatch
from advnoise.universal.recipe import Recipe, Start

_RATE = 0.15  # of the pixels' range; ours, chosen on held-out fitting images


@dataclass(frozen=True, kw_only=True)
class UniversalPatch(Recipe):
    r"""One patch for all images (`Brown et al., 2017 <https://arxiv.org/abs/1712.09665>`_).

    .. math:: \max_p \; \mathbb{E}_{x, T} \; L(f(T(x, p)))

    where :math:`T` is a random placement of the patch :math:`p` on the image :math:`x`.

    Args:
        size: Its side in pixels, or its height and width.
        placement: How it lands on an image. For a patch that will be printed, give it a rotation,
            scale and lighting.
        step_size: Adam's rate, as a share of the pixels' range.
        loss: As for :class:`UniversalNoise`, but by default cross-entropy wherever there are images.
        anneal: Lower the rate to zero along a cosine.
        target, budget, epochs, starts, batch_size, betas, replay, equalize, augment, shape, bounds, normalization, seed:
            As for :class:`UniversalNoise`.

    Example:
        >>> patch = advnoise.UniversalPatch(size=(8, 12), target=2, budget=32).fit(model, loader)
        >>> patch.shape
        torch.Size([3, 8, 12])
    """  # noqa: E501

    size: int | tuple[int, int]
    placement: Placement = field(default_factory=Placement)
    # Its size is its only bound.
    eps: float = field(default=0, init=False, repr=False)
    norm: NormName = field(default="l0", init=False, repr=False)

    norms: ClassVar[tuple[str, ...]] = ("l0",)
    untargeted_loss: ClassVar[str] = "ce"  # with the margin, some seeds stay weak

    def __post_init__(self) -> None:
        self.space.check_finite("A patch")
        if len(self._sides) != 2:
            raise ValueError(f"size must be a side, or (height, width), not {self.size}.")
        for side in self._sides:
            check_count("size", side)
        super().__post_init__()

    @property
    def _sides(self) -> tuple[int, ...]:
        return (*self.size,) if isinstance(self.size, Sequence) else (self.size, self.size)

    def learn(self, fitting: Fitting, loader: Loader | None) -> None:
        Ascent(self, fitting, loader).run()

    def start(self, image: Tensor, networks: Sequence[nn.Module], gradients: int) -> Start:
        check_planar(image, "A patch")
        grey = image.new_full((*image.shape[:2], *self._sides), 0.5)
        self.placement.check_fits(grey.shape[1:], image)
        return Start(
            PlacedPatch(self.placement, self.target, self.space),
            grey,
            Adam((*self.betas,), ADAM_EPSILON, per_component=True),
            self.step_size or _RATE,
        )


def universal_patch(
    model: Sources,
    loader: Loader | None = None,
    *,
    size: int | tuple[int, int],
    target: int | str | None = None,
    budget: int | None = None,
    placement: Placement | None = None,
    bounds: Bounds = (0, 1),
    normalization: Normalization | None = None,
    seed: int | None = None,
    progress: bool | None = None,
    distributed: Distributed = True,
) -> Patch:
    """Fit one patch that fools the model wherever it lands.

    :class:`UniversalPatch` has more settings.

    Args:
        model: The source network, or a list or dict of them to fool at once.
        loader: The fitting images, with or without labels. Without one, the fit is data-free.
        size: Its side in pixels, or its height and width.
        target: The class to cause, as an index or a name. Without it, any wrong class will do.
        budget: The image-gradients to spend. By default 2,000 on a CPU and 20,000 on a GPU.
        placement: How it lands on an image. By default upright, at its own size, anywhere.
        bounds, normalization, seed: As for :class:`Attack`.
        progress, distributed: As for :func:`evaluate`.

    Example:
        >>> patch = advnoise.universal_patch(model, loader, size=12, target=2, budget=50, seed=0)
        >>> patched = advnoise.apply_patch(images, patch, seed=0)
    """
    recipe = UniversalPatch(
        size=size,
        target=target,
        budget=budget,
        placement=placement or Placement(),
        bounds=bounds,
        normalization=normalization,
        seed=seed,
    )
    patch: Patch = recipe.fit(model, loader, progress=progress, distributed=distributed)
    return patch
