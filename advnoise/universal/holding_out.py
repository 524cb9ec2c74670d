"""Keeping some of a loader's images out of a fit, so that it can be scored on them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from advnoise.data import loaders
from advnoise.data.fingerprints import image_fingerprints
from advnoise.data.loaders import Loader
from advnoise.data.ranks import Ranks
from advnoise.threat.pixels import digest
from advnoise.universal import stream
from advnoise.universal.stream import Example, Reader

FEWEST_HELD_OUT = 8
_ONE_IN = 8
_MOST_COPIES = 0.05  # ours: leaving these out moves a score by five points at most


def split(
    loader: Loader, needed: int, wanted: int, reader: Reader
) -> tuple[list[Example], Iterator[Example]]:
    """Up to ``wanted`` held-out examples, and the supply of the others.

    A loader that cannot spare :data:`FEWEST_HELD_OUT` gives all of its images to the fit. For one
    without random access, the list fills as the supply is read.
    """
    items = loaders.indices(loader, stream.MOST_INDICES)
    if items is None:
        held: list[Example] = []
        return held, _withholding(stream.examples(loader, needed, reader), held, wanted)
    distinct = list(dict.fromkeys(items))
    count = min(wanted, len(distinct) // _ONE_IN)
    if count < FEWEST_HELD_OUT:
        return [], stream.examples(loader, needed, reader)
    chosen = {distinct[place] for place in torch.randperm(len(distinct))[:count].tolist()}
    rest = loaders.rebuilt(loader, [item for item in items if item not in chosen])
    held = [*stream.one_pass(loaders.rebuilt(loader, sorted(chosen)), reader)]
    return held, stream.examples(rest, needed, reader)


def without_copies(held: list[Example], fitted: list[Tensor], ranks: Ranks) -> list[Example]:
    """Those whose fingerprint no rank has fitted on, or none if that leaves a skewed sample.

    An oversampled data set repeats its rare classes, so copies are not a random part of it.
    """
    seen = set().union(*ranks.gather(torch.cat(fitted).tolist() if fitted else []))
    rest = [one for one in held if not seen or int(image_fingerprints(one[0][None])) not in seen]
    return rest if len(rest) >= (1 - _MOST_COPIES) * len(held) else []


def _withholding(source: Iterator[Example], held: list[Example], wanted: int) -> Iterator[Example]:
    """Put every eighth new image aside. It is known by its content when it comes round again."""
    seen: set[str] = set()
    withheld: set[str] = set()
    for example in source:
        key = digest(example[0])
        if key in withheld and len(held) < FEWEST_HELD_OUT:
            held.clear()
            yield example
            yield from source
        if len(held) < wanted and key not in seen:
            seen.add(key)
            if len(seen) % _ONE_IN == 0:
                withheld.add(key)
                held.append(example)
        if key not in withheld:
            yield example
