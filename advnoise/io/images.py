"""Saving images without loss."""

import io
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from advnoise._helpers.files import collision_key, write_atomically
from advnoise.threat.pixels import Bounds, Normalization, PixelSpace
from advnoise.threat.threat import round_inwards

_LOSSLESS = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".bmp": "BMP"}


def save_images(
    images: Tensor,
    paths: Sequence[str | PathLike[str]],
    *,
    originals: Tensor | None = None,
    bounds: Bounds = (0, 1),
    normalization: Normalization | None = None,
    overwrite: bool = False,
) -> Tensor:
    """Write grey or RGB images as lossless 8-bit files, and give back the pixels as saved.

    Images from an attack with ``eight_bit=True`` are saved exactly. For any others, pass the
    ``originals``: each pixel is then rounded towards its original, so the change stays within
    ``eps``. Measure success on what this function returns.

    Args:
        images: Shape (N, 1 or 3, H, W).
        paths: One PNG, TIFF or BMP file for each.
        originals: The clean 8-bit images.
        bounds, normalization: As for :class:`~advnoise.Attack`.
        overwrite: Allow replacing existing files.

    Example:
        >>> clean = (images[:1] * 255).round() / 255
        >>> adversarial = advnoise.pgd(model, clean, eps=0.03, eight_bit=True)
        >>> saved = advnoise.io.save_images(adversarial, [folder / "first.png"])
        >>> torch.equal(saved, adversarial)
        True
    """
    space = PixelSpace(bounds, normalization)
    points, files = space.points(images), [Path(path) for path in paths]
    if images.ndim != 4 or images.shape[1] not in (1, 3) or len(images) != len(files):
        raise ValueError(
            f"{len(files)} paths need shape ({len(files)}, 1 or 3, H, W), not {(*images.shape,)}."
        )
    check_destinations(files, overwrite)
    origin = points if originals is None else space.points(originals).to(points)
    if origin.shape != points.shape or not space.on_grid(origin):
        raise ValueError(
            "Rounding to 8 bits could break the attack or its bound. Attack with eight_bit=True, "
            "or pass the clean 8-bit images as originals=."
        )
    start = space.levels(origin).round()
    levels = start + round_inwards(space.levels(points) - start)
    for pixels, file in zip(levels.to("cpu", torch.uint8), files, strict=True):
        encoded = io.BytesIO()
        picture = Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())
        picture.save(encoded, _LOSSLESS[file.suffix.lower()])
        write_atomically(file, encoded.getvalue())
    return space.normalize(space.from_levels(levels)).to(images.dtype)


def check_destinations(files: Sequence[Path], overwrite: bool = False) -> None:
    """Refuse lossy formats, files that exist, and names that would collide on any file system."""
    seen = set()
    for file in files:
        if file.suffix.lower() not in _LOSSLESS:
            raise ValueError(
                f"{file}: use .png. JPEG and other lossy formats change pixels by more than eps, "
                "and wipe out much of the noise."
            )
        if (key := collision_key(file)) in seen:
            raise ValueError(f"Two images would both be saved as {file}.")
        if file.exists() and not overwrite:
            raise FileExistsError(f"{file} exists already. Choose another place.")
        seen.add(key)
