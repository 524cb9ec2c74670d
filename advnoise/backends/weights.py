"""A model's weights as the fused route wants them: folded, cast and laid out, once."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advnoise._helpers.torch_private import version
from advnoise.backends.graphs import Graphs
from advnoise.backends.kernels import MOST_COLOURS, Convolution, Geometry, UnsureError
from advnoise.threat.pixels import widened


class Norm(NamedTuple):
    """The arguments of a BatchNorm in eval mode."""

    mean: Tensor
    variance: Tensor
    scale: Tensor | None
    shift: Tensor | None
    eps: float


class Layer(NamedTuple):
    """One use of a convolution, with the BatchNorm that follows it."""

    weight: Tensor
    bias: Tensor | None
    geometry: Geometry
    image: torch.Size
    dtype: torch.dtype
    norm: Norm | None = None


class Weights:
    """Prepares the ``stored`` tensors of one model on first use."""

    def __init__(self, stored: list[Tensor]) -> None:
        self._stored = {id(tensor): tensor for tensor in stored}
        self._versions = {id(tensor): version(tensor) for tensor in stored}
        self._convolutions: dict[Hashable, Convolution] = {}
        self._casts: dict[Hashable, Tensor] = {}
        self._recipes: list[tuple[tuple[Tensor | None, ...], Callable[[], Any]]] = []

    def stores(self, *tensors: Tensor | None) -> bool:
        """Whether these are the model's own, and so the same in every pass."""
        given = [tensor for tensor in tensors if tensor is not None]
        if not all(id(tensor) in self._stored for tensor in given):
            return False
        if any(version(tensor) != self._versions[id(tensor)] for tensor in given):
            raise UnsureError("the model writes to its weights")
        return True

    def refresh(self, graphs: Graphs) -> None:
        """Follow a change of the weights, without moving what a recorded graph reads."""
        self._versions = {key: version(tensor) for key, tensor in self._stored.items()}
        if self._recipes:
            graphs.run((id(self), len(self._recipes)), self._prepare_again, None)

    def _prepare_again(self, *_: None) -> tuple[None, None]:
        for prepared, recipe in self._recipes:
            for old, new in zip(prepared, recipe(), strict=True):
                if old is not None and old is not new:
                    old.copy_(new)
        return None, None

    @staticmethod
    def dtype(weight: Tensor) -> torch.dtype:
        """The dtype in which torch would compute with this weight here."""
        device = weight.device.type
        lowered = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
        return torch.get_autocast_dtype(device) if lowered else weight.dtype

    def convolution(self, layer: Layer) -> Convolution:
        parts = (*layer[:-1], *(layer.norm or ()))
        key = tuple(id(part) if isinstance(part, Tensor) else part for part in parts)
        if key not in self._convolutions:
            weight, bias = self._prepare(partial(_fold, layer))
            self._convolutions[key] = Convolution(
                weight, bias, layer.geometry, layer.image, layer.dtype
            )
        return self._convolutions[key]

    def cast_all(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """A call's arguments, with the weights that autocast would cast at every pass cast once."""
        return [*map(self._cast, args)], {name: self._cast(one) for name, one in kwargs.items()}

    def _cast(self, weight: Any) -> Any:
        if not (isinstance(weight, torch.nn.Parameter) and weight.is_floating_point()):
            return weight
        dtype = self.dtype(weight)
        if dtype == weight.dtype or not self.stores(weight):
            return weight
        if (id(weight), dtype) not in self._casts:
            (self._casts[id(weight), dtype],) = self._prepare(lambda: (weight.detach().to(dtype),))
        return self._casts[id(weight), dtype]

    def _prepare(self, recipe: Callable[[], Any]) -> Any:
        prepared = recipe()
        if not self.stores(*prepared):
            self._recipes.append((prepared, recipe))
        return prepared


@torch.no_grad()
def _fold(layer: Layer) -> tuple[Tensor, Tensor | None]:
    """The convolution and its BatchNorm as one. Half precision is too coarse for the sums."""
    weight, bias = layer.weight, layer.bias
    if layer.norm is not None:
        mean, variance, scale, shift, eps = layer.norm
        factor = (widened(variance) + eps).rsqrt() * (1 if scale is None else scale)
        weight = weight * factor.view(-1, 1, 1, 1)
        bias = ((0 if bias is None else bias) - widened(mean)) * factor
        bias = bias if shift is None else bias + shift
    # On a CPU, only strided layers also use their weights unpacked.
    unpacked = not weight.is_cpu or layer.geometry.stride != (1, 1)
    layout = torch.channels_last if unpacked else torch.preserve_format
    # A layer that reads pixels keeps its precision. 16 bits would round a small step away, and
    # would tilt the flat parts of the thresholds that adversarial training builds from it.
    dtype = layer.weight.dtype if layer.image[0] <= MOST_COLOURS else layer.dtype
    return weight.to(dtype, memory_format=layout), None if bias is None else bias.to(dtype)
