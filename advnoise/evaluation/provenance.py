"""What a result is about and how it came about, as plain values that JSON can hold."""

import hashlib
import math
import platform
import re
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

import advnoise
from advnoise._helpers import trees
from advnoise._helpers.torch_private import holds_data
from advnoise.attacks.base import Attack
from advnoise.backends.network import named_by
from advnoise.data.fingerprints import tensors_fingerprint
from advnoise.models.function import Function
from advnoise.threat.change import Change, norm_of
from advnoise.threat.goal import Target
from advnoise.threat.patch import Patch
from advnoise.threat.pixels import PixelSpace

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
# Ours: deep enough for a setting of an attack behind a helper, and short of a whole data set.
_LEVELS_READ, _ITEMS_READ = 4, 100
_tokens: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class Provenance(TypedDict, total=False):
    """A dict. In a sum of reports, whatever differs between them is None."""

    model: dict[str, Any]
    """Its ``name``, and hashes of its ``weights``, ``layers`` and other ``code``."""
    attack: dict[str, Any] | None
    """Its ``name`` and every setting. None if there was neither attack nor noise."""
    eps: Any
    """The bound of this result, which may replace the attack's own. For a noise, its size."""
    norm: str | None
    """The norm of ``eps`` and of the distances."""
    data: dict[str, Any]
    """The data set's ``name`` and ``root``, the ``batch_size``, the ``count`` and a ``hash``."""
    seed: int | None
    speed: dict[str, Any]
    """The settings of :func:`~advnoise.speed`."""
    versions: dict[str, str]
    device: str
    ranks: int
    started: str
    """The time in UTC, as ISO 8601."""
    seconds: float
    """The work of all sittings, on the slowest rank."""


def of_model(model: nn.Module) -> dict[str, Any]:
    held = (value for module in model.modules() for value in vars(module).values())
    code = [
        _outline(value) if isinstance(value, FunctionType) else described(value)
        for value in held
        if isinstance(value, FunctionType | float)
    ]
    code += [_token(model.function)] if isinstance(model, Function) else []
    return {
        "name": _model_name(model),
        "weights": None if isinstance(model, Function) else tensors_fingerprint(_weights(model)),
        "layers": hashed(_ADDRESS.sub("", str(model))),
        "code": hashed(code),
    }


def of_attack(attack: Attack) -> Provenance:
    return {"attack": described(attack), "eps": described(attack.eps), "norm": attack.norm}


def of_change(change: Change | None, space: PixelSpace, target: Target | None) -> Provenance:
    if change is None:
        return {"attack": None, "eps": None, "norm": None}
    if isinstance(change, Patch):
        name, size = "patch", change.shape[1:].numel()
    else:
        name, size = "noise", described(change.abs().max())
    attack = described(change) | described({"name": name, **vars(space), "target": target})
    return {"attack": attack, "eps": size, "norm": norm_of(change)}


def versions() -> dict[str, str]:
    own = {"advnoise": advnoise.__version__, "python": platform.python_version()}
    return own | {"torch": str(torch.__version__), "numpy": np.__version__}


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def headline(provenance: Provenance) -> str:
    """Such as "ResNet under PGD, linf eps=4/255"."""
    attack, eps = provenance["attack"], provenance["eps"]
    text = provenance["model"]["name"] + (f" under {attack['name']}" if attack else "")
    if not isinstance(eps, int | float):
        return str(text)
    levels = 255 * eps
    on_grid = provenance["norm"] == "linf" and 0 < eps < 1 and abs(levels - round(levels)) < 1e-4
    return f"{text}, {provenance['norm']} eps={f'{levels:.0f}/255' if on_grid else f'{eps:.4g}'}"


def treatment(provenance: Provenance) -> Any:
    """What was done to the images, less what may differ from one part of the data to the next."""
    return _without_own(provenance["attack"]), provenance["eps"]


def joined(first: Provenance, second: Provenance) -> Provenance:
    """That of two reports together."""
    both: Provenance = _in_common(first, second)
    both["data"]["count"] = first["data"]["count"] + second["data"]["count"]
    both["data"]["hash"] = None
    both["started"] = min(first["started"], second["started"])
    both["seconds"] = first["seconds"] + second["seconds"]
    return both


def hashed(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def described(value: Any) -> Any:
    """Any setting as plain values, which are the same in the next process."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.ndim == 0 else torch.tensor(value.copy())
    if isinstance(value, Tensor):
        if value.ndim == 0:
            return described(value.item())
        return {"shape": [*value.shape], "hash": tensors_fingerprint(_dense([value]))}
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, int | str | None):
        return value
    if isinstance(value, tuple | list):
        return [*map(described, value)]
    if isinstance(value, Mapping):
        return {str(key): described(one) for key, one in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        settings = {field.name: getattr(value, field.name, None) for field in fields(value)}
        name = value.name if isinstance(value, Attack) else type(value).__name__
        return described({"name": name} | settings)
    return _described_code(value)


def _described_code(value: Any) -> Any:
    """Of the state that a function or an object holds, only numbers, text and tensors show."""
    if isinstance(value, nn.Module):
        return of_model(value)
    if isinstance(value, partial):
        return described({"function": value.func, "args": value.args, **value.keywords})
    if isinstance(value, MethodType):
        return described({"function": value.__func__, "of": value.__self__})
    if isinstance(value, FunctionType):
        return _outline(value) | {"reads": hashed(_reachable(value, _LEVELS_READ))}
    held_by_name = {k: v for k, v in getattr(value, "__dict__", {}).items() if _is_setting(v)}
    name = type(value).__name__ if isinstance(value, Attack) else _ADDRESS.sub("", repr(value))
    return described({"name": name} | held_by_name)


def _outline(function: FunctionType) -> dict[str, Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    held = [described(one) for one in (*cells, *defaults) if _is_setting(one)]
    return {"name": function.__name__, "code": hashed(_spelled(function.__code__)), "values": held}


def _reachable(value: Any, levels: int) -> Any:
    """The numbers and text that a function can read, such as the eps of an attack that it wraps."""
    if isinstance(value, int | float | str):
        return value
    if not levels or isinstance(value, ModuleType | type | nn.Module | Tensor):
        return None
    parts: Iterable[Any]
    if isinstance(value, FunctionType):
        parts = str(_spelled(value.__code__)), *(value.__defaults__ or ()), *named_by(value)
    elif isinstance(value, partial):
        parts = value.func, *value.args, *value.keywords.values()
    elif isinstance(value, dict | list | tuple):
        parts = islice(value.values() if isinstance(value, dict) else value, _ITEMS_READ)
    else:
        parts = getattr(value, "__dict__", {}).values()
    return [_reachable(one, levels - 1) for one in parts]


def _spelled(code: Any) -> Any:
    """Code or one of its constants, without its place in a file or the order of a set."""
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, [*map(_spelled, code.co_consts)]
    return sorted(map(repr, code)) if isinstance(code, frozenset) else repr(code)


def _is_setting(value: Any) -> bool:
    return isinstance(value, int | float | str | Tensor)


def _without_own(value: Any) -> Any:
    """Seeds, and the targets and masks of single images."""
    if isinstance(value, list):
        return [*map(_without_own, value)]
    if not isinstance(value, dict):
        return value
    shape = mask["shape"] if isinstance(mask := value.get("mask"), dict) and "shape" in mask else []
    own = {
        "seed": True,
        "target": isinstance(value.get("target"), list | dict),
        "mask": len(shape) > 3 and shape[0] > 1,
    }
    return {key: _without_own(one) for key, one in value.items() if not own.get(key)}


def _in_common(first: Any, second: Any) -> Any:
    if isinstance(first, dict) and isinstance(second, dict):
        return {key: _in_common(one, second.get(key)) for key, one in first.items()}
    if isinstance(first, list) and isinstance(second, list):
        aligned = len(first) == len(second)
        return [*map(_in_common, first, second)] if aligned else []
    return first if first == second else None


def _model_name(model: nn.Module) -> str:
    """The class, or timm's name, of the outermost module that is no wrapper of ours."""
    if isinstance(model, Function):
        return getattr(model.function, "__name__", type(model.function).__name__)
    children = [*model.children()]
    if type(model).__module__.startswith("advnoise.") and len(children) == 1:
        inner = children[0]
        return _model_name(inner) if not isinstance(inner, nn.ModuleList) else type(model).__name__
    config = getattr(model, "pretrained_cfg", None)
    return str((isinstance(config, dict) and config.get("architecture")) or type(model).__name__)


def _weights(model: nn.Module) -> Iterator[Tensor]:
    tensors = [*model.parameters(), *model.buffers()]
    if any(".quantized" in type(module).__module__ for module in model.modules()):
        tensors += trees.tensors([*model.state_dict().values()])  # they pack their weights
    return _dense(tensors)


def _dense(tensors: list[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        if holds_data(tensor) and not nn.parameter.is_lazy(tensor):
            if tensor.layout == torch.sparse_coo:
                yield from (tensor.coalesce().indices(), tensor.coalesce().values())
            else:
                yield tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def _token(function: Any) -> str:
    """What lies behind a function cannot be seen, so it counts as the same model only as itself."""
    token = uuid.uuid4().hex
    with suppress(TypeError):  # it takes no weak reference
        return _tokens.setdefault(function, token)
    return token
