"""With many classes, the likeliest are often not the nearest (Melamed et al., 2024)."""

import torch
from torch import Tensor

from advnoise.attacks.minimal.boundary import linear_distances, margins
from advnoise.engine.search import Search

# Ours. Each candidate costs a gradient, and each probe a forward pass.
_CANDIDATES, _PROBES = 36, 8


def nearest_rivals(search: Search, count: int) -> tuple[Tensor, Tensor]:
    """The wrong classes whose linearised boundaries are nearest, and the distance of the first."""
    candidates = _candidates(search, count)
    parts = [linear_distances(search, part) for part in candidates.split(count, 1)]
    distances, order = torch.cat(parts, 1).sort(dim=1, stable=True)
    return candidates.gather(1, order[:, :count]), distances[:, 0]


def _candidates(search: Search, likeliest: int) -> Tensor:
    """The likeliest classes, and those whose gap is least for how far random changes move it."""
    clean, threat = search.clean_logits, search.threat
    classes = search.goal.rivals(clean, clean.shape[1])
    if classes.shape[1] <= _CANDIDATES:
        return classes
    leads = margins(search.goal, classes)
    gaps = leads(clean)
    moves = [leads(search.logits(threat.project(threat.sample()))) - gaps for _ in range(_PROBES)]
    distances = (gaps.abs() / torch.stack(moves).norm(dim=0)).nan_to_num(torch.inf, torch.inf)
    distances[:, :likeliest] = 0
    return classes.gather(1, distances.argsort(dim=1, stable=True)[:, :_CANDIDATES])
