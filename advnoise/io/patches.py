"""Saving and loading patches."""

import io
import json
from os import PathLike
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from advnoise._helpers.files import write_atomically
from advnoise.threat.patch import Patch

PATCH_FORMAT = 1
_KEY = "advnoise_patch"


def save_patch(patch: Patch, path: str | PathLike[str]) -> None:
    """Write a patch with its placement and target, atomically.

    Args:
        patch: A fitted one has 256 levels, and so loses nothing in a PNG. Any other is rounded.
        path: A ``.png`` file, to look at or print, or a ``.safetensors`` file, which takes any
            number of channels. An existing one is replaced.

    Example:
        >>> advnoise.io.save_patch(advnoise.Patch(torch.rand(3, 8, 8), target=2), folder / "a.png")
        >>> advnoise.io.load_patch(folder / "a.png").target
        2
    """
    if not isinstance(patch, Patch):
        raise TypeError(f"Give a Patch, not a {type(patch).__name__}: advnoise.Patch(pixels).")
    pixels = patch.pixels.detach().cpu().contiguous()
    text = json.dumps({"format": PATCH_FORMAT} | patch.settings())
    if not is_png(path):
        return write_atomically(path, safetensors.torch.save({"patch": pixels}, {_KEY: text}))
    if len(pixels) not in (1, 3):
        raise ValueError(f"A PNG is grey or RGB. Save {len(pixels)} channels as .safetensors.")
    levels = (255 * pixels.float()).round().byte().permute(1, 2, 0).squeeze(2)
    encoded, info = io.BytesIO(), PngInfo()
    info.add_text(_KEY, text)
    Image.fromarray(levels.numpy()).save(encoded, "PNG", pnginfo=info)
    return write_atomically(path, encoded.getvalue())


def load_patch(path: str | PathLike[str]) -> Patch:
    """Read a file from :func:`save_patch`.

    Args:
        path: Any other opaque PNG will do too. It gets the default placement, and no target.
    """
    if is_png(path):
        with Image.open(path) as picture:
            text, pixels = picture.info.get(_KEY), _opaque_pixels(picture, path)
    else:
        try:
            with safetensors.safe_open(path, "pt") as file:
                text, pixels = (file.metadata() or {}).get(_KEY), file.get_tensor("patch").clone()
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} holds no patch: {error}") from None
    if text is None:
        return Patch(pixels)
    about = json.loads(text)
    if about["format"] > PATCH_FORMAT:
        raise ValueError(f"{path} was written by a newer advnoise. Upgrade to read it.")
    return Patch.of(pixels, about)


def is_png(path: str | PathLike[str]) -> bool:
    """Whether a patch's file is a PNG. The only other kind is safetensors."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".png", ".safetensors"):
        raise ValueError(f"{path}: use .png or .safetensors. Lossy formats would spoil the patch.")
    return suffix == ".png"


def _opaque_pixels(picture: Image.Image, path: str | PathLike[str]) -> torch.Tensor:
    if picture.mode.startswith("I") or np.asarray(picture.convert("RGBA"))[..., 3].min() < 255:
        raise ValueError(f"{path} is transparent or has 16 bits, but a patch is opaque with 8.")
    grey = Image.getmodebase(picture.mode) == "L"
    levels = np.atleast_3d(np.array(picture.convert("L" if grey else "RGB")))
    return torch.from_numpy(levels).permute(2, 0, 1).contiguous() / 255
