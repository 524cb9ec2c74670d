"""Layers with frozen weights, whose backward pass computes and keeps only what the input needs."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from advnoise._helpers.torch_private import (
    onednn_convolution,
    onednn_linear,
    onednn_takes,
    onednn_transposed_convolution,
)

Kernel = Callable[..., Tensor]
Limits = tuple[float, float]
RELU: Limits = (0, torch.inf)
MOST_COLOURS = 4


class UnsureError(Exception):
    """A fast route cannot promise the model's own result."""


def pair(value: Any) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * (2 // len(values))


class Geometry(NamedTuple):
    """The arguments of ``conv2d`` that follow the bias."""

    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1


class Convolution:
    """A frozen convolution for one image size, with the residual and activation that follow it.

    It computes at the precision of its weight, and rounds its output to ``dtype``.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        geometry: Geometry,
        image: torch.Size,
        dtype: torch.dtype,
    ) -> None:
        self.weight, self.bias, self.geometry, self.image = weight, bias, geometry, image
        self.dtype = dtype
        self.output = output_shape(weight, geometry, image)
        self._onednn = weight.is_cpu and onednn_takes(weight.dtype)
        self._counts: Counter[int] = Counter()
        self._packed_count = 0
        self._packed: dict[str, Kernel | None] = {}

    def __call__(self, images: Tensor, residual: Tensor | None, limits: Limits | None) -> Tensor:
        dtype = self.weight.dtype
        images = images.to(dtype)
        residual = None if residual is None else residual.to(dtype)
        return _FrozenConvolution.apply(images, residual, limits, self)  # type: ignore[no-any-return]

    def forward(self, images: Tensor, residual: Tensor | None, limits: Limits | None) -> Tensor:
        # oneDNN's weight layout depends on the batch size, so pack for the commonest one alone.
        count = len(images)
        self._counts[count] += count
        if not self._packed_count or self._counts[count] > 2 * self._counts[self._packed_count]:
            self._packed_count, self._packed = count, {}
        if kernel := self._kernel(self._pack_forward, images):
            return kernel(images, residual, limits).to(self.dtype)
        with torch.autocast(images.device.type, enabled=False):
            return self._unpacked(images, residual, limits).to(self.dtype)

    def _unpacked(self, images: Tensor, residual: Tensor | None, limits: Limits | None) -> Tensor:
        weight, bias, geometry = self.weight, self.bias, self.geometry
        if images.is_cuda and limits == RELU and geometry.groups == 1 and _has_cudnn(images):
            if residual is None:
                return torch.cudnn_convolution_relu(images, weight, bias, *geometry)
            residual = residual.contiguous(memory_format=torch.channels_last)
            return torch.cudnn_convolution_add_relu(images, weight, residual, 1, bias, *geometry)
        output = F.conv2d(images, weight, bias, *geometry)
        output = output if residual is None else output.add_(residual)
        return output if limits is None else output.clamp_(*limits)

    def backward(self, gradient: Tensor) -> Tensor:
        gradient = gradient.to(self.weight.dtype)
        if kernel := self._kernel(self._pack_backward, gradient):
            return kernel(gradient)
        stride, padding, dilation, groups = self.geometry
        layout = gradient.new_empty(len(gradient), *self.image[1:], self.image[0]).movedim(3, 1)
        return torch.ops.aten.convolution_backward(  # type: ignore[no-any-return]
            gradient, layout, self.weight, None, stride, padding, dilation,
            False, (0, 0), groups, (True, False, False),
        )[0]  # fmt: skip

    def _kernel(self, pack: Callable[[], Kernel | None], batch: Tensor) -> Kernel | None:
        # For another batch size oneDNN may lay the weights out again, which only small ones repay.
        small = batch.numel() >= 16 * self.weight.numel()
        if not (self._onednn and (small or len(batch) == self._packed_count)):
            return None
        if pack.__name__ not in self._packed:
            self._packed[pack.__name__] = pack()
        return self._packed[pack.__name__]

    def _pack_forward(self) -> Kernel:
        shape = [self._packed_count, *self.image]
        return onednn_convolution(self.weight, self.bias, self.geometry, shape)

    def _pack_backward(self) -> Kernel | None:
        """The input gradient as a forward convolution with flipped weights, or a transposed one."""
        stride, padding, dilation, groups = self.geometry
        reads_pixels = self.image[0] <= MOST_COLOURS
        if reads_pixels and stride[0] == stride[1] and (dilation, groups) == ((1, 1), 1):
            return self._pack_stem_backward()
        weight, reach = self.weight, _reach(self.weight, self.geometry)
        margins = (reach[0] - padding[0], reach[1] - padding[1])
        dense = output_shape(weight, self.geometry._replace(stride=(1, 1)), self.image)
        # oneDNN's own gradient of a strided depthwise layer is 20 to 70 times slower in 16 bits.
        spreads = weight.shape[1] == 1 and weight.dtype != torch.float32
        if stride != (1, 1) and not spreads:
            spare = [(dense[1 + axis] - 1) % stride[axis] for axis in (0, 1)]
            shape = [self._packed_count, *self.output]
            return onednn_transposed_convolution(weight, self.geometry, spare, shape)
        if min(margins) < 0:
            return None
        swapped = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        geometry = Geometry((1, 1), margins, dilation, groups)
        flipped = swapped.flip(2, 3) if any(reach) else swapped
        kernel = onednn_convolution(flipped, None, geometry, [self._packed_count, *dense])
        return kernel if stride == (1, 1) else partial(_with_gaps, kernel, stride, dense)

    def _pack_stem_backward(self) -> Kernel:
        """A few colour channels leave most SIMD lanes idle, so compute a block of pixels at once.

        Each pixel of the block is an output channel, whose weights are the layer's, shifted.
        """
        channels, height, width = self.image
        (stride, _), (top, left), *_ = self.geometry
        block = stride if stride > 2 else 4 if channels == 1 else 2
        shift = block - stride
        right, bottom = (shift + -side % stride for side in self.weight.shape[:1:-1])
        shifted = F.pad(self.weight, (shift, right, shift, bottom))
        shifted = shifted.unfold(2, block, stride).unfold(3, block, stride)
        weight = shifted.permute(1, 4, 5, 0, 2, 3).flatten(0, 2).flip(2, 3)
        weight = F.pad(weight, (0, 0, 0, 0, 0, 0, 0, -len(weight) % 8))
        full = Geometry(pair(block // stride), tuple(side - 1 for side in weight.shape[2:]))
        blocks = onednn_convolution(weight, None, full, [self._packed_count, *self.output])
        top, left = top + shift, left + shift

        def backward(gradient: Tensor) -> Tensor:
            padded = F.pixel_shuffle(blocks(gradient)[:, : block**2 * channels], block)
            right, bottom = width + left - padded.shape[3], height + top - padded.shape[2]
            return F.pad(padded, (-left, right, -top, bottom))

        return backward


def _with_gaps(
    kernel: Kernel, stride: tuple[int, ...], dense: torch.Size, gradient: Tensor
) -> Tensor:
    """Run a kernel on a strided layer's gradient, with zeros for the places that it skipped."""
    spread = gradient.new_zeros(len(gradient), *dense[1:], dense[0]).movedim(3, 1)
    spread[:, :, :: stride[0], :: stride[1]] = gradient
    return kernel(spread)


def output_shape(weight: Tensor, geometry: Geometry, image: torch.Size) -> torch.Size:
    axes = zip(image[1:], geometry.padding, _reach(weight, geometry), geometry.stride, strict=True)
    sides = [(side + 2 * pad - reach - 1) // stride + 1 for side, pad, reach, stride in axes]
    return torch.Size([len(weight), *sides])


def _reach(weight: Tensor, geometry: Geometry) -> list[int]:
    return [geometry.dilation[axis] * (weight.shape[2 + axis] - 1) for axis in (0, 1)]


def _has_cudnn(images: Tensor) -> bool:
    return images.dtype != torch.float64 and torch.backends.cudnn.is_acceptable(images)


class _FrozenConvolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, images: Tensor, residual: Tensor | None, limits: Limits | None, layer: Convolution
    ) -> Tensor:
        ctx.layer, ctx.limits, ctx.own_address = layer, limits, None
        ctx.before = images.grad_fn if hasattr(images.grad_fn, "own_address") else None
        output = layer.forward(images, residual, limits)
        if limits:
            ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        # A gradient that the next layer made for this one alone is masked in place, in the cache.
        out = {"grad_input": gradient} if gradient.data_ptr() == ctx.own_address else {}
        if ctx.limits == RELU:
            gradient = torch.ops.aten.threshold_backward(gradient, *ctx.saved_tensors, 0, **out)
        elif ctx.limits:
            gradient = torch.ops.aten.hardtanh_backward(
                gradient, *ctx.saved_tensors, *ctx.limits, **out
            )
        images, residual, *_ = ctx.needs_input_grad
        through = ctx.layer.backward(gradient) if images else None
        if ctx.before is not None and through is not None:
            ctx.before.own_address = through.data_ptr()
        return through, gradient if residual else None, None, None


class FrozenLinear(torch.autograd.Function):
    """A float32 linear layer by oneDNN, which on AMD's AVX-512 is twice as fast as torch's BLAS."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return onednn_linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return onednn_linear(gradient, ctx.weight.T, None), None, None
