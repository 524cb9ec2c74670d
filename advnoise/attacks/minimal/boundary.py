"""The nearest decision boundary of the linearised model."""

from typing import NamedTuple

import torch
from torch import Tensor

from advnoise.backends.network import Probe
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.losses import own_logit
from advnoise.threat.objective import Objective
from advnoise.threat.threat import Threat

CANDIDATES = 9
"""The wrong classes among the likeliest ten, as in DeepFool's reference code."""
OVERSHOOT = 0.02
"""How far past a linearised boundary to aim, as a share of the change: the DeepFool paper's."""


class Boundary(NamedTuple):
    distance: Tensor
    normal: Tensor
    """The gradient of the margin towards it."""
    choice: Tensor
    """Its place among the rivals."""


def rivals_of(search: Search, candidates: int) -> Tensor:
    """The classes whose boundaries to try: those that were likeliest when clean."""
    return search.goal.rivals(search.clean_logits, candidates if search.goal.plain else 1)


def margins(goal: Goal, rivals: Tensor) -> Objective:
    """One margin for each rival, and so one gradient."""
    return Objective(_margins, (goal, rivals))


def nearest_boundary(probe: Probe, threat: Threat, points: Tensor | None) -> Boundary:
    """From a probe of :func:`margins`. Pixels of ``points`` that lie at a bound do not count."""
    distances, normals = _linearised(probe, threat, points)
    distance, choice = distances.min(1)
    rows = torch.arange(len(choice), device=choice.device)
    return Boundary(distance.nan_to_num(posinf=0), torch.stack(normals, 1)[rows, choice], choice)


def first_boundary(search: Search) -> tuple[Boundary, Tensor]:
    """The boundary nearest to each clean image, and the class on its far side."""
    rivals, origin = rivals_of(search, CANDIDATES), search.threat.origin
    boundary = nearest_boundary(
        search.gradient(origin, margins(search.goal, rivals)), search.threat, origin
    )
    return boundary, rivals.gather(1, boundary.choice[:, None])[:, 0]


def linear_distances(search: Search, rivals: Tensor) -> Tensor:
    """From each clean image to the linearised boundary of each rival."""
    origin = search.threat.origin
    probe = search.gradient(origin, margins(search.goal, rivals))
    return _linearised(probe, search.threat, origin)[0]


def _linearised(probe: Probe, threat: Threat, points: Tensor | None) -> tuple[Tensor, list[Tensor]]:
    gradients = probe.gradient.unbind(1)
    normals = [threat.masked(g) if points is None else threat.usable(g, points) for g in gradients]
    slopes = torch.stack([threat.norm.dual_size(normal) for normal in normals], 1)
    return (probe.loss.abs() / slopes).nan_to_num(torch.inf, torch.inf), normals


def _margins(logits: Tensor, goal: Goal, rivals: Tensor) -> Tensor:
    if goal.plain:
        return logits.gather(1, rivals) - own_logit(logits, goal.labels)[:, None]
    return goal.margin(logits)[:, None]
