"""An endless, shuffled supply of examples from any loader, in bounded memory."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor

from advnoise._helpers.state import random_state, rewinding
from advnoise._helpers.torch_private import holds_data
from advnoise.data import loaders
from advnoise.data.loaders import Batch, Loader
from advnoise.engine.diagnostics import warn
from advnoise.threat.labels import as_labels

Example = tuple[Tensor, int | None]
"""One image in pixel units, on the model's device, with its label."""

MIXED_SIZES = "One noise needs images of one size. Resize or crop them in the loader."

_POOL_BYTES = 1 << 28
_POOL_IMAGES = range(64, 10_000)
_LONGEST_SCAN = 100_000
MOST_INDICES = 2_000_000
_CACHE_BYTES = 1 << 30  # 7,000 photographs of 224 pixels, as bytes
_DECODED_TOGETHER = 8


class Reader(Protocol):
    def points(self, images: Tensor) -> Tensor: ...
    def predict(self, points: Tensor) -> Tensor: ...


def size(loader: Loader) -> int:
    """The number of images in one pass."""
    items = loaders.indices(loader, MOST_INDICES)
    if items is None and loaders.length(loader) is None:
        raise ValueError("Counting in epochs needs a loader with a length. Give budget= instead.")
    total = len(items) if items is not None else sum(len(b.images) for b in loaders.batches(loader))
    if not total:
        raise ValueError(loaders.EMPTY)
    return total


def examples(loader: Loader, needed: int, reader: Reader) -> Iterator[Example]:
    """At least ``needed`` examples in random order, going round the loader if it has fewer."""
    items = loaders.indices(loader, MOST_INDICES)
    if items is None:
        return _pooled(loader, needed, reader)
    if not items:
        raise ValueError(loaders.EMPTY)
    rounds = [torch.randperm(len(items)) for _ in range(-(-needed // len(items)))]
    order = [items[index] for index in torch.cat(rounds)[:needed].tolist()]
    if needed > len(items) and _is_repeatable(loader, items[0]):
        return _cached(loader, order, reader)
    return one_pass(loaders.rebuilt(loader, order, _DECODED_TOGETHER), reader)


def take(source: Iterator[Example], number: int) -> Batch:
    drawn = list(islice(source, number))
    if not drawn:
        raise ValueError("The loader yielded fewer images than its data set holds.")
    images, labels = zip(*drawn, strict=True)
    if len({image.shape for image in images}) > 1:
        raise ValueError(MIXED_SIZES)
    return Batch(torch.stack(images), None if None in labels else torch.tensor(labels))


def _is_repeatable(loader: Any, item: int) -> bool:
    """Whether an item is the same at each visit, as it is not under random augmentation."""
    with rewinding() as generators:
        before = random_state(generators)
        first, second = (_read(loader, item) for _ in range(2))
        return random_state(generators) == before and torch.equal(first, second)


def _read(loader: Any, item: int) -> Tensor:
    return next(loaders.batches([loader.collate_fn([loader.dataset[item]])])).images


def _cached(loader: Loader, order: list[int], reader: Reader) -> Iterator[Example]:
    """Decode each item once, for as many as fit into memory, and the others at each visit."""
    capacity = _CACHE_BYTES // _compact(reader.points(_read(loader, order[0]))).nbytes
    kept = set(islice(dict.fromkeys(order), capacity))
    first_visits = {item: place for place, item in reversed([*enumerate(order)])}
    misses = [i for place, i in enumerate(order) if i not in kept or first_visits[i] == place]
    decoded = one_pass(loaders.rebuilt(loader, misses, _DECODED_TOGETHER), reader)
    cache: dict[int, Example] = {}
    for item in order:
        if item in cache:
            image, label = cache[item]
            yield image if image.is_floating_point() else image / 255, label
        elif example := next(decoded, None):
            if item in kept:
                cache[item] = _compact(example[0]), example[1]
            yield example


def _compact(points: Tensor) -> Tensor:
    """As bytes, if that loses nothing."""
    levels = (255 * points).round().clamp(0, 255).to(torch.uint8)
    exact = (
        points.dtype == torch.float32
        and holds_data(points)
        and (levels / 255 - points).abs().max() < 1e-7
    )
    return levels if exact else points


def one_pass(loader: Loader, reader: Reader) -> Iterator[Example]:
    for images, labels in loaders.batches(loader):
        classes = (
            [None] * len(images) if labels is None else as_labels(labels, len(images))[0].tolist()
        )
        # A copy, so that an example neither keeps its batch alive nor changes with it.
        yield from zip((image.clone() for image in reader.points(images)), classes, strict=True)


def _pooled(loader: Loader, needed: int, reader: Reader) -> Iterator[Example]:
    """For a loader without random access: read a pool of examples, shuffle it, and repeat."""
    spare: list[Example] = []
    seen = 0
    while True:
        source, before = one_pass(loader, reader), seen
        for first in source:
            fitting = min(_POOL_BYTES // first[0].nbytes, needed, _POOL_IMAGES.stop)
            capacity = max(fitting, _POOL_IMAGES.start)
            pool = _labelled([first, *islice(source, capacity - 1)], reader.predict)
            seen += len(pool)
            if len(pool) == capacity and _in_class_order(pool):
                seen += _resample(pool, islice(source, _LONGEST_SCAN))
                pool = _labelled(pool, reader.predict)
                if seen > 2 * capacity:  # too long to read again for each pool
                    yield from _cycle(pool)
            # Should the loader not start again, a short last pool would be too little to reuse.
            spare = pool if len(pool) >= len(spare) else spare
            yield from _shuffled(pool)
        if not spare:
            raise ValueError(loaders.EMPTY)
        if seen == before:
            warn(
                f"The loader ran out after {seen} of the {needed} images wanted and cannot start "
                f"again, so the fit reuses {len(spare)} of them."
            )
            yield from _cycle(spare)


def _labelled(pool: list[Example], predict: Callable[[Tensor], Tensor]) -> list[Example]:
    missing = [index for index, (_, label) in enumerate(pool) if label is None]
    for start in range(0, len(missing), 16):
        part = missing[start : start + 16]
        images = take((pool[index] for index in part), len(part)).images
        for index, label in zip(part, predict(images).tolist(), strict=True):
            pool[index] = pool[index][0], label
    return pool


def _in_class_order(pool: list[Example]) -> bool:
    """Shuffled labels fall about as often as they rise."""
    moves = torch.tensor([label for _, label in pool]).diff()
    return min(int((moves > 0).sum()), int((moves < 0).sum())) < 0.2 * len(moves)


def _resample(pool: list[Example], rest: Iterator[Example]) -> int:
    """Make the pool a uniform sample of itself and the rest. Give the number of examples read."""
    read = 0
    for read, example in enumerate(rest, 1):
        slot = int(torch.randint(len(pool) + read, ()))
        if slot < len(pool):
            pool[slot] = example
    return read


def _shuffled(pool: list[Example]) -> Iterator[Example]:
    return (pool[index] for index in torch.randperm(len(pool)).tolist())


def _cycle(pool: list[Example]) -> Iterator[Example]:
    while True:
        yield from _shuffled(pool)
