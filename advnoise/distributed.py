"""Sharing a loader's work among the ranks of ``torch.distributed``."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DistributedSampler

from advnoise.core.state import seeded
from advnoise.data import loaders
from advnoise.data.loaders import Batch, Loader

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


@dataclass(frozen=True)
class Ranks:
    """The processes that work on a call together. Outside ``torch.distributed`` there is one."""

    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, distributed: bool) -> "Ranks":
        together = distributed and dist.is_available() and dist.is_initialized()
        return cls(dist.get_rank(), dist.get_world_size()) if together else cls()

    def seed(self, seed: int | None) -> int | None:
        """A different seed for each rank."""
        return None if seed is None else seed * self.size + self.rank

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def mean(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total / self.size

    def share(self, loader: Loader) -> Loader:
        """This rank's part of the images, so that each image is on exactly one rank.

        The ranks may hold the same loader, which is then divided, or shards of their own.
        """
        if self.size == 1:
            return loader
        items = loaders.indices(loader)
        if items is None:
            return self._share_stream(loaders.batches(loader))
        sampler = getattr(loader, "sampler", None)
        if isinstance(sampler, DistributedSampler):
            # The sampler evens out its shards by repeating images, or by dropping some.
            items = list(range(len(sampler.dataset))[sampler.rank :: sampler.num_replicas])  # type: ignore[arg-type]
            return loaders.rebuilt(loader, items)
        items.sort()
        with seeded(0):  # the same random augmentation on every rank
            sample = loaders.rebuilt(loader, items[:: max(1, len(items) // 4)], 8)
            first = next(loaders.batches(sample), None)
        if self._agree((hash(tuple(items)), _fingerprint(first))):
            items = items[self.rank :: self.size]
        return loaders.rebuilt(loader, items)

    def _share_stream(self, stream: Iterator[Batch]) -> Loader:
        first = next(stream, None)
        whole = chain([] if first is None else [first], stream)
        return (
            islice(whole, self.rank, None, self.size) if self._agree(_fingerprint(first)) else whole
        )

    def _agree(self, value: Any) -> bool:
        return all(other == value for other in self.gather(value))


def _fingerprint(batch: Batch | None) -> bytes | None:
    if batch is None:
        return None
    return hashlib.sha256(batch.images.detach().cpu().double().numpy().tobytes()).digest()
