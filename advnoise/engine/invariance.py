"""Whether a model sees the same in a moved image, as networks for photographs do."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from advnoise._helpers.state import seeded
from advnoise._helpers.torch_private import holds_data
from advnoise.backends.backend import Backend
from advnoise.threat.losses import unmasked
from advnoise.threat.pixels import PixelSpace

log = logging.getLogger("advnoise")

# Ours. Under a zoom or a shift, three ImageNet networks kept 0.8 or more, and networks for centred
# digits that it disturbs 0.4 or less.
_LEAST_CORRELATION = 0.6
_FEWEST_VIEWS = 8
SMALLEST_PHOTOGRAPH = 64
"""Ours. Images with a shorter side are not zoomed, shifted or tiled by default."""


def are_photographs(images: Tensor) -> bool:
    return images.ndim >= 4 and min(images.shape[-2:]) >= SMALLEST_PHOTOGRAPH


def is_invariant(
    backend: Backend,
    space: PixelSpace,
    points: Tensor,
    move: Callable[[Tensor], Tensor],
    known: Tensor | None = None,
) -> bool:
    """Whether the logits of moved images go with the images' own, which may be ``known``."""
    if not holds_data(points):
        return True
    with seeded(0, points.device):  # so that the verdict does not depend on the caller's seed
        views = [move(points) for _ in range(0, _FEWEST_VIEWS, len(points))]
        own = backend.logits(space.normalize(points)) if known is None else known
        answers = [own, *(backend.logits(space.normalize(view)) for view in views)]
    logits = torch.stack([unmasked(answer)[0] for answer in answers])
    if len(points) >= _FEWEST_VIEWS:  # what all images share would pass for agreement
        logits = logits - logits.mean(1, keepdim=True)
    clean, moved = logits[:1].expand_as(logits[1:]).flatten(), logits[1:].flatten()
    correlation = float(F.cosine_similarity(clean, moved, 0, 1e-30))
    if correlation < _LEAST_CORRELATION:
        log.info("Images are not moved, as that upsets the logits (correlation %.2f).", correlation)
        return False
    return True
