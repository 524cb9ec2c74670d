"""Reading some of a report's images again."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from advnoise.data import loaders
from advnoise.data.fingerprints import image_fingerprints
from advnoise.data.loaders import Batch, Loader
from advnoise.evaluation.report import Report
from advnoise.threat.labels import as_labels


def images_of(rows: Report, loader: Loader) -> Loader:
    """A loader of these rows' images, from the one that the report was made of."""
    if "index" in rows.per_image and loaders.indices(loader, 1):
        return loaders.rebuilt(loader, rows.per_image["index"].tolist())
    return _Sieve(loader, rows.per_image["fingerprint"])


@dataclass(frozen=True)
class _Sieve:
    """Without random access, images are known by their pixels."""

    loader: Loader
    fingerprints: NDArray[Any]

    def __iter__(self) -> Iterator[Batch]:
        for images, labels in loaders.batches(self.loader):
            marks = image_fingerprints(images).cpu().numpy()
            wanted = torch.from_numpy(np.isin(marks, self.fingerprints))
            classes = None if labels is None else as_labels(labels, len(images))[0][wanted]
            yield Batch(images[wanted], classes)
