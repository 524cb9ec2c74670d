"""Nests of tuples and dataclasses whose tensors all have one row per image."""

from dataclasses import fields
from typing import Any

from torch import Tensor

from advnoise._helpers import torch_private


def tree[T](kind: type[T]) -> type[T]:
    """Let the functions below, and graph capture, see the tensors in a dataclass."""
    names = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    torch_private.register_tree(
        kind,
        lambda node: ([getattr(node, name) for name in names], None),
        lambda children, _: kind(*children),
    )
    return kind


def take[T](nest: T, rows: Tensor | slice) -> T:
    """The same nest with only these rows of each tensor."""
    return torch_private.map_only(Tensor, lambda tensor: tensor[rows], nest)  # type: ignore[no-any-return]


def cloned[T](nest: T) -> T:
    return torch_private.map_only(Tensor, Tensor.clone, nest)  # type: ignore[no-any-return]


def tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in torch_private.leaves(nest) if isinstance(leaf, Tensor)]
