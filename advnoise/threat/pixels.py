"""The caller's image convention, and the way from it to pixel units and back."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from advnoise._helpers.torch_private import holds_data

Bounds = tuple[float, float]
Normalization = tuple[float | Sequence[float] | Tensor, float | Sequence[float] | Tensor]


@dataclass(frozen=True)
class PixelSpace:
    """Pixels lie in ``bounds``; the caller's images are those pixels after ``normalization``.

    Attacks work on *points*: pixels in at least float32, so that small steps are not rounded away.
    """

    bounds: Bounds = (0, 1)
    normalization: Normalization | None = None

    def __post_init__(self) -> None:
        if len(self.bounds) != 2 or not self.bounds[0] < self.bounds[1]:
            raise ValueError(f"bounds must be (low, high) with low < high, not {self.bounds}.")
        if self.normalization is not None and (
            len(self.normalization) != 2 or not (torch.as_tensor(self.normalization[1]) > 0).all()
        ):
            raise ValueError("normalization must be (mean, std), with every std above zero.")
        # As plain numbers, so that equal spaces compare and hash alike.
        object.__setattr__(self, "bounds", tuple(np.asarray(self.bounds).tolist()))
        if self.normalization is not None:
            parts = (torch.as_tensor(part, dtype=torch.float64) for part in self.normalization)
            object.__setattr__(
                self, "normalization", tuple((*p.flatten().tolist(),) for p in parts)
            )

    @property
    def width(self) -> float:
        return self.bounds[1] - self.bounds[0]

    @property
    def span(self) -> float:
        """The width or, where that is infinite, one: what step sizes are shares of."""
        return self.width if math.isfinite(self.width) else 1

    def check_finite(self, user: str) -> None:
        if not math.isfinite(self.width):
            raise ValueError(f"{user} needs finite bounds, not bounds={self.bounds}.")

    def points(self, images: Tensor) -> Tensor:
        """Check the caller's images and give them in pixel units."""
        check_batch(images)
        points = widened(images.detach())
        if self.normalization is not None:
            mean, std = self._statistics(points)
            points = points * std + mean
        if points.numel() and holds_data(points):
            self._check_range(points, images.dtype)
        return points.clamp(*self.bounds)

    def normalize(self, points: Tensor) -> Tensor:
        """Give points as the model expects them."""
        if self.normalization is None:
            return points
        mean, std = self._statistics(points)
        return (points - mean) / std

    def pixel_gradient(self, gradient: Tensor, points: Tensor) -> Tensor:
        """Turn a gradient with respect to the model's input into one with respect to points."""
        return gradient if self.normalization is None else gradient / self._statistics(points)[1]

    def images(self, points: Tensor, origin: Tensor, like: Tensor) -> Tensor:
        """Give points in the convention and dtype of ``like``, whose own points are ``origin``."""
        if self.normalization is not None:
            # Adding the change leaves untouched pixels as they were, bit for bit.
            points = like + (points - origin) / self._statistics(points)[1]
        if points.dtype == like.dtype:
            return points
        rounded = points.to(like.dtype)
        # No pixel may move further for being rounded, or the result could leave the ball.
        overshot = (rounded.to(points.dtype) - like).abs() > (points - like).abs()
        return torch.where(overshot, torch.nextafter(rounded, like), rounded)

    def levels(self, points: Tensor) -> Tensor:
        """Points on the scale of an 8-bit file, 0 to 255."""
        return (points - self.bounds[0]) * (255 / self.width)

    def from_levels(self, levels: Tensor) -> Tensor:
        return levels / 255 * self.width + self.bounds[0]

    def on_grid(self, points: Tensor) -> bool:
        levels = self.levels(points)
        return bool(((levels - levels.round()).abs() < 1e-3).all())

    def _statistics(self, points: Tensor) -> tuple[Tensor, Tensor]:
        assert self.normalization is not None
        make = on_device if holds_data(points) else on_device.__wrapped__
        mean, std = (
            make(values, points.dtype, points.device).view(-1, *[1] * (points.ndim - 2))
            for values in self.normalization
        )
        if not {len(mean), len(std)} <= {1, points.shape[1]}:
            raise ValueError(
                f"normalization has {len(mean)} means and {len(std)} stds, but images of shape "
                f"{tuple(points.shape)} have {points.shape[1]} channels. "
                "For a single image, add the batch axis: images[None]."
            )
        return mean, std

    def _check_range(self, points: Tensor, dtype: torch.dtype) -> None:
        low, high = map(float, points.aminmax())
        if not -torch.inf < low <= high < torch.inf:
            raise ValueError("The images contain NaN or infinite values.")
        scale = max(1, min(self.width, high - low))
        rounding = 0 if self.normalization is None else torch.finfo(dtype).eps
        slack = max(1e-6, 4 * rounding) * scale
        if self.bounds[0] - slack <= low and high <= self.bounds[1] + slack:
            return
        if self.normalization is not None:
            fix = "That is after undoing normalization: check that the images were normalised so."
        elif low >= 0 and high > 2:
            fix = "Divide 0..255 images by 255, or pass bounds=(0, 255)."
        else:
            fix = "If they are normalised, pass normalization=(mean, std); else set bounds=."
        raise ValueError(
            f"The images span [{low:.4g}, {high:.4g}], outside bounds={self.bounds}. {fix}"
        )


@cache
def on_device(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Made once, because a copy from the host would hold up every step."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def in_layout_of(images: Tensor, values: Tensor) -> Tensor:
    """A new tensor of these values, with the dtype, device and memory format of ``images``."""
    return torch.empty_like(images).copy_(values)


def clamped(values: Tensor, low: float, high: float) -> Tensor:
    """``clamp``, with the slope 1 on the bounds. By torch's own 0, a pixel could not leave one."""
    inside = values.detach().clamp(low, high)
    return values.where(values == inside, inside)


def digest(*tensors: Tensor) -> str:
    """A hash that tells whether two processes, or two runs, hold the same values."""
    state = hashlib.sha256()
    for tensor in tensors:
        state.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()


def check_planar(images: Tensor, user: str) -> None:
    if images.ndim != 4:
        raise ValueError(f"{user} needs images of shape (N, C, H, W), not {tuple(images.shape)}.")


def widened(values: Tensor) -> Tensor:
    """Half-precision values as float32, and others as they are."""
    return values.float() if values.element_size() < 4 else values


def check_batch(images: object) -> None:
    if not isinstance(images, Tensor):
        raise TypeError(
            f"images must be a torch.Tensor, not {type(images).__name__}. Convert arrays with "
            "torch.from_numpy, and PIL images with torchvision.transforms.ToTensor."
        )
    if not images.is_floating_point():
        raise TypeError(f"images must be floats, not {images.dtype}: use images.float() / 255.")
    if images.ndim < 2:
        raise ValueError(
            f"images of shape {tuple(images.shape)} have no batch axis: add it with images[None]."
        )
