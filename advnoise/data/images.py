"""Reading one image file into the tensor that a network takes."""

import warnings
from collections.abc import Generator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from advnoise.data.bit_depth import Bits, container_bits, eight_bit, hides_depth, used_bits
from advnoise.data.resizing import centre_crop
from advnoise.models import Resizing

MAX_PIXELS = 170_000_000
"""Larger images are refused before they are decoded."""

# Pillow also registers documents, videos and scientific containers.
_NOT_PICTURES = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "PDF", "WMF")
# Pillow may have no reader for these. They are listed so that they are named rather than dropped.
_UNREADABLE = {".avif", ".dcm", ".dicom", ".exr", ".heic", ".heif", ".jxl", ".pam"}
# Formats with a signature, which no text file has by chance.
_SIGNED_FORMATS = ("JPEG", "PNG", "GIF", "TIFF", "WEBP", "JPEG2000")
# A text may begin as these do, so their whole header has to be sound.
_WEAKLY_SIGNED_FORMATS = ("BMP", "PPM", "AVIF")


def read_image(
    path: str | PathLike[str],
    size: int | Sequence[int] | None = None,
    channels: int = 3,
    *,
    bits: Bits = None,
    resizing: Resizing | None = None,
) -> Tensor:
    """Read an image, upright and on white, as 8-bit values in [0, 1] of shape (C, H, W).

    Args:
        path: Any file that Pillow reads: grey, CMYK, palette, alpha and 16-bit included.
        size: The side, or (height, width). The image is resized and its centre is cropped. One
            that has this size already is left alone.
        channels: 3 for RGB, 1 for grey.
        bits: How many bits a 16- or 32-bit grey file really uses. By default, the fewest usual
            ones that hold its brightest pixel.
        resizing: How, such as a network's ``resizing``. By default, bilinearly to 256/224 of
            ``size``, as is usual for ImageNet. Without ``size``, its own crop is the size.

    Example:
        >>> advnoise.data.read_image(photos / "cat" / "0.png", size=16).shape
        torch.Size([3, 16, 16])
    """
    with _opened(path) as opened:
        image = eight_bit(opened, bits)
        # Pillow turns the pixels first and then rewrites the tags, which fails in many ways on
        # bad EXIF. The pixels are as upright as the tags allow by then.
        with suppress(Exception):
            ImageOps.exif_transpose(image, in_place=True)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
    if size is None and resizing is not None:
        size = resizing.crop
    if size is not None:
        image = centre_crop(image, size, resizing)
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous() / 255


def shared_bits(paths: Sequence[Path]) -> int | None:
    """One depth for a set of deep images, so that the dark ones among them stay dark."""
    found = 0
    for path in paths:
        # A broken file is named when its own turn comes.
        with suppress(ValueError), _opened(path) as image:
            if hides_depth(image):
                found = max(found, used_bits(image))
                if found >= container_bits(image):
                    break
    return found or None


def is_image(path: Path) -> bool:
    """Whether a file is an image, by its suffix or else by its first bytes."""
    if path.suffix.lower() in image_suffixes():
        return True
    if not path.is_file():
        return False
    try:
        Image.open(path, formats=_SIGNED_FORMATS).close()
    except UnidentifiedImageError:
        return _opens_as(path, [one for one in _WEAKLY_SIGNED_FORMATS if one in Image.OPEN])
    except (OSError, Image.DecompressionBombError):
        pass  # reading it will name the fault
    return True


@cache
def image_suffixes() -> frozenset[str]:
    known = Image.registered_extensions().items()
    return frozenset(suffix for suffix, kind in known if kind not in _NOT_PICTURES) | _UNREADABLE


def _opens_as(path: Path, formats: list[str]) -> bool:
    try:
        Image.open(path, formats=formats).close()
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return True


@contextmanager
def _opened(path: str | PathLike[str]) -> Generator[Image.Image, None, None]:
    """Open an image, and name the file in whatever goes wrong with it inside the block."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # about bad EXIF
            with Image.open(path) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield image
    except Image.DecompressionBombError:
        raise ValueError(f"{path} has more than {MAX_PIXELS:,} pixels. Shrink it first.") from None
    except FileNotFoundError:
        raise
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(
            f"{path} cannot be read as an image ({error}). Mend or remove it."
        ) from None
