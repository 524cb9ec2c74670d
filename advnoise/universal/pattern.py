"""What a fit learns, and how that gets onto an image: a tiled noise, or a placed patch."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from advnoise.threat.change import Change
from advnoise.threat.norms import Norm
from advnoise.threat.patch import Patch, Placement
from advnoise.threat.pixels import PixelSpace, clamped
from advnoise.universal.augmentations import rolled

_FIRST_STRENGTH = 0.6  # of eps; ours, chosen on held-out fitting images


class Pattern(Protocol):
    """Its values have a batch axis of one. It holds no tensor, so that it can name a graph."""

    def learned(self, values: Tensor) -> Tensor:
        """The part of the values that the rest follows from."""

    def project(self, learned: Tensor, limits: tuple[Tensor, ...]) -> Tensor:
        """The nearest values that are allowed."""

    def show(self, points: Tensor, progress: Tensor, learned: Tensor) -> Tensor:
        """The points as the model gets them, this far into a run. Each may have its own copy."""

    def change(self, values: Tensor) -> Change: ...


@dataclass(frozen=True)
class TiledNoise:
    """A noise of this ``shape``, within ``eps``, that repeats every ``side`` pixels, if given."""

    shape: torch.Size
    side: int | None
    norm: Norm
    eps: float
    space: PixelSpace
    eases_in: bool
    """Early in a run, weaken and displace the noise, so that it cannot be brittle."""

    def learned(self, values: Tensor) -> Tensor:
        return values[..., : self.side, : self.side] if self.side else values

    def project(self, learned: Tensor, limits: tuple[Tensor, ...]) -> Tensor:
        noise = self._repeated(learned)
        return self.norm.project(noise.clamp(*limits) if limits else noise, self.eps).contiguous()

    def show(self, points: Tensor, progress: Tensor, learned: Tensor) -> Tensor:
        if not self.eases_in:
            return clamped(points + self._repeated(learned), *self.space.bounds)
        if self.side:
            displaced = torch.rand((), device=learned.device) > 2 * progress
            shifts = torch.randint(self.side, (2,), device=learned.device)
            learned = rolled(learned, displaced * shifts)
        strength = _FIRST_STRENGTH + (1 - _FIRST_STRENGTH) * progress
        return clamped(points + self._repeated(strength * learned), *self.space.bounds)

    def change(self, values: Tensor) -> Tensor:
        return values[0]

    def _repeated(self, tile: Tensor) -> Tensor:
        if not self.side:
            return tile
        height, width = self.shape[-2:]
        return tile.tile(-(-height // self.side), -(-width // self.side))[..., :height, :width]


@dataclass(frozen=True)
class PlacedPatch:
    placement: Placement
    target: Any
    space: PixelSpace

    def learned(self, values: Tensor) -> Tensor:
        return values

    def project(self, learned: Tensor, limits: tuple[Tensor, ...]) -> Tensor:
        return learned.clamp(0, 1)

    def show(self, points: Tensor, progress: Tensor, learned: Tensor) -> Tensor:
        return self.placement.paste(points, learned, self.space)

    def change(self, values: Tensor) -> Patch:
        """With the 256 levels of a file, so that what is scored is what gets printed."""
        return Patch((255 * values[0]).round() / 255, placement=self.placement, target=self.target)
