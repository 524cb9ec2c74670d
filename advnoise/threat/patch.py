"""A patch, and putting it on images."""

import math
import operator
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from advnoise._helpers.state import seeded
from advnoise._helpers.torch_private import holds_data
from advnoise.threat.pixels import (
    Bounds,
    Normalization,
    PixelSpace,
    check_planar,
    clamped,
    in_layout_of,
)


@dataclass(frozen=True, kw_only=True)
class Placement:
    """How a patch lands on an image. Each image gets its own draw, and the patch stays whole.

    Args:
        position: The row and column of its top left corner before any turn or scaling, which keep
            its centre. By default, anywhere.
        rotation: The largest turn either way, in degrees.
        scale: The least and the greatest factor on its size.
        lighting: The largest change of its brightness, as a share of the pixels' range, and of its
            contrast.

    Example:
        >>> printed = advnoise.Placement(rotation=20, scale=(0.8, 1.2), lighting=0.1)
    """

    position: tuple[int, int] | None = None
    rotation: float = 0
    scale: tuple[float, float] = (1, 1)
    lighting: float = 0

    def __post_init__(self) -> None:
        if not (0 <= self.rotation <= 180 and 0 <= self.lighting < 1):
            raise ValueError("rotation must lie in [0, 180] degrees, and lighting in [0, 1).")
        scale = torch.as_tensor(self.scale, dtype=torch.float64)
        if scale.shape != (2,) or not 0 < scale[0] <= scale[1] < math.inf:
            raise ValueError(f"scale must be (least, greatest), both above zero, not {self.scale}.")
        # As plain numbers, which hash and save.
        plain = {"scale": (*scale.tolist(),)}
        vars(self).update(plain, rotation=float(self.rotation), lighting=float(self.lighting))
        if self.position is not None:
            position = torch.as_tensor(self.position)
            if position.shape != (2,) or position.is_floating_point():
                raise ValueError(f"position must be (row, column) in pixels, not {self.position}.")
            vars(self).update(position=(*position.tolist(),))

    def check_fits(self, patch: torch.Size, images: Tensor) -> None:
        """Refuse images on which some draw would leave part of a patch of this shape outside."""
        check_planar(images, "A patch")
        channels, height, width = patch
        if images.shape[1] != channels:
            raise ValueError(
                f"The patch has {channels} channels, but images have {images.shape[1]}."
            )
        for axis, (along, across) in enumerate([(height, width), (width, height)]):
            # The extent grows with the turn until the diagonal lies along the axis.
            turn = min(math.radians(self.rotation), math.atan2(across, along))
            extent = self.scale[1] * (along * math.cos(turn) + across * math.sin(turn))
            side = images.shape[2 + axis]
            centre = side / 2 if self.position is None else self.position[axis] + along / 2
            if extent / 2 > min(centre, side - centre) + 1e-6:
                raise ValueError(
                    f"A patch of {height} x {width} pixels does not fit into images of "
                    f"{images.shape[2]} x {images.shape[3]} with {self}."
                )

    def paste(self, points: Tensor, pixels: Tensor, space: PixelSpace) -> Tensor:
        """The points with the patch, or a patch each, on them. It reads nothing on the host."""
        draws = torch.rand(6, len(points), 1, 1, device=points.device).to(points.dtype)
        contrast, brightness = self.lighting * (2 * draws[4:, ..., None] - 1)
        lit = clamped(pixels + contrast * (pixels - 0.5) + brightness, 0, 1)
        opaque = torch.cat([lit, torch.ones_like(lit[:, :1])], 1)
        grid = self._grid(points.shape[2:], pixels.shape[-2:], draws[:4])
        mode = "nearest" if self._keeps_pixels else "bilinear"
        warped = F.grid_sample(opaque, grid, mode, align_corners=False)
        colour, cover = warped[:, :-1], warped[:, -1:].detach()
        pasted = (1 - cover) * points + cover * space.bounds[0] + space.width * colour
        return pasted if self._keeps_pixels else clamped(pasted, *space.bounds)

    @property
    def _keeps_pixels(self) -> bool:
        return self.rotation == 0 and self.scale == (1, 1)

    def _grid(self, image: torch.Size, patch: torch.Size, draws: Tensor) -> Tensor:
        """For each pixel of each image, where it lies in the patch, which spans -1 to 1."""
        turn = math.radians(self.rotation) * (2 * draws[2] - 1)
        scale = self.scale[0] + (self.scale[1] - self.scale[0]) * draws[3]
        cos, sin, offsets = turn.cos(), turn.sin(), []
        for axis, side in enumerate(image):
            extent = scale * (patch[axis] * cos.abs() + patch[1 - axis] * sin.abs())
            if self.position is not None:
                centre = torch.full_like(extent, self.position[axis] + patch[axis] / 2)
            else:
                places = (side - extent).floor().clamp_min(0) + 1
                centre = (draws[axis] * places).floor() + extent / 2
            pixels = torch.arange(side, dtype=draws.dtype, device=draws.device) + 0.5
            offsets.append((pixels.unsqueeze(1 - axis) - centre) / scale)
        down, right = offsets
        across, along = cos * right + sin * down, cos * down - sin * right
        return torch.stack([2 * across / patch[1], 2 * along / patch[0]], -1)


@dataclass(frozen=True, eq=False)
class Patch:
    """A picture that replaces a part of each image. :func:`universal_patch` fits one.

    Args:
        pixels: Shape (C, H, W). They lie in [0, 1], whatever the bounds of the images.
        placement: How it lands on an image.
        target: The class that it is meant to cause, whose rate :func:`evaluate` then reports.

    Example:
        >>> sticker = advnoise.Patch(torch.rand(3, 8, 8), placement=advnoise.Placement(rotation=30))
    """

    pixels: Tensor = field(repr=False)
    placement: Placement = field(default=Placement(), kw_only=True)
    target: int | str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        pixels = self.pixels
        if not (isinstance(pixels, Tensor) and pixels.is_floating_point()):
            raise TypeError("A patch's pixels must be a floating-point tensor.")
        if pixels.ndim != 3 or not pixels.numel():
            raise ValueError(f"A patch has shape (C, H, W), not {tuple(pixels.shape)}.")
        if holds_data(pixels) and not 0 <= pixels.min() <= pixels.max() <= 1:
            raise ValueError("A patch's pixels lie in [0, 1], whatever the bounds of the images.")
        if not isinstance(self.target, str | None):
            vars(self).update(target=operator.index(self.target))

    @property
    def shape(self) -> torch.Size:
        return self.pixels.shape

    def settings(self) -> dict[str, Any]:
        """All but the pixels, as plain values for a file."""
        return {"placement": asdict(self.placement), "target": self.target}

    @classmethod
    def of(cls, pixels: Tensor, settings: dict[str, Any]) -> "Patch":
        return cls(pixels, placement=Placement(**settings["placement"]), target=settings["target"])


def apply_patch(
    images: Tensor,
    patch: Patch | Tensor,
    *,
    placement: Placement | None = None,
    bounds: Bounds = (0, 1),
    normalization: Normalization | None = None,
    seed: int | None = None,
) -> Tensor:
    """Put a patch on every image, each at its own random place. Other pixels stay bit for bit.

    Args:
        images: A batch, or one image.
        patch: A :class:`Patch`, or its pixels alone.
        placement: Replaces the patch's own.
        bounds: The range of the pixels.
        normalization: ``(mean, std)``, if the images are normalised. They come back so.
        seed: Makes the places repeatable, and leaves the global generators untouched.

    Example:
        >>> patched = advnoise.apply_patch(images, torch.ones(3, 8, 8), seed=0)
        >>> (patched == 1).all(1).sum((1, 2))
        tensor([64, 64, 64, 64])
    """
    patch = patch if isinstance(patch, Patch) else Patch(patch)
    space, placement = PixelSpace(bounds, normalization), placement or patch.placement
    space.check_finite("A patch")
    batch = images[None] if isinstance(images, Tensor) and images.ndim == 3 else images
    origin = space.points(batch)
    placement.check_fits(patch.shape, origin)
    with seeded(seed, origin.device):
        points = placement.paste(origin, patch.pixels.detach().to(origin), space)
    changed = torch.where(points == origin, batch.detach(), space.normalize(points))
    return in_layout_of(images, changed.reshape(images.shape))
