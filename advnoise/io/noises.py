"""Saving and loading noises."""

import json
from dataclasses import dataclass
from os import PathLike

import safetensors
import safetensors.torch
from torch import Tensor

from advnoise._helpers.files import write_atomically
from advnoise._helpers.settings import check_choice
from advnoise.threat.noise import check_noise
from advnoise.threat.norms import NORMS, NormName
from advnoise.threat.pixels import Bounds, PixelSpace

NOISE_FORMAT = 1


@dataclass(frozen=True)
class SavedNoise:
    """A noise and what its file says about it."""

    noise: Tensor
    """Shaped like one image, in pixel units."""
    eps: float
    """Its bound."""
    norm: str
    """The norm of that bound."""
    source: str | None
    """The network that it was fitted on."""
    bounds: Bounds
    """The range of the pixels that it was made for."""


def save_noise(
    noise: Tensor,
    path: str | PathLike[str],
    *,
    eps: float | None = None,
    norm: NormName = "linf",
    source: str | None = None,
    bounds: Bounds = (0, 1),
) -> None:
    """Write a noise to a safetensors file, atomically.

    Args:
        noise: Shaped like one image, in pixel units.
        path: The file. An existing one is replaced.
        eps: The bound that the noise keeps to, which is checked. By default, its own size.
        norm: The norm of that bound.
        source: The name of the network that it was fitted on.
        bounds: The range of the pixels that it is for.

    Example:
        >>> advnoise.io.save_noise(noise, folder / "noise.safetensors", eps=0.05, source="mine")
        >>> advnoise.io.load_noise(folder / "noise.safetensors").source
        'mine'
    """
    check_noise(noise, PixelSpace(bounds))
    check_choice("norm", norm, NORMS)
    noise = noise.detach().cpu().contiguous()
    size = _size(noise, norm)
    if eps is not None and not size <= eps * (1 + 1e-5):
        raise ValueError(f"The noise has {norm} size {size:g}, which is more than eps={eps:g}.")
    metadata = {
        "advnoise_format": str(NOISE_FORMAT),
        "eps": repr(float(size if eps is None else eps)),
        "norm": norm,
        "bounds": json.dumps([float(bound) for bound in bounds]),
    } | ({} if source is None else {"source": source})
    write_atomically(path, safetensors.torch.save({"noise": noise}, metadata))


def load_noise(path: str | PathLike[str]) -> SavedNoise:
    """Read a file from :func:`save_noise`, or any safetensors file with the key ``noise``.

    Args:
        path: The file.

    Example:
        >>> advnoise.io.save_noise(noise, folder / "noise.safetensors")
        >>> saved = advnoise.io.load_noise(folder / "noise.safetensors")
        >>> adversarial = advnoise.apply_noise(images, saved.noise)
    """
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, noise = file.metadata() or {}, file.get_tensor("noise").clone()
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a safetensors file with a noise in it: {error}") from None
    if int(metadata.get("advnoise_format", 0)) > NOISE_FORMAT:
        raise ValueError(f"{path} was written by a newer advnoise. Upgrade to read it.")
    known = metadata if "advnoise_format" in metadata else {}
    low, high = json.loads(known.get("bounds", "[0, 1]"))
    check_noise(noise, PixelSpace((low, high)))
    eps = float(known.get("eps", _size(noise, "linf")))
    return SavedNoise(noise, eps, known.get("norm", "linf"), known.get("source"), (low, high))


def _size(noise: Tensor, norm: str) -> float:
    return NORMS[norm].size(noise[None].double()).item()
