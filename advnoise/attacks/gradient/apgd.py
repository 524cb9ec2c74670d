"""Auto-PGD: gradient steps with momentum, and a step size that each image halves for itself."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from advnoise._helpers.settings import check_choice, check_count
from advnoise.attacks.base import Attack
from advnoise.attacks.gradient.apgd_l1 import run_apgd_l1
from advnoise.attacks.rivals import towards_each
from advnoise.backends.network import Probe
from advnoise.engine.runner import Algorithm, run
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.losses import LOSSES, Loss, LossName, targeted_dlr
from advnoise.threat.norms import per_image, pick, unit
from advnoise.threat.objective import AnyObjective, Objective
from advnoise.threat.threat import Threat

# All are the paper's. Windows between checkpoints are shares of the run.
_FIRST_STEP_SIZE = 2  # times eps
_MOMENTUM = 0.25
_RISING_SHARE = 0.75
_FIRST_WINDOW, _WINDOW_DECREASE, _SHORTEST_WINDOW = 0.22, 0.03, 0.06


@dataclass(frozen=True, kw_only=True)
class APGD(Attack):
    r"""Auto-PGD (`Croce and Hein, 2020 <https://arxiv.org/abs/2003.01690>`_): no step size to tune.

    Let L be the loss and P the projection into the ball and the bounds. A direction d is the sign
    of a gradient under L-infinity, and the gradient over its length under L2:

    .. math::

        z = P(u_t + \eta \, d(\nabla L(u_t)))

        u_{t+1} = P(u_t + 0.75 (z - u_t) + 0.25 (u_t - u_{t-1}))

    The step size starts at ``2 * eps``. At a checkpoint it halves, and the image goes back to its
    best point, if at most 75 % of the steps since the last one raised the loss, or if neither the
    size nor the best loss has changed.

    Under L1 (`Croce and Hein, 2021 <https://arxiv.org/abs/2103.01208>`_), P is the exact projection
    on the ball and the bounds together, and s holds the signs of the n steepest values, and zeros:

    .. math:: u_{t+1} = P(u_t + \eta s / n)

    n is two thirds of the values that the best point changes. The first 60 % of the steps run at
    ``3 * eps`` and ``2 * eps``, and only find a start for the rest.

    Departures from the papers: an L2 or L1 step spends nothing on values that their bound holds
    back. An L-infinity or L2 run starts inside the ball, not on its surface, and the spread of an
    L1 start scales with ``eps``. The cross-entropy is taken as its log-odds, which never underflow.

    Args:
        norm: ``"linf"``, ``"l2"`` or ``"l1"``.
        steps: Gradients per run. An image stops at its first success.
        loss: ``"ce"``, ``"margin"``, ``"dlr"``, ``"mse"``, or a function, as for :class:`BIM`.
        rivals: If above zero, make one run towards each of this many likeliest wrong classes, on
            the images that still stand, with the targeted DLR loss. ``rivals=9`` is APGD-T.
        draws: Gradients to average in each step, for a randomised model.

    Example:
        >>> result = advnoise.APGD(eps=4 / 255, steps=20, loss="dlr").run(model, images, labels)
    """

    steps: int = 100
    loss: LossName | Loss = "ce"
    rivals: int = 0
    draws: int = 1

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2", "l1")
    stops_early: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps)
        check_count("rivals", self.rivals, least=0)
        check_count("draws", self.draws)
        if not callable(self.loss):
            check_choice("loss", self.loss, LOSSES)
        if self.rivals and (self.target is not None or self.k > 1):
            raise ValueError("rivals chooses its own targets: leave out target and k.")

    def perturb(self, search: Search) -> Tensor:
        if self.rivals and search.goal.plain:
            return run_apgd_t(search, self.rivals, self.steps, draws=self.draws)
        return run_apgd(search, search.goal.objective(self.loss), self.steps, draws=self.draws)


def run_apgd(
    search: Search,
    objective: AnyObjective,
    steps: int,
    *,
    start: Tensor | None = None,
    draws: int = 1,
    exact: bool = False,
    published: bool = False,
) -> Tensor:
    """One run of Auto-PGD. It gives each image's best point.

    If ``published``, an L-infinity or L2 run starts and steps as the reference code does.
    """
    algorithm, threat = APGDSteps(steps, published), search.threat
    if threat.norm.order == 1:
        points = run_apgd_l1(search, objective, steps, start, draws, exact)
    else:
        start = _random_start(threat, published) if start is None else start
        state = algorithm.init(threat, start)
        points = run(search, algorithm, state, objective, draws=draws, exact=exact)
    return search.outcome(points)


def run_apgd_t(
    search: Search, rivals: int, steps: int, *, draws: int = 1, published: bool = False
) -> Tensor:
    """One run on the targeted DLR loss towards each of the likeliest wrong classes."""

    def attempt(branch: Search, rival: Tensor) -> Tensor:
        goal = branch.goal
        towards = Objective(targeted_dlr, (goal.labels, rival)) if goal.plain else goal.margin
        return run_apgd(branch, towards, steps, draws=draws, published=published)

    towards_each(search, rivals, attempt)
    return search.best.points


def _random_start(threat: Threat, on_surface: bool) -> Tensor:
    if not on_surface:
        return threat.project(threat.sample())
    direction = unit(threat.masked(threat.norm.sample(threat.origin)), threat.norm.order)
    return threat.project(threat.origin + threat.eps * direction)


class APGDState(NamedTuple):
    points: Tensor
    previous: Tensor
    previous_loss: Tensor
    best: Tensor
    best_loss: Tensor
    best_gradient: Tensor
    size: Tensor
    rises: Tensor
    """The steps since the last checkpoint that raised the loss."""
    halved: Tensor
    """Whether the last checkpoint halved the step size."""
    checkpoint_loss: Tensor
    """The best loss at that checkpoint."""


class _Phase(NamedTuple):
    first: bool = False
    last: bool = False
    window: int = 0
    """At a checkpoint, the number of steps since the one before."""


@dataclass(frozen=True)
class APGDSteps(Algorithm[APGDState]):
    steps: int
    published: bool = False

    rough_share: ClassVar[float] = 0.7  # ours: after the fourth checkpoint, steps are fine

    def init(self, threat: Threat, start: Tensor) -> APGDState:
        zero = start.new_zeros(len(start))
        lowest, size = zero - torch.inf, zero + _FIRST_STEP_SIZE * threat.eps
        gradient = torch.zeros_like(start)
        return APGDState(
            start, start, -lowest, start, lowest, gradient, size, zero, zero == 0, lowest
        )

    def phases(self) -> list[_Phase]:
        phases = [_Phase(first=True), *[_Phase()] * (self.steps - 1), _Phase(last=True)]
        checkpoint = window = max(int(_FIRST_WINDOW * self.steps), 1)
        while checkpoint < self.steps:
            phases[checkpoint] = _Phase(window=window)
            window -= max(int(_WINDOW_DECREASE * self.steps), 1)
            window = max(window, int(_SHORTEST_WINDOW * self.steps), 1)
            checkpoint += window
        return phases

    def needs_gradient(self, phase: _Phase) -> bool:
        return not phase.last

    def step(
        self, state: APGDState, probe: Probe, threat: Threat, goal: Goal, phase: _Phase
    ) -> APGDState:
        points, (_, loss, gradient) = state.points, probe
        improved = loss > state.best_loss
        state = state._replace(
            best=pick(improved, points, state.best),
            best_loss=torch.where(improved, loss, state.best_loss),
        )
        if phase.last:
            return state
        state = state._replace(
            best_gradient=pick(improved, gradient, state.best_gradient),
            rises=state.rises + (loss > state.previous_loss),
        )
        if phase.window:
            state = _checkpoint(state, phase.window)
            points = pick(state.halved, state.best, points)
            gradient = pick(state.halved, state.best_gradient, gradient)

        whole = self.published
        direction = threat.direction(gradient) if whole else threat.free_direction(gradient, points)
        ahead = threat.project(points.addcmul(per_image(state.size, points), direction))
        if not phase.first:
            ahead = threat.project(ahead.lerp(2 * points - state.previous, _MOMENTUM))
        return state._replace(points=ahead, previous=points, previous_loss=loss)

    def answer(self, state: APGDState) -> Tensor:
        return state.best

    def forget_losses(self, state: APGDState) -> APGDState:
        lowest = torch.full_like(state.best_loss, -torch.inf)
        return state._replace(best_loss=lowest, checkpoint_loss=lowest)


def _checkpoint(state: APGDState, window: int) -> APGDState:
    """Halve the step size where the loss oscillates, or has stalled at this size."""
    stalled = ~state.halved & (state.best_loss <= state.checkpoint_loss)
    halved = (state.rises <= _RISING_SHARE * window) | stalled
    size = torch.where(halved, state.size / 2, state.size)
    return state._replace(
        size=size, rises=0 * state.rises, halved=halved, checkpoint_loss=state.best_loss
    )
