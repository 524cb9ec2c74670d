"""The one loop: which images are still open, and how their steps reach the device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from advnoise._helpers.trees import take
from advnoise.backends.backend import Backend, standard_size
from advnoise.backends.network import Probe
from advnoise.backends.planning import DEVICE_BOUND_VALUES
from advnoise.engine.diagnostics import GradientLog
from advnoise.engine.queries import (
    Transform,
    copies_per_pass,
    mean_of,
    pixel_probe,
    supplied,
    transformed_probe,
)
from advnoise.engine.search import Search
from advnoise.engine.tracker import Best, Criterion
from advnoise.threat.goal import Goal
from advnoise.threat.objective import AnyObjective, Objective
from advnoise.threat.threat import Threat

# Where the host must wait for the device to learn what is decided, it asks this many steps apart.
_STEPS_BETWEEN_LOOKS = 16
_STEPS_BETWEEN_EAGER = 64
# A rough pass is believed, until the model confirms it, if it clears this many times its rounding.
_ROUGH_CLEARANCE = 2


class HasPoints(Protocol):
    @property
    def points(self) -> Tensor:
        """What the model is to see next."""


class Algorithm[State: HasPoints](ABC):
    """An attack's mathematics: hashable settings, and a step over a state of batch-first tensors.

    Each has an ``init``, with arguments of its own, that gives the first state. A step reads
    nothing on the host, keeps no indices and never stops early, so the runner is free to drop rows
    from the state and to replay the step as a graph.
    """

    rough_share: ClassVar[float] = 0
    """The share of an evaluation's steps, from the first, that may run at reduced precision."""
    anneals: ClassVar[bool] = True
    """Whether surrogate gradients, if the run takes them, give way to the true ones."""

    @abstractmethod
    def phases(self) -> Sequence[Hashable]:
        """One value for each pass. Steps of equal phase do the same operations."""

    @abstractmethod
    def step(self, state: State, probe: Probe, threat: Threat, goal: Goal, phase: Any) -> State:
        """The next state, from the model's answer at ``state.points``."""

    def needs_gradient(self, phase: Any) -> bool:
        return True

    def answer(self, state: State) -> Tensor:
        return state.points

    def forget_losses(self, state: State) -> State:
        """The precision has changed, so earlier losses cannot be compared with later ones."""
        return state


class _Carry(NamedTuple):
    """All that a step reads and writes, for the open images."""

    state: Any
    threat: Threat
    goal: Goal
    objective: Objective
    log: GradientLog
    best: Best | None
    """The best points of this run, which the tracker has yet to see."""
    logits: Tensor | None
    scale: Tensor | None
    """The tracker's. By a smaller one, a run could keep a success that the tracker then refuses."""


def run[State: HasPoints](
    search: Search,
    algorithm: Algorithm[State],
    state: State,
    objective: AnyObjective,
    *,
    draws: int = 1,
    exact: bool = False,
    wanted: Tensor | None = None,
    transform: Transform | None = None,
    whole: bool = False,
) -> Tensor:
    """Run an algorithm from its first state, and give its answer for each image.

    Args:
        draws: The number of passes to average in each step.
        exact: Keep to the model's precision throughout.
        wanted: The images to work on, if not all the open ones.
        transform: A differentiable change of the points on their way to the model.
        whole: A part holds a user's own values or asks the host, so it can be neither cut nor
            recorded.
    """
    phases, backend = algorithm.phases(), search.backend
    rows = search.open_rows(wanted)
    if rows is not None and not len(rows):
        return search.best.points
    backend.expect(search.threat.source, len(phases) * draws)
    share = algorithm.rough_share if search.tracking or not algorithm.rough_share else 1
    rough_steps = 0 if exact or not backend.resolves(search.threat) else int(share * len(phases))
    # Only the search can track a whole batch, or points whose logits a transform hides.
    by_search = (whole or transform is not None) and (search.tracking or rows is not None)
    if isinstance(objective, Objective) and not by_search:
        steps = _Run(search, algorithm, draws, transform, recorded=not whole)
        return steps.all_steps(state, objective, rows, rough_steps)

    transform = None if transform is None else supplied(transform, origin=search.threat.origin)
    for index, phase in enumerate(phases):
        state = algorithm.forget_losses(state) if 0 < index == rough_steps else state
        backend.anneal(algorithm.anneals * index / len(phases))
        draw = partial(
            search.probe, state.points, objective, transform, index < rough_steps, wanted
        )
        state = algorithm.step(state, mean_of(draw, draws), search.threat, search.goal, phase)
        if search.done:
            break
    return algorithm.answer(state)


def replay_step[T](
    backend: Backend,
    name: Hashable,
    step: Callable[[T, Any], tuple[T, Any]],
    carry: T,
    inputs: Any,
    index: int,
    rough: bool,
) -> tuple[T, Any]:
    """Take a step, as one graph if it has a ``name`` that stands for all its settings."""
    # Python runs a step now and then, because only there can the back end check its route.
    if backend.graphs is None or name is None or index % _STEPS_BETWEEN_EAGER == 0:
        return step(carry, inputs)
    return backend.graphs.run((name, backend.route_name(rough)), step, carry, inputs)


def _is_margin(objective: Objective, goal: Goal) -> bool:
    """Whether the objective gives what the tracker would compute again."""
    given, margin = ((one.function, *one.arguments) for one in (objective, goal.margin))
    return [*map(id, given)] == [*map(id, margin)]


class _Run:
    """One run on a shrinking batch."""

    def __init__(
        self,
        search: Search,
        algorithm: Algorithm[Any],
        draws: int,
        transform: Transform | None,
        recorded: bool,
    ) -> None:
        self.search, self.algorithm, self.draws = search, algorithm, draws
        self.transform, self.recorded = transform, recorded
        shared = 1 if transform is None else draws
        self.copies = copies_per_pass(search.backend, search.threat.source, shared)
        self.backend = search.backend
        self.criterion = search.tracker.criterion if search.tracking else None
        self.raises_margin = False
        self.passes = 0
        """Those of the present rows that have yet to be counted."""

    def all_steps(
        self, state: Any, objective: Objective, rows: Tensor | None, rough_steps: int
    ) -> Tensor:
        search, phases = self.search, self.algorithm.phases()
        self.raises_margin = _is_margin(objective, search.goal)
        blank = GradientLog.blank(search.threat.origin)
        scale = None if search.tracker.best is None else search.tracker.best.scale.clone()
        carry = _Carry(state, search.threat, search.goal, objective, blank, None, None, scale)
        carry = carry if rows is None else take(carry, rows)
        for index, phase in enumerate(phases):
            rough = index < rough_steps
            if 0 < index == rough_steps:
                self._commit(carry, rows, rough=True)
                carry = carry._replace(state=self.algorithm.forget_losses(carry.state), best=None)
            self.backend.anneal(self.algorithm.anneals * index / len(phases))
            settings = self.criterion, self.draws, self.raises_margin, self.transform, self.copies
            name = (self.algorithm, phase, *settings) if self.recorded else None
            step = partial(self._step, phase, rough)
            carry, _ = replay_step(self.backend, name, step, carry, None, index, rough)
            self.passes += self.draws if self.algorithm.needs_gradient(phase) else 1
            if search.stopping and self._looks(carry, index + 1):
                carry, rows = self._drop_decided(carry, rows, rough)
                if not len(carry.threat.origin):
                    return search.best.points
        self._count(rows)
        self._commit(carry, rows, rough_steps == len(phases))
        if rows is None:
            search.last_logits = carry.logits
            return self.algorithm.answer(carry.state).clone()  # it may lie in a graph's buffer
        return search.best.points.index_copy(0, rows, self.algorithm.answer(carry.state))

    def _step(self, phase: Hashable, rough: bool, carry: _Carry, _: None) -> tuple[_Carry, None]:
        state, threat, goal, objective, log, best, _logits, scale = carry
        criterion, margin = self._criterion(rough), None
        if self.transform is not None:
            probe, size = transformed_probe(
                self.backend,
                threat.space,
                state.points,
                objective,
                supplied(self.transform, origin=threat.origin),
                draws=self.draws,
                copies=self.copies,
                rough=rough,
            )
            log = log.record(size)
        elif self.algorithm.needs_gradient(phase):
            skip = None
            if self.search.stopping and criterion and criterion.enough is None and self.draws == 1:
                seen = scale if best is None else best.scale
                seen = torch.zeros_like(log.largest) if seen is None else seen
                skip = Objective(criterion.succeeds, (goal, seen))
            probe, size = pixel_probe(
                self.backend,
                threat.space,
                threat.images(state.points),
                objective,
                draws=self.draws,
                rough=rough,
                skip=skip,
            )
            log = log.record(size)
        else:
            logits = self.backend.logits(threat.images(state.points))
            loss = objective(logits)
            probe = Probe(logits, loss.to(state.points.dtype), logits[:, :0])
            margin = loss if self.raises_margin else None
        if criterion is not None:
            best = criterion.update_best(
                best, state.points, probe.logits, threat, goal, margin=margin, scale=scale
            )
        state = self.algorithm.step(state, probe, threat, goal, phase)
        return _Carry(state, threat, goal, objective, log, best, probe.logits, scale), None

    def _criterion(self, rough: bool) -> Criterion | None:
        if self.criterion is None or not rough or self.backend.rough is None:
            return self.criterion
        resolution = _ROUGH_CLEARANCE * torch.finfo(self.backend.rough).eps
        return replace(self.criterion, resolution=resolution)

    def _looks(self, carry: _Carry, steps: int) -> bool:
        """Whether to look for decided images now. Most fall in the first few steps."""
        origin = carry.threat.origin
        free = self.backend.network.is_function or (origin.is_cpu and not self.backend.graphs)
        early = steps & (steps - 1) == 0
        return (
            free
            or early
            or steps % _STEPS_BETWEEN_LOOKS == 0
            or origin.numel() >= DEVICE_BOUND_VALUES
        )

    def _drop_decided(
        self, carry: _Carry, rows: Tensor | None, rough: bool
    ) -> tuple[_Carry, Tensor | None]:
        assert self.criterion is not None and carry.best is not None
        decided = self.criterion.decided(carry.best)
        count = len(decided)
        left = count - int(decided.sum())
        # With graphs, a batch moves between a few sizes, and decided images fill it up.
        if (min(standard_size(left), count) if self.backend.graphs else left) == count:
            return carry, rows
        self._count(rows)
        if self.search.tracker.best is None and not rough:
            self._commit(carry, rows, rough)
        rows = torch.arange(count, device=decided.device) if rows is None else rows
        leaving = decided.nonzero()[:, 0]
        self._commit(take(carry._replace(state=None), leaving), rows[leaving], rough)
        confirmed = self.criterion.decided(self.search.best)[rows]
        # A rough success that the model did not confirm must give way to the next point.
        false = decided & ~confirmed
        merit = carry.best.merit.masked_fill(false, -torch.inf)
        best = carry.best._replace(success=carry.best.success & ~false, merit=merit)
        left = count - int(confirmed.sum())
        size = min(standard_size(left), count) if self.backend.graphs else left
        staying = confirmed.to(torch.uint8).argsort(stable=True)[:size]
        return take(carry._replace(best=best), staying), rows[staying]

    def _count(self, rows: Tensor | None) -> None:
        self.search.queries.add(rows, self.passes)
        self.passes = 0

    def _commit(self, carry: _Carry, rows: Tensor | None, rough: bool) -> None:
        """Hand over what the run has found. The model confirms what rough passes showed."""
        self.search.gradients = self.search.gradients.merge(carry.log, rows)
        if carry.best is not None:
            points, logits = carry.best[:2]
            if rough:
                logits = self.backend.logits(carry.threat.images(points))
                self.search.queries.add(rows)
            self.search.commit(points, logits, rows)
