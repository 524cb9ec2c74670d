"""One change for all images: a noise or a patch."""

from dataclasses import replace

import torch
from torch import Tensor

from advnoise.threat.goal import Target
from advnoise.threat.noise import apply_noise
from advnoise.threat.norms import NormName, random_signs
from advnoise.threat.patch import Patch, apply_patch
from advnoise.threat.pixels import PixelSpace

Change = Tensor | Patch


def target_of(change: Change | None, given: Target | None) -> Target | None:
    """The caller's target, or else the one that a patch was made for."""
    return change.target if given is None and isinstance(change, Patch) else given


def norm_of(change: Change) -> NormName:
    """The norm that reports give its distances in."""
    return "l0" if isinstance(change, Patch) else "linf"


def apply_change(images: Tensor, change: Change, space: PixelSpace) -> Tensor:
    if isinstance(change, Patch):
        return apply_patch(images, change, **vars(space))
    return apply_noise(images, change, **vars(space))


def random_control(change: Change) -> Change:
    """A change of the same size that nobody fitted."""
    if isinstance(change, Patch):
        return replace(change, pixels=torch.rand_like(change.pixels))
    return change * random_signs(change, *change.shape)
