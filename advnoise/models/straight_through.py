"""A gradient for a step that has none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class StraightThrough(nn.Module):
    """One step of a defence, with a stand-in for its gradient.

    This is BPDA (`Athalye et al., 2018 <https://arxiv.org/abs/1802.00420>`_). The output is exactly
    ``step(x)``, and the gradient is that of ``surrogate(x)``. Wrap the step alone, never the whole
    model. :doc:`/defences` shows how.

    Args:
        step: A module or function of a batch, such as JPEG compression. It gets a contiguous copy
            without a gradient, and may return a tensor or a NumPy array.
        surrogate: A differentiable function with an output of the same shape. By default the
            identity, which suits any step that leaves an image looking as it did.

    Example:
        >>> rounding = advnoise.models.StraightThrough(lambda x: (x.numpy() * 7).round() / 7)
        >>> defended = torch.nn.Sequential(rounding, model)
        >>> adversarial = advnoise.pgd(defended, images, labels, eps=16 / 255)
    """

    def __init__(
        self, step: Callable[[Tensor], Any], surrogate: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        super().__init__()
        self.step, self.surrogate = step, surrogate

    def forward(self, inputs: Tensor) -> Tensor:
        copy = inputs.detach().clone(memory_format=torch.contiguous_format)
        smooth = inputs if self.surrogate is None else self.surrogate(inputs)
        with torch.no_grad():
            output = torch.as_tensor(self.step(copy)).to(smooth)
        if output.shape != smooth.shape:
            raise ValueError(
                f"The step gives shape {tuple(output.shape)}, but its surrogate gives "
                f"{tuple(smooth.shape)}. Pass surrogate= a differentiable function that resizes "
                "as the step does."
            )
        return output + (smooth - smooth.detach())
