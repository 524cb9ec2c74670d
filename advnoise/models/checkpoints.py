"""Loading weights from files as training scripts save them, without running pickled code."""

import os
import pickle
import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from advnoise.models.wrappers import Preprocessed

# Where training scripts keep the weights, beside the optimiser and the settings.
_NESTS = ("state_dict", "model_state_dict", "model_state", "model", "net", "module")
# What a training module, such as Lightning's, holds beside the network without changing its output.
_TRAINING_ONLY = re.compile(r"loss|criteri|metric|(?<![a-z])(ema|acc|accuracy)(?![a-z])", re.I)
_COMPILED = "_orig_mod."

# The types in which scripts record their settings and scores. Stand-ins take their place.
_RECORDS = (
    *("argparse.Namespace", "types.SimpleNamespace", "datetime.datetime", "datetime.timedelta"),
    *(f"pathlib{part}.{kind}Path" for part in ("", "._local") for kind in ("Posix", "Windows")),
    *("numpy.dtype", "numpy.ndarray", "builtins.dict", "builtins.list"),
    *(f"numpy.{c}.multiarray.{f}" for c in ("core", "_core") for f in ("scalar", "_reconstruct")),
)
_DICTS = (
    "collections.defaultdict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
)


class _Ignored:
    """Takes whatever a pickle gives it, and does nothing."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


class _PlainDict:
    """torch's restricted reader fills no subclass of dict but this one."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def load_weights(network: nn.Module, path: str | os.PathLike[str]) -> None:
    """Give the network every one of its weights from a file, or say why they do not fit."""
    # The file is usually that of the network within these wrappers.
    network = getattr(network, "_orig_mod", network)
    inner = all(key.startswith("network.") for key in network.state_dict())
    if isinstance(network, Preprocessed) and inner:
        network = getattr(network.network, "_orig_mod", network.network)
    fill(network, network_state(network, read_checkpoint(path), path), path)


def network_state(
    network: nn.Module, saved: Mapping[str, Any], path: str | os.PathLike[str]
) -> Mapping[str, Any]:
    """The part of a checkpoint that is this network's, under the network's own keys."""
    own = network.state_dict()
    versions = {f"{name}.": entry for name, entry in getattr(saved, "_metadata", {}).items()}
    if not any(_COMPILED in key for key in own):
        saved, versions = _uncompiled(saved), _uncompiled(versions)

    prefix = _prefix(saved, own)
    if beside := [k for k in saved if not k.startswith(prefix) and not _TRAINING_ONLY.search(k)]:
        raise ValueError(
            f"{path} holds {beside[:3]} beside the network under {prefix!r}, and the output may "
            "depend on them. Build the whole module, or save the network's state_dict() alone."
        )
    state: Any = _under(prefix, saved)
    # Layers read their version from _metadata. MNASNet needs it, and safetensors cannot hold it.
    state._metadata = {name[:-1]: entry for name, entry in _under(prefix, versions).items()}
    if not versions and own.keys() == state.keys():
        state._metadata = getattr(own, "_metadata", {})
    return state  # type: ignore[no-any-return]


def fill(network: nn.Module, state: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    try:
        network.load_state_dict(state)
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{path} does not fit the network. {error}") from None


def read_checkpoint(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    stand_ins: list[Any] = [(_Ignored, name) for name in _RECORDS]
    stand_ins += [(_PlainDict, name) for name in _DICTS]
    try:
        if os.fspath(path).endswith(".safetensors"):
            return load_file(path)
        with torch.serialization.safe_globals(stand_ins):
            state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(
            f"{path} is not a plain state dict, and pickled code is never loaded. "
            "Save model.state_dict() instead."
        ) from None
    except (EOFError, LookupError, RuntimeError, SafetensorError) as error:
        raise ValueError(f"{path} is damaged, or is not a file of weights.") from error
    while isinstance(state, dict):
        nest = next((state[key] for key in _NESTS if isinstance(state.get(key), dict)), None)
        if nest is None and any(isinstance(value, Tensor) for value in state.values()):
            return state
        state = nest
    raise ValueError(f"{path} holds no state dict, by itself or under any of {_NESTS}.")


def _prefix(saved: Mapping[str, Any], own: Mapping[str, Any]) -> str:
    """What wrappers put before the network's keys: ``module.`` in DDP, ``model.`` in Lightning."""
    first = next(iter(own), "")
    found = [key.removesuffix(first) for key in saved if f".{key}".endswith(f".{first}")]
    return min(found, key=lambda text: (bool(_TRAINING_ONLY.search(text)), len(text)), default="")


def _under(prefix: str, entries: Mapping[str, Any]) -> OrderedDict[str, Any]:
    return OrderedDict((k[len(prefix) :], v) for k, v in entries.items() if k.startswith(prefix))


def _uncompiled(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key.replace(_COMPILED, ""): value for key, value in entries.items()}
