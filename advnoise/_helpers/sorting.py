"""Sorting along the last axis. On a CPU, NumPy sorts many times as fast as torch."""

import numpy as np
import torch
from torch import Tensor

_INDEX_BITS = 32

# As an operator it is one step to whatever records or traces it, and no read on the host.
_library = torch.library.Library("advnoise", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("ascending(Tensor values) -> Tensor")  # type: ignore[no-untyped-call]
torch.library.impl("advnoise::ascending", "default", lambda x: x.sort().values, lib=_library)
torch.library.impl(
    "advnoise::ascending", "cpu", lambda x: torch.from_numpy(np.sort(x.numpy())), lib=_library
)


def ascending(values: Tensor) -> Tensor:
    """The sorted values, of at least 32 bits, without a gradient."""
    return torch.ops.advnoise.ascending(values.detach().contiguous())  # type: ignore[no-any-return]


def ascending_order(sizes: Tensor) -> Tensor:
    """The indices that sort values which are zero or more. Equal values keep their order."""
    if not (sizes.is_cpu and sizes.dtype == torch.float32):
        return sizes.argsort(stable=True)
    # Such floats order as their bits do, so a value and its index sort as one integer.
    index = torch.arange(sizes.shape[-1])
    packed = index.add(sizes.view(torch.int32), alpha=1 << _INDEX_BITS)
    return ascending(packed).bitwise_and_((1 << _INDEX_BITS) - 1)
