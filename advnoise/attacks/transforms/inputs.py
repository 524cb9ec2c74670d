"""Parts that change the points on their way to the model."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from advnoise.attacks.transforms.resampling import pixel_centres, resampled, uniform
from advnoise.threat.norms import per_image
from advnoise.threat.pixels import check_planar

# Ours: how far a window may stray beyond the places where it just fits, in sides of the image.
_STRAY = 0.05


@dataclass(frozen=True)
class DiverseInputs:
    r"""Shrink and pad at random (`Xie et al., 2019 <https://arxiv.org/abs/1803.06978>`_).

    The images of a batch share one draw. They keep their size, with zeros at a random offset.

    .. math::
        T(x) = \operatorname{pad}(\operatorname{resize}(x, s)) \text{ with probability } p,
        \text{ else } x; \qquad s \sim U(s_0, 1)

    Args:
        probability: :math:`p`, how often the images are changed.
        smallest: :math:`s_0`, the smallest side, as a share of the original.

    Example:
        >>> attack = advnoise.BIM(eps=16 / 255, input_transform=advnoise.DiverseInputs())
    """

    probability: float = 0.5
    smallest: float = 0.9

    def __post_init__(self) -> None:
        if not (0 <= self.probability <= 1 and 0 < self.smallest <= 1):
            raise ValueError("probability must lie in [0, 1], and smallest in (0, 1].")

    def __call__(self, images: Tensor) -> Tensor:
        check_planar(images, "DiverseInputs")
        chance, scale, down, across = torch.rand(4, device="cpu").tolist()
        if chance >= self.probability:
            return images
        scale = self.smallest + scale * (1 - self.smallest)
        size = [max(1, int(side * scale)) for side in images.shape[2:]]
        rows, columns = images.shape[2] - size[0], images.shape[3] - size[1]
        top, left = int(down * (rows + 1)), int(across * (columns + 1))
        shrunk = F.interpolate(images, size, mode="bilinear")
        return F.pad(shrunk, (left, columns - left, top, rows - top))


@dataclass(frozen=True, kw_only=True)
class Zoom:
    r"""Show each image through its own random window, which may be smaller or larger than it.

    It takes the resizing of `Xie et al., 2019 <https://arxiv.org/abs/1803.06978>`_ further, and
    both ways. With places :math:`u` measured from the middle in sides of the image, and zeros
    outside it:

    .. math::
        T(x)(u) = x(s \odot u + c), \qquad s = (f^a r^b, \; \pm f^a r^{-b}), \qquad
        a, b \sim U(-1, 1)

    Along each axis, :math:`c` is uniform within :math:`\pm (|1 - |s|| / 2 + 0.05)`.

    Args:
        factor: :math:`f`, the most that an image is enlarged or shrunk by.
        stretch: :math:`r`, the most that one axis then grows by, while the other shrinks.
        mirror: Swap left and right in half of the draws.

    Example:
        >>> attack = advnoise.BIM(eps=16 / 255, input_transform=advnoise.transfer.Zoom())
    """

    factor: float = 1.7
    stretch: float = 1.2
    mirror: bool = True

    def __post_init__(self) -> None:
        if not (1 <= self.factor < math.inf and 1 <= self.stretch < math.inf):
            raise ValueError("factor and stretch must be finite numbers, 1 or more.")

    def __call__(self, images: Tensor) -> Tensor:
        check_planar(images, "Zoom")
        count, _, height, width = images.shape
        scale, aspect, top, left, side = uniform(images, 5, count, 1)
        scale = (math.log(self.factor) * scale).exp()
        aspect = (math.log(self.stretch) * aspect).exp()
        down = _window(pixel_centres(images, height), scale * aspect, top)
        across = _window(pixel_centres(images, width), scale / aspect, left)
        across = across.where(side > 0, -across) if self.mirror else across
        return resampled(images, *torch.broadcast_tensors(down[:, :, None], across[:, None]))


def _window(places: Tensor, span: Tensor, position: Tensor) -> Tensor:
    return span * places + position * len(places) * ((1 - span).abs() / 2 + _STRAY)


@dataclass(frozen=True, kw_only=True)
class Fade:
    r"""Show the model a random share of each image's change.

    Another network feels a change less than the one that it was made for, so it should work at
    part of its strength. `Lin et al., 2020 <https://arxiv.org/abs/1908.06281>`_ scale the whole
    image; this scales only its distance from the clean :math:`x_0`.

    .. math:: T(x) = x_0 + \lambda (x - x_0), \qquad \lambda \sim U(\lambda_0, 1)

    Args:
        weakest: :math:`\lambda_0`, the smallest share.

    Example:
        It compares each pixel with the original, so it comes before any part that moves them:

        >>> parts = [advnoise.transfer.Fade(), advnoise.transfer.Zoom()]
        >>> attack = advnoise.BIM(eps=16 / 255, input_transform=parts)
    """

    weakest: float = 0.4

    def __post_init__(self) -> None:
        if not 0 <= self.weakest <= 1:
            raise ValueError(f"weakest must lie in [0, 1], not {self.weakest!r}.")

    def __call__(self, points: Tensor, *, origin: Tensor) -> Tensor:
        share = points.new_empty(len(points)).uniform_(self.weakest, 1)
        return origin.lerp(points, per_image(share, points))
