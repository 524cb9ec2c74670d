"""Block shuffle and rotation, as one resampling of the batch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from advnoise._helpers.settings import check_count
from advnoise.attacks.transforms.resampling import pixel_centres, resampled, uniform
from advnoise.threat.norms import pick
from advnoise.threat.pixels import check_planar


@dataclass(frozen=True, kw_only=True)
class BlockShuffle:
    r"""Block shuffle and rotation, or BSR (`Wang et al., 2024 <https://arxiv.org/abs/2308.10299>`_).

    As in the TransferAttack benchmark, a random axis is cut into strips, which are shuffled. Each
    is turned about its centre, over zeros, and is then cut and shuffled along the other axis.
    Every image gets its own draw of the :math:`n` widths of each cut, and of the angles:

    .. math:: w_i \propto U(1, 2), \qquad \theta_i \sim U(-\tau, \tau)

    Args:
        blocks: :math:`n`, the pieces along each axis.
        degrees: :math:`\tau`, the largest turn of a strip.

    Example:
        The benchmark's attack, which takes 200 gradients an image:

        >>> bsr = advnoise.BIM(
        ...     eps=16 / 255,
        ...     step_size=1.6 / 255,
        ...     input_transform=advnoise.transfer.BlockShuffle(),
        ...     draws=20,
        ...     gradient_transforms=[advnoise.Momentum()],
        ... )
    """

    blocks: int = 3
    degrees: float = 24

    def __post_init__(self) -> None:
        check_count("blocks", self.blocks)
        if not 0 <= self.degrees <= 180:
            raise ValueError(f"degrees must lie in [0, 180], not {self.degrees!r}.")

    def __call__(self, images: Tensor) -> Tensor:
        check_planar(images, "BlockShuffle")
        height, width = images.shape[2:]
        down, across, inside = self._strips(images, height, width)
        other_across, other_down, other_inside = self._strips(images, width, height)
        by_rows = uniform(images, len(images)) > 0
        down, across = pick(by_rows, down, other_down.mT), pick(by_rows, across, other_across.mT)
        return resampled(images, down, across) * pick(by_rows, inside, other_inside.mT)[:, None]

    def _strips(self, images: Tensor, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """For strips of rows: where each pixel comes from, and how much of that is in its strip."""
        count = len(images)
        down, strip, ends, heights = self._shuffled(images, height, count)
        across = self._shuffled(images, width, count, self.blocks)[0]
        across = across.gather(1, strip[..., None].expand(-1, -1, width))
        angles = math.radians(self.degrees) * uniform(images, count, self.blocks)
        middle, half, cos, sin = (
            of_strips.gather(1, strip)[..., None]
            for of_strips in (ends - heights / 2, heights / 2, angles.cos(), angles.sin())
        )
        down = down[..., None] - middle
        down, across = cos * down - sin * across, sin * down + cos * across
        return middle + down, across, (half + 0.5 - down.abs()).clamp(0, 1)

    def _shuffled(self, like: Tensor, length: int, *shape: int) -> tuple[Tensor, ...]:
        """Cut and shuffle lines of pixels.

        This gives each pixel's source and piece, and where each piece ended and how long it is.
        """
        shares = (3 + uniform(like, *shape, self.blocks)).cumsum(-1)
        ends = (length * shares / shares[..., -1:]).round()
        sizes = ends.diff(prepend=torch.zeros_like(ends[..., :1]))
        order = uniform(like, *shape, self.blocks).argsort()
        ends, sizes = ends.gather(-1, order) - length / 2, sizes.gather(-1, order)
        new_ends, places = sizes.cumsum(-1) - length / 2, pixel_centres(like, length)
        piece = (places[:, None] > new_ends[..., None, :]).sum(-1)
        return places + (ends - new_ends).gather(-1, piece), piece, ends, sizes
