"""Surrogate gradients. The model's output stays its own; only the backward pass changes.

A ReLU that is off hides what turning it on would gain, and that is where gradient attacks stall. So
each kink gets the slope of a sigmoid, as if it had been rounded off. Rounding, whose true slope is
zero, is passed straight through. A clamp gets the slope 1 on its limits, where torch gives 0.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from advnoise._helpers.trees import tensors


class Smoothed(TorchFunctionMode):
    """A model with surrogate gradients.

    ``width`` is that of the sigmoid, as a share of the mean size of a layer's input for an image.
    At zero, only rounding and clamps are changed.
    """

    def __init__(self, model: Callable[[Tensor], Any], width: float) -> None:
        self._model, self._width = model, width

    def __call__(self, images: Tensor) -> Any:
        with self:
            return self._model(images)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        slope_of = _KINKS.get(func) if self._width else None
        clamps = func in _CLAMPS and not tensors((args[1:], kwargs))
        if (slope_of or clamps or func in _ROUNDINGS) and args and torch.is_grad_enabled():
            source, *settings = args
            source = source.to(source.dtype)  # a real tensor, also on the fused route
            if source.requires_grad and (source.ndim > 1 or not slope_of):
                in_place = kwargs.pop("inplace", False) or func in _OUT_OF_PLACE
                values = source.detach()
                slope = slope_of and slope_of(partial(self._step, values), *settings, **kwargs)
                # The real operation joins the graph, because a checkpoint will run it again.
                output = _OUT_OF_PLACE.get(func, func)(source, *settings, **kwargs)
                slope = output.detach() == values if clamps else slope
                return _WithSlope.apply(source, output.detach, slope, in_place)
        return func(*args, **kwargs)

    def _step(self, values: Tensor, at: float = 0) -> Tensor:
        """A smooth step from zero to one."""
        size = values.abs().mean(tuple(range(1, values.ndim)), keepdim=True)
        width = size.mul_(self._width).clamp_min_(torch.finfo(values.dtype).tiny)
        return ((values - at if at else values) / width).sigmoid_()


class _WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, source: Tensor, output: Callable[[], Tensor], slope: Tensor | None, in_place: bool
    ) -> Tensor:
        ctx.slope = slope
        if in_place:  # here, because autograd's own copy would add a gradient of zeros
            ctx.mark_dirty(source.copy_(output()))
            return source
        return output()  # a tensor argument would come back as a view, which cannot be written to

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return gradient if ctx.slope is None else gradient * ctx.slope, None, None, None


_Step = Callable[..., Tensor]


def _relu(step: _Step) -> Tensor:
    return step()


def _leaky_relu(step: _Step, negative_slope: float = 0.01) -> Tensor:
    return step().mul_(1 - negative_slope).add_(negative_slope)


def _hardtanh(step: _Step, min_val: float = -1, max_val: float = 1) -> Tensor:
    return step(min_val).sub_(step(max_val))


_aten = torch.ops.aten  # what an exported module calls
_OUT_OF_PLACE: dict[Any, Any] = {
    _aten.relu_.default: torch.relu,
    torch.relu_: torch.relu,
    Tensor.relu_: torch.relu,
    Tensor.round_: torch.round,
    Tensor.floor_: torch.floor,
    Tensor.clamp_: torch.clamp,
    Tensor.clip_: torch.clamp,
}
_KINKS: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu, torch.relu_, Tensor.relu_), _relu),
    **dict.fromkeys((_aten.relu.default, _aten.relu_.default), _relu),
    F.leaky_relu: _leaky_relu,
    F.hardtanh: _hardtanh,
    F.relu6: partial(_hardtanh, min_val=0, max_val=6),
}
_CLAMPS = {torch.clamp, torch.clip, Tensor.clamp, Tensor.clip, Tensor.clamp_, Tensor.clip_}
_ROUNDINGS = {Tensor.round_, Tensor.floor_} | {
    getattr(home, name) for home in (torch, Tensor) for name in ("round", "floor", "ceil", "trunc")
}
