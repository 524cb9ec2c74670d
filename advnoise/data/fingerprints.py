"""Hashes that are taken on the device, at a fraction of the cost of a copy to the host.

Each is the sum of 32-bit words times fixed random odd numbers, modulo 2**64. Integer sums are
exact in any order, so every device gives the same. They tell of accidents, not of forgery.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from advnoise.threat.pixels import digest

# Ours. A CPU's block stays in its cache. A GPU's is large enough to hide the launch of a kernel.
_CPU_BLOCK, _GPU_BLOCK = 1 << 17, 1 << 24
_WORDS_IN_A_PIECE = 1 << 17
_JSON_BITS = 53  # JavaScript and R round larger integers


def image_fingerprints(images: Tensor) -> Tensor:
    """One integer for each image, from its values as float32."""
    return _sums(images.detach().float().flatten(1).view(torch.int32)) >> (64 - _JSON_BITS)


def tensors_fingerprint(tensors: Iterable[Tensor]) -> str:
    """One hash of every bit of these dense tensors."""
    sums = []
    for tensor in tensors:
        raw = tensor.detach().contiguous().view(-1).view(torch.uint8)
        aligned = not (len(raw) % 4 or raw.storage_offset() % 4)
        words = (raw if aligned else torch.cat([raw, raw.new_zeros(-len(raw) % 4)])).view(
            torch.int32
        )
        whole = len(words) - len(words) % _WORDS_IN_A_PIECE
        pieces = words[:whole].view(-1, _WORDS_IN_A_PIECE), words[None, whole:]
        sums += [_sums(piece) for piece in pieces if piece.numel()]
    return digest(torch.cat([one.to(sums[0].device) for one in sums])) if sums else digest()


def _sums(words: Tensor) -> Tensor:
    width = words.shape[1]
    factors = _factors(max(width, _WORDS_IN_A_PIECE), words.device)[:width]
    rows = max((_CPU_BLOCK if words.is_cpu else _GPU_BLOCK) // width, 1)
    return torch.cat([block.long().mul_(factors).sum(1) for block in words.split(rows)])


@lru_cache(maxsize=4)
def _factors(count: int, device: torch.device) -> Tensor:
    """Stored reports depend on these. NumPy promises that this stream never changes."""
    return torch.from_numpy(np.random.PCG64(0).random_raw(count).view(np.int64) | 1).to(device)
