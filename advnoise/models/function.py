"""A plain function, such as one around an ONNX session or a service, as a model."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from advnoise.models.normalization import inherit

Model = nn.Module | Callable[[Tensor], Any]


class Function(nn.Module):
    """Nothing is known of its insides, and each query may cost money. So it runs only as it is."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function
        self.class_names = getattr(function, "class_names", None)
        inherit(self, function)

    def forward(self, images: Tensor) -> Any:
        if images.requires_grad:
            try:
                return _as_tensors(self.function(images), images.device)
            except RuntimeError as error:
                # It has no gradient. Its answer tells whether it has scores, for a better message.
                if "call numpy()" not in str(error):
                    raise
        with torch.no_grad():  # the weights behind it could not be frozen
            return _as_tensors(self.function(images.detach()), images.device)


def as_module(model: Model) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, type) or not callable(model):
        raise TypeError(
            "model must be a torch.nn.Module or a function of a batch of images, not "
            f"{f'the class {model.__name__}' if isinstance(model, type) else type(model).__name__}."
        )
    return Function(model)


def _as_tensors(output: Any, device: torch.device) -> Any:
    """Copies, because a runtime may write its next answer into the same buffer."""
    output = getattr(output, "logits", output)
    if isinstance(output, Tensor):
        return output.to(device, copy=True)
    if isinstance(output, Mapping):
        return {key: _as_tensors(value, device) for key, value in output.items()}
    if isinstance(output, tuple | list) and any(getattr(one, "ndim", 0) for one in output):
        return [_as_tensors(one, device) for one in output]
    array = np.array(output)
    if array.dtype.kind not in "biuf":
        return output
    return torch.from_numpy(array.astype(np.int64) if array.dtype.kind == "u" else array).to(device)
