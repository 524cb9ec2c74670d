"""Fusing BatchNorm, residuals and ReLU into convolutions while the user's own ``forward`` runs.

Nothing is traced or copied. Under :class:`Fusion`, a convolution returns a placeholder. That takes
in a BatchNorm, then a residual, and runs when it reaches a ReLU or any other use. So control flow
and reused outputs stay right. What this gets wrong, the check against plain autograd finds.
"""

from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from advnoise._helpers import torch_private
from advnoise._helpers.torch_private import map_only, version
from advnoise.backends.kernels import (
    RELU,
    FrozenLinear,
    Geometry,
    Limits,
    UnsureError,
    output_shape,
    pair,
)
from advnoise.backends.weights import Layer, Norm, Weights

# On a CPU, a chunk's layers should have outputs of about these many float32 values. Smaller ones do
# not repay the call. Larger ones leave the cache, and malloc maps each afresh from the kernel.
_TYPICAL_OUTPUT, _LARGEST_OUTPUT = 1_000_000, 7_000_000
_LARGEST_FIRST_CHUNK = 32
_LARGEST_HEAD = 1 << 22  # weights: 4,096 features to 1,000 classes
_SMALLEST_ONEDNN_PRODUCT = 1 << 22  # multiplications that repay a call from Python
_LONGEST_WRITTEN_ATTENTION = 1024  # keys; beyond it, the matrix of scores takes too much memory

_METADATA = {Tensor.dim, Tensor.size} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")
}
_CAST_WEIGHTS = {F.linear, F.multi_head_attention_forward, F.conv1d, F.conv2d, F.conv3d}


class _Pending(NamedTuple):
    """A convolution that has not run yet."""

    weights: Weights
    layer: Layer
    source: Tensor
    residual: Tensor | None = None

    def versions(self) -> list[int]:
        return [version(one) for one in (self.source, self.residual) if one is not None]


class _Placeholder(Tensor):
    """Stands for the output of a pending convolution, and later for its value."""

    pending: _Pending
    outline: torch.Size
    versions: list[int]
    value: Tensor | None

    @staticmethod
    def __new__(cls, pending: _Pending, shape: torch.Size) -> "_Placeholder":
        self = torch_private.placeholder(cls, shape, pending.source, pending.layer.dtype)
        self.value, self.outline = None, shape
        return self.become(pending)  # type: ignore[no-any-return]

    def become(self, pending: _Pending) -> "_Placeholder":
        self.pending, self.versions = pending, pending.versions()
        return self

    def waiting(self) -> _Pending:
        if self.pending.versions() != self.versions:
            raise UnsureError("a convolution's input was overwritten")
        return self.pending

    def compute(self, limits: Limits | None = None) -> Tensor:
        weights, layer, source, residual = self.waiting()
        with torch.enable_grad():  # its first use may lie in a no_grad block
            return weights.convolution(layer)(source, residual, limits)

    def settle(self, limits: Limits | None = None) -> Tensor:
        if self.value is None:
            self.value = self.compute(limits)
            del self.pending
        return self.value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs or any(isinstance(one, list | tuple) for one in args):
            args, kwargs = map_only(cls, cls.settle, (args, kwargs or {}))
        return func(*map(_real, args), **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise UnsureError("compiled code received a convolution's output")


def _real(tensor: Tensor) -> Tensor:
    return tensor.settle() if isinstance(tensor, _Placeholder) else tensor


def _open(tensor: Any) -> _Placeholder | None:
    """The tensor, if more can be fused into it."""
    return tensor if isinstance(tensor, _Placeholder) and tensor.value is None else None


def _power_of_two(at_most: float) -> int:
    return 1 << max(int(at_most).bit_length() - 1, 1)


class Fusion(TorchFunctionMode):
    """Runs a model with fused kernels. Only its ``stored`` parameters and buffers are prepared."""

    def __init__(self, stored: list[Tensor], precision: torch.dtype | None = None) -> None:
        self._room = torch.float32.itemsize / (precision or torch.float32).itemsize
        self._weights = Weights(stored)
        self.refresh = self._weights.refresh
        self.path = 0
        """A hash of the functions that the last pass called."""
        self._chunk_sizes: dict[torch.Size, int] = {}
        self._outputs: list[int] = []
        self._largest_output = 0

    def chunk_size(self, images: Tensor) -> int:
        """How many images a CPU should take at once: a guess, until a pass has shown the layers."""
        guess = min(_TYPICAL_OUTPUT / images.shape[1:].numel(), _LARGEST_FIRST_CHUNK)
        return self._chunk_sizes.get(images.shape[1:]) or _power_of_two(self._room * guess)

    def run(self, model: Callable[[Tensor], Any], images: Tensor) -> Any:
        self.path, self._outputs, self._largest_output = 0, [], 1
        layout = torch.channels_last if images.ndim == 4 else torch.contiguous_format
        copy = images.clone(memory_format=layout)
        with self:
            output = map_only(_Placeholder, _real, model(copy))
        largest = max([self._largest_output, *self._outputs])
        share = min(
            _TYPICAL_OUTPUT / max(fmean(self._outputs or [0]), 1), _LARGEST_OUTPUT / largest
        )
        size = _power_of_two(self._room * share * len(images))
        if size != 2 * self.chunk_size(images):  # which would not repay new packing and a new check
            self._chunk_sizes[images.shape[1:]] = size
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch_private.without_tensor_subclasses():
                return func(*args, **kwargs)
        self.path = hash((self.path, func))
        handler = _HANDLERS.get(func)
        result = handler(self, *args, **kwargs) if handler and torch.is_grad_enabled() else None
        if result is None:
            if func in _CAST_WEIGHTS:
                args, kwargs = self._weights.cast_all(args, kwargs)
            result = func(*args, **kwargs)
        if func is F.linear:
            self._largest_output = max(self._largest_output, result.numel())
        return result

    def _conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        # Weights computed on the fly (parametrisations) may differ at every pass.
        if not self._weights.stores(weight, bias) or isinstance(padding, str):
            return None
        geometry, source = (
            Geometry(pair(stride), pair(padding), pair(dilation), groups),
            _real(input),
        )
        if source.ndim != 4:
            return None
        if geometry[1:] == Geometry()[1:] and weight.shape[1:] == source.shape[1:]:
            # A kernel that covers its whole input is a linear layer, which needs no preparing.
            (weight, bias), _ = self._weights.cast_all((weight, bias), {})
            return F.linear(source.flatten(1), weight.flatten(1), bias)[..., None, None]
        layer = Layer(weight, bias, geometry, source.shape[1:], self._weights.dtype(weight))
        shape = torch.Size([len(source), *output_shape(weight, geometry, layer.image)])
        self._outputs.append(shape.numel())
        return _Placeholder(_Pending(self._weights, layer, source), shape)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if self._weights.dtype(weight) == weight.dtype:
            large = input.numel() * len(weight) >= _SMALLEST_ONEDNN_PRODUCT and weight.ndim == 2
            gains = large and weight.is_cpu and torch_private.onednn_beats_blas(weight.dtype)
            if not (gains and self._weights.stores(weight, bias)):
                return None
            rows: Tensor = FrozenLinear.apply(input.reshape(-1, weight.shape[1]), weight, bias)
            return rows.view(*input.shape[:-1], -1)
        if input.ndim != 2 or weight.numel() > _LARGEST_HEAD:
            return None
        # A small head is not lowered, because 16 bits would blur the gaps between logits.
        with torch.autocast(weight.device.type, enabled=False):
            return F.linear(input.to(weight.dtype), weight, bias)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *others: Any,
        scale: float | None = None,
        **more: Any,
    ) -> Tensor | None:
        """On a CPU in 16 bits, plain operations take a third of the time of torch's kernel."""
        lowered = query.is_cpu and torch.is_autocast_enabled("cpu")
        special = any([*others, *more.values()]) or attn_mask is not None
        if not lowered or special or key.shape[-2] > _LONGEST_WRITTEN_ATTENTION:
            return None
        scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.mT
        return scores.softmax(-1) @ value

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor | None:
        if (
            (output := _open(input)) is None
            or training
            or running_mean is None
            or running_var is None
        ):
            return None
        pending = output.waiting()
        taken = pending.layer.norm is not None or pending.residual is not None
        if taken or not self._weights.stores(running_mean, running_var, weight, bias):
            return None
        layer = pending.layer._replace(norm=Norm(running_mean, running_var, weight, bias, eps))
        return _Placeholder(pending._replace(layer=layer), output.outline)

    def _add(self, input: Any, other: Any, inplace: bool = False, **more: Any) -> Tensor | None:
        if not inplace and _open(input) is None:
            input, other = other, input
        output = _open(input)
        if output is None or more or other is input or not isinstance(other, Tensor):
            return None
        pending, residual = output.waiting(), _real(other)
        fits = (residual.shape, residual.dtype) == (output.outline, pending.layer.dtype)
        if pending.residual is not None or not fits:
            return None
        pending = pending._replace(residual=residual)
        return output.become(pending) if inplace else _Placeholder(pending, output.outline)

    def _clamp(self, input: Tensor, inplace: bool = False, limits: Limits = RELU) -> Tensor | None:
        if (output := _open(input)) is None:
            return None
        return output.settle(limits) if inplace else output.compute(limits)

    def _hardtanh(
        self, input: Tensor, min_val: float = -1, max_val: float = 1, inplace: bool = False
    ) -> Tensor | None:
        return self._clamp(input, inplace, (min_val, max_val))

    def _gelu(self, input: Tensor, approximate: str = "none") -> Tensor | None:
        """torch takes oneDNN's faster kernel only for tensors that look contiguous."""
        if input.ndim != 4 or input.is_contiguous():
            return None
        return F.gelu(input.movedim(1, 3), approximate=approximate).movedim(3, 1)

    def _view(self, tensor: Tensor, *shape: Any, **named: Any) -> Tensor | None:
        """``view`` can fail on channels-last memory, where ``reshape`` copies."""
        return None if named or isinstance(shape[0], torch.dtype) else tensor.reshape(*shape)


# A handler gives None to leave the call to torch.
_HANDLERS: dict[Any, Callable[..., Tensor | None]] = {
    F.conv2d: Fusion._conv2d,
    F.linear: Fusion._linear,
    F.batch_norm: Fusion._batch_norm,
    **dict.fromkeys((torch.add, Tensor.add, Tensor.__add__), Fusion._add),
    **dict.fromkeys((Tensor.add_, Tensor.__iadd__), partial(Fusion._add, inplace=True)),
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu), Fusion._clamp),
    **dict.fromkeys((torch.relu_, Tensor.relu_), partial(Fusion._clamp, inplace=True)),
    F.relu6: partial(Fusion._clamp, limits=(0, 6)),
    F.hardtanh: Fusion._hardtanh,
    F.gelu: Fusion._gelu,
    F.scaled_dot_product_attention: Fusion._attention,
    Tensor.view: Fusion._view,
}
