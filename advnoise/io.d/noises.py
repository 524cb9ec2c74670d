"""Saving and loading noises, and saving images without loss."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

from advnoise._helpers.files import collision_key, write_atomically
from advnoise._helpers.settings import check_choice
from advnoise.threat.noise import check_noise
from advnoise.threat.norms import NORMS, NormName
from advnoise.threat.pixels import Bounds, Normalization, PixelSpace
from advnoise.threat.threat import round_inwards

NOISE_FORMAT = 1
_LOSSLESS = {".png": "PNG", ".tif": "TIFF", ".tiff": "TIFF", ".bmp": "BMP"}


@dataclass(frozen=True)
class SavedNoise:
    """A noise and what its file says about it."""

    noise: Tensor
    eps: float
    norm: str
    source: str | None
    """The network that it was fitted on."""
    bounds: Bounds


def save_noise(
    noise: Tensor,
    path: str | PathLike[str],
    *,
    eps: float | None = None,
    norm: NormName = "linf",
    source: str | None = None,
    bounds: Bounds = (0, 1),
) -> None:
    """Write a noise to a safetensors file, atomically.

    Args:
        noise: Shaped like one image, in pixel units.
        path: The file. An existing one is replaced.
        eps: The bound that the noise keeps to, which is checked. By default, its own size.
        norm: The norm of that bound.
        source: The name of the network that it was fitted on.
        bounds: The range of the pixels that it is for.

    Example:
        >>> advnoise.io.save_noise(noise, folder / "noise.safetensors", eps=0.05, source="mine")
        >>> advnoise.io.load_noise(folder / "noise.safetensors").source
        'mine'
    """
    check_noise(noise, PixelSpace(bounds))
    check_choice("norm", norm, NORMS)
    noise = noise.detach().cpu().contiguous()
    size = _size(noise, norm)
    if eps is not None and not size <= eps * (1 + 1e-5):
        raise ValueError(f"The noise has {norm} size {size:g}, which is more than eps={eps:g}.")
    metadata = {
        "advnoise_format": str(NOISE_FORMAT),
        "eps": repr(float(size if eps is None else eps)),
        "norm": norm,
        "bounds": json.dumps([float(bound) for bound in bounds]),
    } | ({} if source is None else {"source": source})
    write_atomically(path, safetensors.torch.save({"noise": noise}, metadata))


def load_noise(path: str | PathLike[str]) -> SavedNoise:
    """Read a file from :func:`save_noise`, or any safetensors file with the key ``noise``.

    Example:
        >>> advnoise.io.save_noise(noise, folder / "noise.safetensors")
        >>> saved = advnoise.io.load_noise(folder / "noise.safetensors")
        >>> adversarial = advnoise.apply_noise(images, saved.noise)
    """
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, noise = file.metadata() or {}, file.get_tensor("noise").clone()
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a safetensors file with a noise in it: {error}") from None
    if int(metadata.get("advnoise_format", 0)) > NOISE_FORMAT:
        raise ValueError(f"{path} was written by a newer advnoise. Upgrade to read it.")
    known = metadata if "advnoise_format" in metadata else {}
    low, high = json.loads(known.get("bounds", "[0, 1]"))
    check_noise(noise, PixelSpace((low, high)))
    eps = float(known.get("eps", _size(noise, "linf")))
    return SavedNoise(noise, eps, known.get("norm", "linf"), known.get("source"), (low, high))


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


def _size(noise: Tensor, norm: str) -> float:
    return NORMS[norm].size(noise[None].double()).item()
