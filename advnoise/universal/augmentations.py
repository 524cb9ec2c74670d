"""Random changes to a batch of fitting images. They run on the model's device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advnoise.engine.invariance import are_photographs
from advnoise.threat.norms import pick
from advnoise.threat.pixels import check_planar


def shifted_far(images: Tensor) -> Tensor:
    return images.roll([side // 4 for side in images.shape[-2:]], (-2, -1))


def jitter(images: Tensor) -> Tensor:
    """Mirror and shift photographs, so that each meets the tile in a new way at every visit."""
    if not are_photographs(images):
        return images  # small images are often digits or signs, which a mirror would change
    mirrored = pick(torch.rand(len(images), device=images.device) < 0.5, images.flip(-1), images)
    reach = min(images.shape[-2:]) // 14
    return rolled(mirrored, torch.randint(-reach, reach + 1, (2,), device=images.device))


def rolled(images: Tensor, shifts: Tensor) -> Tensor:
    """``roll`` along the last two axes, by amounts that stay on the device."""
    rows, columns = (
        (torch.arange(side, device=images.device) - shift) % side
        for side, shift in zip(images.shape[-2:], shifts, strict=True)
    )
    return images.index_select(-2, rows).gather(-1, columns.expand_as(images))


@dataclass(frozen=True)
class ResizeCropRotate:
    """Karpenko and Ovchinnikov's augmentation: resize to 256, crop 224 at random, and rotate.

    Args:
        size: The side of the crop, and so of the noise. By default, that of the images. They are
            first resized to 256/224 of it.
        degrees: The largest rotation, which the paper does not state.
    """

    size: int | None = None
    degrees: float = 15

    def __call__(self, images: Tensor) -> Tensor:
        from torchvision.transforms import v2

        check_planar(images, "ResizeCropRotate")
        size = images.shape[2:] if self.size is None else (self.size, self.size)
        resized = v2.Resize([round(side * 256 / 224) for side in size])(images)
        crop = v2.RandomCrop(size)
        rotate = v2.RandomRotation(self.degrees, v2.InterpolationMode.BILINEAR)
        return torch.stack([rotate(crop(image)) for image in resized])
