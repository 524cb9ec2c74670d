"""DeepFool: step to the nearest linearised boundary until the prediction changes."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from advnoise._helpers.settings import check_count
from advnoise.attacks.minimal.base import MinimalAttack
from advnoise.attacks.minimal.boundary import (
    CANDIDATES,
    OVERSHOOT,
    margins,
    nearest_boundary,
    rivals_of,
)
from advnoise.backends.network import Probe
from advnoise.engine.runner import Algorithm, run
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.norms import per_image
from advnoise.threat.threat import Threat

# Ours, in place of the reference code's fixed 1e-4, to keep an image from stalling on the boundary:
# shares of the change so far, and of the size of a pixel.
_EXTRA_OF_CHANGE, _EXTRA_OF_PIXEL = 1e-3, 1e-6

_Phase = Literal["linearise", "look"]


@dataclass(frozen=True, kw_only=True)
class DeepFool(MinimalAttack):
    r"""DeepFool (`Moosavi-Dezfooli et al., 2016 <https://arxiv.org/abs/1511.04599>`_): a small L2
    or L-infinity change in a few steps.

    Each step linearises, at the current point u, the lead :math:`m_j` of each candidate class over
    the label, and crosses the nearest of their boundaries. With q the dual norm, d the gradient as
    a step of size one, and z starting at the image x:

    .. math::

        r = \min_j |m_j(u)| / \|\nabla m_j(u)\|_q

        z \gets \text{clip}(z + r \, d(\nabla m_j(u)))

        u \gets \text{clip}(x + (1 + \text{overshoot}) (z - x))

    Departures from the paper: points are clipped to the bounds, and r grows by a thousandth of the
    change so far, where the reference code adds 0.0001. A bisection (``refine``) takes back what
    the overshoot added.

    Args:
        norm: ``"l2"`` or ``"linf"``.
        steps: The most linearisations per image.
        candidates: How many of the likeliest wrong classes to try. Each costs a backward pass.
        overshoot: How far past the boundary to aim, as a share of the whole change.

    Example:
        >>> distance = advnoise.DeepFool().run(model, images, labels).distance
    """

    steps: int = 50
    candidates: int = CANDIDATES
    overshoot: float = OVERSHOOT

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps)
        check_count("candidates", self.candidates)

    def approach(self, search: Search) -> Tensor:
        first = search.branch(None, enough=torch.inf)  # an image stops at its first success
        steps = DeepFoolSteps(self.steps, self.overshoot)
        objective = margins(search.goal, rivals_of(search, self.candidates))
        last = run(first, steps, steps.init(search.threat), objective)
        search.merge(first, None)
        return last


class DeepFoolState(NamedTuple):
    points: Tensor
    aim: Tensor
    """The same before the overshoot."""


@dataclass(frozen=True)
class DeepFoolSteps(Algorithm[DeepFoolState]):
    steps: int
    overshoot: float

    def init(self, threat: Threat) -> DeepFoolState:
        return DeepFoolState(threat.origin, threat.origin)

    def phases(self) -> list[_Phase]:
        """A look costs one forward pass, and saves a finished image a backward pass per rival."""
        return ["linearise", "look"] * self.steps

    def needs_gradient(self, phase: _Phase) -> bool:
        return phase == "linearise"

    def step(
        self, state: DeepFoolState, probe: Probe, threat: Threat, goal: Goal, phase: _Phase
    ) -> DeepFoolState:
        if phase == "look":
            return state
        # Clipping shortens these steps, and short steps follow a curved boundary more closely.
        distance, normal, _ = nearest_boundary(probe, threat, None)
        extra = _EXTRA_OF_CHANGE * threat.distance(state.aim) + _EXTRA_OF_PIXEL * threat.scale
        aim = threat.clip(
            state.aim + per_image(distance + extra, normal) * threat.direction(normal)
        )
        return DeepFoolState(threat.clip(threat.origin.lerp(aim, 1 + self.overshoot)), aim)
