"""A first point beyond the boundary, for an attack that walks back from there."""

import math

import torch
from torch import Tensor

from advnoise.attacks.black_box.planes import LowFrequencies
from advnoise.engine.search import Search

# Ours. Noise grows by half each try, until it swamps the image, and then starts over more finely.
_WEAKEST_NOISE, _NOISE_GROWTH, _TRIES_IN_A_SERIES = 0.25, 1.5, 8
_FREQUENCY_SHARES = (1 / 4, 1, 1 / 16)
_MOST_TRIES = 100


def find_starts(search: Search, batch: Search, given: Tensor | None, queries: int) -> int:
    """Offer the tracker points until each image has a success. Give the most queries spent on one.

    They are ``given`` images, then noise, and the other images of the ``batch``: for a target at
    once, and else where the first series of noise has failed.
    """
    threat, spent = search.threat, 0
    if given is not None and queries > 1:
        spent = _try_given(search, given, queries - 1)
    for turn in range(min(queries - spent, _MOST_TRIES)):
        if search.best.success.all():
            break
        spent += 1
        if turn == (_TRIES_IN_A_SERIES if search.goal.target is None else 0):
            _try_nearest(search, batch.threat.origin, batch.clean_logits)
            continue
        series, level = divmod(turn, _TRIES_IN_A_SERIES)
        band = LowFrequencies.of(threat.origin, _FREQUENCY_SHARES[series % len(_FREQUENCY_SHARES)])
        size = _WEAKEST_NOISE * _NOISE_GROWTH**level * math.sqrt(band.shape.numel())
        noise = threat.space.width * size * band.images(band.draw(len(search)))
        search.judge(threat.clip(threat.origin + noise), ~search.best.success)
    return spent


def _try_given(search: Search, images: Tensor, queries: int) -> int:
    """The images that need a start share the queries for classifying these."""
    source, rows = search.threat.source, (~search.best.success).nonzero()[:, 0]
    if images.shape[1:] != source.shape[1:]:
        raise ValueError(
            f"starts has shape {tuple(images.shape)}, but must be a batch of images of shape "
            f"{tuple(source.shape[1:])}."
        )
    images = images[: queries * len(rows)].detach().to(source, copy=True)
    pool, turns = search.threat.space.points(images), math.ceil(len(images) / len(rows))
    search.queries.add(rows.repeat(turns)[: len(images)])
    _try_nearest(search, pool, torch.cat([*map(search.backend.logits, images.split(len(source)))]))
    return turns + 1


def _try_nearest(search: Search, pool: Tensor, logits: Tensor) -> None:
    """Try, for each image, the nearest of the pool that meets its goal."""
    threat, goal = search.threat, search.goal
    leading = logits.topk(goal.k).indices
    inside = (leading == goal.classes[:, None, None]).any(2)
    meets = ~inside if goal.target is None else inside
    distances = torch.cdist(threat.origin.flatten(1), pool.flatten(1))
    nearest = distances.masked_fill(~meets, torch.inf).argmin(1)
    search.judge(threat.clip(pool[nearest]), meets.any(1) & ~search.best.success)
