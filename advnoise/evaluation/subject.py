"""What a report is about, as far as is needed to tell whether two may be added."""

import marshal
import uuid
import weakref
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from advnoise._helpers.torch_private import holds_data
from advnoise.attacks.base import Attack
from advnoise.models.function import Function, Model, as_module
from advnoise.threat.goal import Target, is_per_image
from advnoise.threat.pixels import digest

_SAMPLED_WEIGHTS = 256  # of each tensor, which tells checkpoints apart in a millisecond
_tokens: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class Subject(NamedTuple):
    model: str
    attack: Any
    """Its settings as plain values, or None if there was neither attack nor noise."""
    eps: float = 0

    @classmethod
    def of(
        cls, model: Model, attack: Attack | Tensor | None, target: Target | None = None
    ) -> "Subject":
        model = as_module(model)
        tensors = [*model.parameters(), *model.buffers()]
        if isinstance(model, torch.jit.ScriptModule):  # freezing turns weights into constants
            tensors += model.code_with_constants[1].const_mapping.values()
        dense = (one.detach().flatten() for one in tensors if _is_plain(one))
        held = (value for module in model.modules() for value in vars(module).values())
        code = [_described(value) for value in held if isinstance(value, FunctionType | float)]
        code += [_token(model.function)] if isinstance(model, Function) else []
        layers = torch.frombuffer(bytearray(f"{model}{code}".encode()), dtype=torch.uint8)
        weights = digest(layers, *(one[:: len(one) // _SAMPLED_WEIGHTS + 1] for one in dense))
        if attack is None:
            return cls(weights, None)
        return cls(weights, (_described(attack), _setting("target", target)))


def _token(function: Any) -> str:
    """What lies behind a function cannot be seen, so it counts as the same model only as itself."""
    token = uuid.uuid4().hex
    with suppress(TypeError):  # it takes no weak reference
        return _tokens.setdefault(function, token)
    return token


def _is_plain(tensor: Any) -> bool:
    dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided
    return dense and tensor.is_floating_point() and holds_data(tensor)


def _setting(name: str, value: Any) -> Any:
    """Seeds, and the targets and masks of single images, may differ from part to part."""
    own_masks = name == "mask" and getattr(value, "ndim", 0) > 3 and len(value) > 1
    varies = name == "seed" or own_masks or (name == "target" and is_per_image(value))
    return name if varies else _described(value)


def _described(value: Any) -> Any:
    if is_dataclass(value):
        settings = (_setting(field.name, getattr(value, field.name)) for field in fields(value))
        return type(value).__name__, *settings
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    if isinstance(value, Tensor):
        return value.item() if value.ndim == 0 else digest(value)
    if isinstance(value, partial):
        return _described((value.func, value.args, [*value.keywords.items()]))
    if isinstance(value, FunctionType):
        code = value.__code__
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        numbers = [
            one for one in (*cells, *(value.__defaults__ or ())) if isinstance(one, int | float)
        ]
        return code.co_code, code.co_names, marshal.dumps(code.co_consts, 2), *numbers
    return value if isinstance(value, int | float | str | None) else repr(value)
