"""Joining a loader's batches into pools."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from advnoise.backends.backend import Backend
from advnoise.data.loaders import Batch
from advnoise.threat.labels import as_labels

# An attack's state is some tens of copies of its pool, which this keeps to a tenth of a GPU.
_CPU_POOL_VALUES, _CPU_POOL_IMAGES = 1 << 22, 1024
_GPU_BYTES_PER_POOL_VALUE, _GPU_POOL_IMAGES = 1024, 8192
# Ours. A growing pool holds this share of the images before it, so a kill costs a third at most.
_GROWTH = 0.5


def pooled(batches: Iterable[Batch], growing: bool = False) -> Iterator[Batch]:
    """Join batches, so that the images still open in an attack fill the device between them."""
    pool: list[tuple[Tensor, Tensor | None]] = []
    count = before = 0
    for images, labels in batches:
        if pool and (images.shape[1:], images.dtype) != (pool[0][0].shape[1:], pool[0][0].dtype):
            yield _joined(pool)
            pool, count, before = [], 0, before + count
        # Copies, because a loader may reuse its buffers.
        classes = None if labels is None else as_labels(labels, len(images))[0]
        pool.append((images.detach().clone(), classes))
        count += len(images)
        if count >= _pool_size(images) or (growing and count + len(images) > _GROWTH * before):
            yield _joined(pool)
            pool, count, before = [], 0, before + count
    if pool:
        yield _joined(pool)


def leaving_the_model(backend: Backend, batches: Iterator[Batch]) -> Iterator[Batch]:
    """The batches, as long as reading them leaves the model as it is. A pool reads ahead."""
    before = backend.network.snapshot()
    for batch in batches:
        if backend.network.snapshot() != before:
            raise ValueError(
                "The loader changes the model between batches, which evaluate reads ahead of the "
                "work. Evaluate each part by itself, or do it under advnoise.speed(fuse=False)."
            )
        yield batch
        before = backend.network.snapshot()


def _pool_size(images: Tensor) -> int:
    values, most = _CPU_POOL_VALUES, _CPU_POOL_IMAGES
    if images.is_cuda:
        memory = torch.cuda.get_device_properties(images.device).total_memory
        values, most = memory // _GPU_BYTES_PER_POOL_VALUE, _GPU_POOL_IMAGES
    return min(values // images.shape[1:].numel(), most)


def _joined(pool: list[tuple[Tensor, Tensor | None]]) -> Batch:
    images, labels = zip(*pool, strict=True)
    return Batch(torch.cat(images), None if labels[0] is None else torch.cat(labels))
