"""Saving and loading what advnoise makes."""

from advnoise.io.images import save_images
from advnoise.io.noises import SavedNoise, load_noise, save_noise

__all__ = ["SavedNoise", "load_noise", "save_images", "save_noise"]
