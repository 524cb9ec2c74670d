"""Telling whether two processes, or two runs, hold the same images, without sending them."""

import hashlib
import os
import random
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import DatasetFolder

from advnoise._helpers.state import seeded
from advnoise.data import loaders
from advnoise.data.folders import ImageFolder
from advnoise.data.loaders import Batch
from advnoise.threat.labels import as_labels
from advnoise.threat.pixels import digest

_READERS = ("__getitem__", "__getitems__")


class Key(NamedTuple):
    """What one image is known by."""

    pixels: str
    label: int | None


@contextmanager
def same_draws(seed: int = 0) -> Generator[None, None, None]:
    """Shuffle and augment alike on every rank, and leave the global generators as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with seeded(seed):
            _seed_all(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def keys(batch: Batch) -> list[Key]:
    images, labels = batch
    classes = [None] * len(images) if labels is None else as_labels(labels, len(images))[0].tolist()
    return [Key(digest(image), label) for image, label in zip(images.cpu(), classes, strict=True)]


def read_keys(loader: Any, items: Sequence[int]) -> list[Key]:
    """Read these items of a DataLoader's data set, with its workers."""
    collate = partial(_collate_keys, loader.collate_fn)
    # Each reader's first item comes before any reseeding, so it gets one to throw away.
    primers = list(items[:1]) * max(loader.num_workers, 1)
    reader = loaders.like(loader, sampler=[*primers, *items], collate_fn=collate)
    with same_draws():
        return [key for item in islice(reader, len(primers), None) for key in item]


def listing(dataset: Any, items: Sequence[int]) -> str | None:
    """A hash of what these items are, for a data set that tells it without being read."""
    dataset, items = underlying(dataset, items)
    entries: Any
    if type(dataset).__getitem__ is TensorDataset.__getitem__:
        entries = digest(*dataset.tensors), sorted(map(int, items))
    elif (found := files(dataset, items)) is not None:
        entries = sorted(_file(*sample) for sample in found)
    else:
        return None
    return hashlib.sha256(repr(entries).encode()).hexdigest()


def files(dataset: Any, items: Sequence[int]) -> list[tuple[Any, Any]] | None:
    """The path and label of each item, for a data set that is known to read just those."""
    dataset, items = underlying(dataset, items)
    reader = None if hasattr(dataset, "__getitems__") else type(dataset).__getitem__
    if reader is DatasetFolder.__getitem__:
        return [dataset.samples[item] for item in items]
    if reader is ImageFolder.__getitem__:
        return [(dataset.paths[item], dataset.labels and dataset.labels[item]) for item in items]
    return None


def underlying(dataset: Any, items: Sequence[int] = ()) -> tuple[Any, Sequence[int]]:
    """The data set under any Subsets, and these items' places in it."""
    while all(getattr(type(dataset), name, None) is vars(Subset)[name] for name in _READERS):
        dataset, items = dataset.dataset, [dataset.indices[item] for item in items]
    return dataset, items


def _file(path: Any, label: Any) -> str:
    # With the size, because each node may keep a shard of its own under the same names.
    size = os.path.getsize(path) if os.path.exists(path) else None
    return repr((os.path.abspath(path), size, label))


def _seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002


def _collate_keys(collate: Any, samples: list[Any]) -> list[Key]:
    """One item's keys. Every item gets the same draws, so its place does not change them."""
    found = [key for batch in loaders.batches([collate(samples)]) for key in keys(batch)]
    _seed_all(0)  # for the next item, which this process is about to read
    return found
