"""Folders of images, as people keep them."""

from advnoise.data.folders import ImageFolder
from advnoise.data.images import MAX_PIXELS, read_image

__all__ = ["MAX_PIXELS", "ImageFolder", "read_image"]
