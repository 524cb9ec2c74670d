"""Steps that hide or bend a network's gradients without making it more robust."""

import io

import numpy as np
import torch
from PIL import Image
from torch import nn


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


def noisy_rounding(images):
    """A little noise, then 8 levels."""
    return ((images + 0.01 * torch.randn_like(images)) * 7).round() / 7


def jpeg(images):
    """Grey images, through files of quality 75."""

    def compressed(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=75)
        return np.asarray(Image.open(file))

    levels = (255 * images.detach()[:, 0]).round().clamp(0, 255).byte().cpu().numpy()
    return torch.from_numpy(np.stack([*map(compressed, levels)]))[:, None].to(images) / 255


def sawtooth(logits):
    """Keeps the prediction, but reverses the slope of the margin (Chen et al., 2022)."""
    top = logits.topk(2)
    margin = top.values[:, 0] - top.values[:, 1]
    centre = 4 * (margin / 4).floor() + 2
    bent = centre - 0.9 * (margin - centre)
    return logits.scatter_add(1, top.indices[:, :1], (bent - margin)[:, None])
