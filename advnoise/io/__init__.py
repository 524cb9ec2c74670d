"""Saving and loading what advnoise makes."""

from advnoise.io.images import save_images
from advnoise.io.noises import SavedNoise, load_noise, save_noise
from advnoise.io.patches import load_patch, save_patch
from advnoise.io.reports import load_report

__all__ = [
    "SavedNoise",
    "load_noise",
    "load_patch",
    "load_report",
    "save_images",
    "save_noise",
    "save_patch",
]
