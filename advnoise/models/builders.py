"""Networks that a function of the user's builds."""

import importlib
import importlib.util
import logging
import os
import sys
import uuid
from collections.abc import Generator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from advnoise.models.checkpoints import load_weights
from advnoise.models.inputs import Stem
from advnoise.models.normalization import PLAIN, as_numbers, declared, normalization_of, same
from advnoise.models.pretrained import STATE_NORMALIZATION, TIMM_SOURCES
from advnoise.models.wrappers import Preprocessed, first_weight, input_shape
from advnoise.threat.pixels import Normalization

log = logging.getLogger("advnoise")


def names_function(name: str) -> bool:
    """Whether a name has the form ``module:function`` or ``file.py:function``."""
    return ":" in name and not name.startswith(TIMM_SOURCES) and not os.path.isdir(name)


def from_function(
    name: str,
    weights: str | os.PathLike[str] | None,
    normalization: Normalization | None,
    size: int | None,
) -> nn.Module:
    network = _build(name)
    if weights is not None:
        load_weights(network, weights)
    stem = Stem.of(network.eval())
    if normalization is None and declared(network) is None and not stem.normalises:
        _check_takes_pixels(name, stem)
    normalization = normalization_of(network, given=normalization) or PLAIN
    plain = same(normalization, PLAIN)
    if stem.normalises and not plain:
        raise ValueError(f"{name} normalises its images itself. Leave the mean and std out.")
    half = first_weight(network, torch.empty(0)).dtype in (torch.float16, torch.bfloat16)
    # Preprocessed also casts float32 images.
    if not plain or size or (half and not isinstance(network, Preprocessed)):
        return Preprocessed(network, *normalization, size or input_shape(network)[1])
    return network


def _check_takes_pixels(name: str, stem: Stem) -> None:
    """A network that lacks its normalisation still runs, and gives figures that look right."""
    if stem.is_untrained:
        return
    seen = stem.saw_plain_pixels
    config = getattr(stem.library, "pretrained_cfg", {})
    usual = as_numbers((config["mean"], config["std"])) if {"mean", "std"} <= {*config} else None
    if seen is False:
        reason = "its first BatchNorm shows that it was trained on images beyond [0, 1]"
    elif seen or stem.library is None or (usual and same(usual, PLAIN)):
        log.warning(f"{name} is taken to need no normalisation. {STATE_NORMALIZATION}")
        return
    else:
        reason = f"a {type(stem.library).__name__} is as a rule trained on normalised images"
    hint = ""
    if usual:
        mean, std = (",".join(f"{value:g}" for value in part) for part in usual)
        hint = f" For its library's weights, that is --mean {mean} --std {std}."
    raise ValueError(f"{name} normalises nothing, but {reason}.\n{STATE_NORMALIZATION}{hint}")


def _build(name: str) -> nn.Module:
    source, _, function = name.rpartition(":")
    is_file = source.endswith(".py")
    with _imported(Path(source)) if is_file else nullcontext(importlib.import_module(source)) as it:
        build = getattr(it, function, None)
        if isinstance(build, nn.Module) or not callable(build):
            raise AttributeError(f"{source} has no function {function!r} to build a network with.")
        network = build()
    if not isinstance(network, nn.Module):
        raise TypeError(f"{name} must return a torch.nn.Module, not {type(network).__name__}.")
    return network


@contextmanager
def _imported(file: Path) -> Generator[ModuleType, None, None]:
    """A file as a module. In this block it can import its neighbours, as a script can."""
    path = file.expanduser().resolve()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {file}.")
    # A name of its own, because two experiments' folders may each have a model.py.
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{uuid.uuid4().hex}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    known = set(sys.modules)
    sys.path.insert(0, str(path.parent))
    try:
        spec.loader.exec_module(module)
        yield module
    finally:
        sys.path.remove(str(path.parent))
        for neighbour in {one.stem for one in path.parent.glob("*.py")} - known:
            sys.modules.pop(neighbour, None)
