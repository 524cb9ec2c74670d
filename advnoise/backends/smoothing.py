"""Surrogate gradients. The model's output stays its own; only the backward pass changes.

A ReLU that is off hides what turning it on would gain, and that is where gradient attacks stall. So
each kink gets the slope of a sigmoid, as if it had been rounded off. Rounding, whose true slope is
zero, is passed straight through. A clamp gets the slope 1 on its limits, where torch gives 0.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from advnoise._helpers.trees import tensors


class _Operation(NamedTuple):
    name: str
    out_of_place: Callable[..., Tensor]
    in_place: bool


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
        name, out_of_place, in_place = _OPERATIONS.get(func) or _Operation("", func, False)
        slope_of = _SLOPES.get(name) if self._width else None
        clamps = name in _CLAMPS and not tensors((args[1:], kwargs))
        if (slope_of or clamps or name in _ROUNDINGS) and args and torch.is_grad_enabled():
            source, *settings = args
            source = source.to(source.dtype)  # a real tensor, also on the fused route
            if source.requires_grad and (source.ndim > 1 or not slope_of):
                in_place = kwargs.pop("inplace", False) or in_place
                values = source.detach()
                slope = slope_of and slope_of(partial(self._step, values), *settings, **kwargs)
                # The real operation joins the graph, because a checkpoint will run it again.
                output = out_of_place(source, *settings, **kwargs)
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


def _spellings(name: str) -> list[Any]:
    """As a function, as a method, and as an exported module calls it."""
    exported = getattr(torch.ops.aten, name, None)
    found = [getattr(home, name, None) for home in (F, torch, Tensor)]
    found += [getattr(exported, overload, None) for overload in ("default", "decimals")]
    return [one for one in found if one is not None]


_SLOPES: dict[str, Callable[..., Tensor]] = {
    "relu": _relu,
    "leaky_relu": _leaky_relu,
    "hardtanh": _hardtanh,
    "relu6": partial(_hardtanh, min_val=0, max_val=6),
}
_CLAMPS = ("clamp", "clip", "clamp_min", "clamp_max")
_ROUNDINGS = ("round", "floor", "ceil", "trunc", "fix")
_OPERATIONS = {
    func: _Operation(name, _spellings(name)[0] if suffix else func, bool(suffix))
    for name in (*_SLOPES, *_CLAMPS, *_ROUNDINGS)
    for suffix in ("", "_")
    for func in _spellings(name + suffix)
}
