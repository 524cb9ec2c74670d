"""A network among whose classes only some compete."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from advnoise.models import outputs
from advnoise.models.normalization import inherit
from advnoise.models.readout import Readout

_IMAGENET_CLASSES = 1000
_SUM_TOLERANCE = 0.01  # a softmax in bfloat16 sums to 1 within this


class Restricted(nn.Module):
    """A network whose other classes get the logit -inf, as ImageNet-A and -R are scored.

    The classes keep their indices and their names.

    Args:
        network: Gives logits or probabilities.
        classes: The indices that compete.
        count: The number of outputs. By default that of ``class_names``, or else ImageNet's 1,000.

    Example:
        >>> restricted = advnoise.models.Restricted(model, [2, 7], count=10)
        >>> restricted(images).isfinite().all(0).nonzero().flatten().tolist()
        [2, 7]
    """

    absent: Tensor

    def __init__(
        self, network: nn.Module, classes: Iterable[int], count: int | None = None
    ) -> None:
        super().__init__()
        count = count or len(getattr(network, "class_names", None) or ()) or _IMAGENET_CLASSES
        kept = sorted(set(map(int, classes)))
        if len(kept) < 2 or kept[0] < 0 or kept[-1] >= count:
            raise ValueError(f"classes must hold at least two indices, from 0 to {count - 1}.")
        self.network = network
        inherit(self, network)
        device = next(network.parameters(), torch.empty(0)).device
        self.register_buffer("absent", torch.ones(count, dtype=torch.bool, device=device), False)
        self.absent[kept] = False
        self.training = network.training

    def __getattr__(self, name: str) -> Any:
        """The network's own ``class_names``, ``input_size`` and the like."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(super().__getattr__("network"), name)

    def forward(self, images: Tensor) -> Tensor:
        values = outputs.scores(self.network(images), len(images))
        if values.shape[1] != len(self.absent):
            raise ValueError(
                f"The network has {values.shape[1]} outputs, not {len(self.absent)}. Give count=."
            )
        # Masked probabilities would pass for logits. This test stays on the device.
        sums_to_one = (values.sum(1, keepdim=True) - 1).abs() < _SUM_TOLERANCE
        probabilities = sums_to_one & (values >= 0).all(1, keepdim=True)
        logits = torch.where(
            probabilities, Readout(len(self.absent), "softmax").logits(values), values
        )
        return logits.masked_fill(self.absent, -torch.inf)
