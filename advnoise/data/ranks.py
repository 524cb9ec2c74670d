"""The processes of ``torch.distributed`` that work on one call, and how they talk."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from advnoise.data import sharing
from advnoise.data.loaders import Loader

Distributed = bool | Literal["same", "shards"]
"""True: all ranks share the call. False: this one works alone. ``"same"`` and ``"shards"`` are
like True, and say that every rank's loader holds the same images, or images of its own."""

# Ours: longer than any job. A rank that dies is still noticed at once, by its closed socket.
_LONGEST_WAIT = timedelta(days=14)

_waiting_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def rank() -> int:
    return dist.get_rank() if _initialized() else 0


@dataclass(frozen=True)
class Ranks:
    """The processes that work on a call together. Outside ``torch.distributed`` there is one."""

    rank: int = 0
    size: int = 1
    distributed: Distributed = False
    """The argument that gives these ranks, to hand on to an inner call."""

    @classmethod
    def of(cls, distributed: Distributed) -> "Ranks":
        if distributed not in (True, False, "same", "shards"):
            raise ValueError(
                f"distributed must be True, False, 'same' or 'shards', not {distributed!r}."
            )
        if not (distributed and _initialized()):
            return cls()
        return cls(dist.get_rank(), dist.get_world_size(), distributed)

    def seed(self, seed: int | None) -> int | None:
        """A different seed for each rank."""
        return None if seed is None else seed * self.size + self.rank

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, however late the last one comes."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, _waiting_group())
        return values

    def attempt[T](self, action: Callable[[], T]) -> list[T]:
        """Every rank's result. One's refusal is raised on all, or the rest would wait for ever."""
        outcome: Any
        try:
            outcome = action()
        except (OSError, ValueError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def on_rank_0[T](self, action: Callable[[], T]) -> T:
        """Rank 0's result, or its refusal, on every rank."""
        return self.attempt(action if self.rank == 0 else lambda: None)[0]  # type: ignore[return-value]

    def agree(self, value: object) -> bool:
        """Whether every rank has this value."""
        return all(other == value for other in self.gather(value))

    def first(self, tensor: Tensor) -> Tensor:
        """Rank 0's tensor."""
        return tensor if self.size == 1 else self.gather(tensor.cpu())[0].to(tensor.device)

    def mean(self, tensor: Tensor) -> Tensor:
        """The mean over ranks that go step by step together. It stays on the device."""
        if self.size == 1:
            return tensor
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=_waiting_group() if total.is_cpu else None)
        return total / self.size

    def share(self, loader: Loader) -> Loader:
        """This rank's part of the images that one process would see.

        Raises:
            ValueError: On every rank, if the loaders do not show how they are divided.
        """
        if self.size == 1:
            return loader
        if not self.agree(self.distributed):
            raise ValueError("Every rank must pass the same value as distributed=.")
        return loader if self.distributed == "shards" else sharing.share(loader, self)


def _initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def _waiting_group() -> Any:
    """All ranks again, over gloo: NCCL ends the job once a rank has waited for ten minutes."""
    world = dist.group.WORLD
    if world not in _waiting_groups:
        _waiting_groups[world] = dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)
    return _waiting_groups[world]
