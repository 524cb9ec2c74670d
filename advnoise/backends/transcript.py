"""A quick proof that a model does what it did in an earlier call."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from advnoise.backends.network import Forward, plain

_EXACT = {bool, int, str, type(None), type(...)} | {
    *(torch.dtype, torch.device, torch.layout, torch.memory_format)
}


class Transcript(TorchFunctionMode):
    """A plain forward pass, with each of torch's functions noted. It is quicker than a rehearsal.

    Attributes:
        calls: The functions and their arguments. A tensor stands as the call that made it or, if
            it came from outside, as its address.
        complete: Whether they tell all that the pass and its backward pass do. They do not where
            the model has a backward of its own, or hands torch an object that we cannot compare.
    """

    def __init__(self) -> None:
        self.calls: list[Any] = []
        self.complete = True
        self._made: dict[int, tuple[int, Tensor]] = {}  # holding a tensor keeps its id its own

    def __call__(self, model: Forward, images: Tensor) -> Any:
        self.calls.append((images.shape, images.dtype))
        leaf = images.detach().requires_grad_()
        self._note(leaf)
        try:
            with self:
                output = plain(model, leaf)
            self.calls.append(self._describe(output))
        finally:
            self._made.clear()
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.complete &= torch.is_grad_enabled()  # it is off within an autograd.Function
        lowered = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        self.calls.append((func, lowered, self._describe(args), kwargs and self._describe(kwargs)))
        result = func(*args, **kwargs or {})
        self._note(result)
        return result

    def _note(self, result: Any) -> None:
        for one in result if isinstance(result, tuple | list) else (result,):
            if isinstance(one, Tensor) and id(one) not in self._made:
                self._made[id(one)] = len(self._made), one

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if kind in _EXACT:
            return kind, value  # 1 is equal to True
        if kind is float:
            return value.hex()  # NaN is not equal to itself
        if kind is Tensor or kind is torch.nn.Parameter:
            if made := self._made.get(id(value)):
                return made[0]
            if value.layout == torch.strided and not value.requires_grad:
                return value.data_ptr(), value.shape, value.stride(), value.dtype
        elif isinstance(value, tuple | list):
            return kind, [*map(self._describe, value)]
        elif isinstance(value, dict):
            return [*value], [*map(self._describe, value.values())]
        elif kind is slice:
            return kind, self._describe((value.start, value.stop, value.step))
        self.complete = False
        return None
