"""Bringing images of more than 8 bits to 8. Pillow would clip them, or keep the top byte."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

Bits = int | Callable[[], int | None] | None
"""How many bits a deep file uses, or a function that finds it out only when it is needed."""

# Cameras and scanners put these into 16- or 32-bit files without saying so. 14 is left out:
# it cannot be told from a dim 16-bit image.
_USUAL_BITS = (8, 10, 12, 16, 20, 24, 28)
_SIGNED = (2,)  # TIFF 6.0, SampleFormat
_TOP_BYTE_OF_12_BITS = 0x0FFF >> 8


def eight_bit(image: Image.Image, bits: Bits) -> Image.Image:
    """Decode a newly opened image to at most 8 bits a channel. Its EXIF tags are kept."""
    # Only the decoder's settings, which loading clears, tell that a colour file has 16 bits.
    cut_to_top_byte = re.search(r"\b(RGB[AXa]?|LA|R);16", _decoder(image))
    hidden = hides_depth(image)
    image.load()
    if cut_to_top_byte and np.asarray(image)[..., :3].max() <= _TOP_BYTE_OF_12_BITS:
        raise ValueError("its 16-bit colours use 12 bits or fewer: scale them to 8 bits")
    if image.mode == "F":
        values, white = np.asarray(image), 1
    elif image.mode.startswith("I"):
        depth = container_bits(image)
        if hidden:
            depth = min(depth, (bits() if callable(bits) else bits) or used_bits(image))
        values, white = _integers(image), 2**depth - 1
    else:
        return image
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its pixels run from {values.min()} to {values.max()}, not 0 to {white}")
    narrowed = Image.fromarray((values / white * 255).round().astype(np.uint8))
    if "exif" in image.info:
        narrowed.info["exif"] = image.info["exif"]
    return narrowed


def hides_depth(image: Image.Image) -> bool:
    """Whether a newly opened file is a 16- or 32-bit container, which may hold fewer bits."""
    # Pillow scales these by their header, but for the 65535 that most writers put into any PGM.
    scaled = image.format == "JPEG2000" or (image.format == "PPM" and "raw" not in _decoder(image))
    return image.mode.startswith("I") and not scaled and _stored_bits(image) >= 16


def container_bits(image: Image.Image) -> int:
    """The most bits that a pixel can have, less its sign."""
    return _stored_bits(image) - _is_signed(image)


def used_bits(image: Image.Image) -> int:
    """The fewest usual bits that hold the brightest pixel."""
    needed, most = int(_integers(image).max()).bit_length(), container_bits(image)
    return next((bits for bits in _USUAL_BITS if needed <= bits <= most), most)


def _decoder(image: Image.Image) -> str:
    return str(getattr(image, "tile", ""))


def _stored_bits(image: Image.Image) -> int:
    return int(getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0])


def _is_signed(image: Image.Image) -> bool:
    return bool(getattr(image, "tag_v2", {}).get(ExifTags.Base.SampleFormat) == _SIGNED)


def _integers(image: Image.Image) -> NDArray[Any]:
    values = np.asarray(image)
    # Pillow has no unsigned 32-bit mode, so the brighter half comes out negative.
    return values.view(np.uint32) if container_bits(image) == 32 else values
