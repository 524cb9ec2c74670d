"""What the geometric parts share. Places are in pixels from the middle of the image."""

import torch
from torch import Tensor
from torch.nn import functional as F


def uniform(like: Tensor, *shape: int) -> Tensor:
    """Draws from (-1, 1), made on the device."""
    return like.new_empty(shape).uniform_(-1, 1)


def pixel_centres(like: Tensor, length: int) -> Tensor:
    return torch.arange(length, dtype=like.dtype, device=like.device) - (length - 1) / 2


def resampled(images: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """The bilinear values at places of shape (N, H, W), which are zero outside the image."""
    height, width = images.shape[2:]
    grid = torch.stack([across * (2 / width), down * (2 / height)], -1)
    return F.grid_sample(images, grid, align_corners=False)
