"""Images kept on disk, exactly as the model saw them: one safetensors file for each part."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from advnoise._helpers.files import write_atomically


class Keeper:
    """One part's file. An image that is the same as at the eps before is not stored again."""

    def __init__(self, file: Path, originals: Tensor) -> None:
        self._file, self._last = file, originals
        self._stored = [originals.cpu()]
        self._places = np.arange(len(originals))

    def add(self, images: Tensor) -> dict[str, NDArray[Any]]:
        """Give the columns that find these images again."""
        changed = (images != self._last).flatten(1).any(1)
        rows, self._last = changed.cpu().numpy(), images.clone()
        self._places = self._places.copy()
        self._places[rows] = sum(map(len, self._stored)) + np.arange(rows.sum())
        self._stored.append(images[changed].cpu())
        return {
            "kept_file": np.array([str(self._file)] * len(images), object),
            "kept_original": np.arange(len(images)),
            "kept_image": self._places,
        }

    def write(self) -> None:
        images = torch.cat(self._stored).contiguous()
        write_atomically(self._file, safetensors.torch.save({"images": images}))


def read(columns: dict[str, NDArray[Any]], places: str) -> Tensor:
    """Each row's image, without reading the rest of its file."""
    if places not in columns:
        raise ValueError("No images were kept. Evaluate with out= and keep_images=True.")
    images = []
    for path, place in zip(columns["kept_file"], columns[places].tolist(), strict=True):
        with safetensors.safe_open(path, "pt") as file:
            images.append(file.get_slice("images")[place : place + 1].clone())
    return torch.cat(images) if images else torch.empty(0)
