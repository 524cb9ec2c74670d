"""One pass over a loader that knows where each image came from, or else says nothing."""

import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, IterableDataset, SequentialSampler, default_collate

from advnoise.data import identity, loaders, samplers
from advnoise.data.loaders import Batch
from advnoise.data.samplers import IndexBatches


class Source:
    """A DataLoader's sampler is drawn from first, and the loader then reads just those items.

    Attributes:
        order: The indices in each batch, if they are known. Setting it changes what is read.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._drawn = [*map(list, loader.batch_sampler)] if _steerable(loader) else None
        self.order = _as_indices(self._drawn)

    @property
    def length(self) -> int | None:
        """The number of batches, if it is known."""
        return loaders.length(self._loader if self._drawn is None else self._drawn)

    def batches(self) -> Iterator[Batch]:
        order = self.order or self._drawn
        as_it_is = order is None or (_is_sequential(self._loader) and order == self._drawn)
        return loaders.batches(self._loader if as_it_is else loaders.steered(self._loader, order))  # type: ignore[arg-type]

    def origins(self, count: int, whole: bool) -> dict[str, NDArray[Any]]:
        """The ``index`` and ``file`` of the images that were read, as far as they are certain.

        Args:
            count: How many images the batches held.
            whole: Whether this is all of the user's loader, and not one rank's part.
        """
        dataset = getattr(self._loader, "dataset", None)
        if dataset is None or isinstance(dataset, IterableDataset):
            return {"index": np.arange(count)} if whole else {}
        items = samplers.flat(self.order or [])
        # Another collate function may reorder the items, or put others in the place of bad ones.
        if len(items) != count or self._loader.collate_fn is not default_collate:
            return {}
        columns = {"index": np.array(items, np.int64)}
        paths = [path for path, _ in identity.files(dataset, items) or []]
        if paths and isinstance(paths[0], str | os.PathLike) and os.path.isfile(paths[0]):
            columns["file"] = np.array([*map(os.path.abspath, paths)], object)
        return columns


def describe(loader: Any) -> dict[str, Any]:
    """What a loader says of itself."""
    dataset = identity.underlying(getattr(loader, "dataset", loader))[0]
    root = getattr(dataset, "root", None)
    return {
        "name": type(dataset).__name__,
        "root": os.path.abspath(root) if isinstance(root, str | os.PathLike) else None,
        "batch_size": getattr(loader, "batch_size", None),
    }


def class_names(loader: Any) -> Sequence[str] | None:
    """What the loader's data set calls its labels."""
    dataset = identity.underlying(getattr(loader, "dataset", None))[0]
    names = getattr(dataset, "class_names", None) or getattr(dataset, "classes", None)
    return names if isinstance(names, list | tuple) else None


def contents(loader: Any) -> dict[str, Any]:
    """Values that change with the loader's images, as far as any show without a pass over it."""
    found: dict[str, Any] = {"batches": loaders.length(loader)}
    if type(loader) in (list, tuple):
        found["images"] = [*map(identity.keys, loaders.batches(loader))]
    elif found["batches"] is not None and _steerable(loader):
        order = _as_indices(samplers.one_pass(loader.batch_sampler)) or []
        items = sorted(map(int, samplers.population(loader, order)))
        found |= {"batch size": loader.batch_size, "items": items}
        found["files or tensors"] = identity.listing(loader.dataset, items)
    return {name: value for name, value in found.items() if value is not None}


def _steerable(loader: Any) -> bool:
    return loaders.is_indexed(loader) and loaders.is_plain(loader)


def _is_sequential(loader: Any) -> bool:
    """Such a loader is read itself, so that it keeps its persistent workers."""
    batcher = loader.batch_sampler
    plain = type(batcher) is BatchSampler and type(batcher.sampler) is SequentialSampler
    return plain and getattr(loader, "in_order", True)


def _as_indices(batches: list[list[Any]] | None) -> IndexBatches | None:
    try:
        return None if batches is None else [[*map(operator.index, batch)] for batch in batches]
    except TypeError:  # a data set may take keys of any kind
        return None
