"""One step of gradient ascent on a noise or a patch. It reads nothing on the host."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from advnoise.backends.backend import Backend
from advnoise.data.ranks import Ranks
from advnoise.engine.queries import pixel_probe, vjp
from advnoise.threat.goal import Goal
from advnoise.threat.losses import Loss
from advnoise.threat.norms import unit
from advnoise.threat.objective import AnyObjective, Objective
from advnoise.threat.pixels import PixelSpace
from advnoise.universal import objectives
from advnoise.universal.adam import Adam, Moments
from advnoise.universal.fitting import count_faults
from advnoise.universal.objectives import Running
from advnoise.universal.pattern import Pattern
from advnoise.universal.replay import Memory
from advnoise.universal.stream import MIXED_SIZES


class AscentState(NamedTuple):
    values: Tensor
    limits: tuple[Tensor, ...]
    moments: Moments
    taken: Tensor
    running: tuple[Running | None, ...]
    memory: Memory | None


class Outcome(NamedTuple):
    values: Tensor
    objective: Tensor
    faults: Tensor


@dataclass(frozen=True)
class AscentSteps:
    """The settings of a step, as :class:`~advnoise.UniversalNoise` documents them."""

    pattern: Pattern
    image_shape: torch.Size
    adam: Adam
    space: PixelSpace
    steps: int
    rate: float
    anneal: bool
    equalize: bool
    loss: Literal["margin", "ce", "dissimilarity"] | Loss
    targets: tuple[int | None, ...]
    """The target's index in each network."""
    ranks: Ranks

    def init(self, start: Tensor, limits: tuple[Tensor, ...], memory: Memory | None) -> AscentState:
        learned = self.pattern.learned(start)
        values, moments = self.pattern.project(learned, limits), self.adam.init(learned)
        running = (None,) * len(self.targets)
        return AscentState(values, limits, moments, values.new_zeros(()), running, memory)

    def step(
        self,
        backends: Sequence[Backend],
        replayed: int,
        augment: Callable[[Tensor], Tensor] | None,
        state: AscentState,
        fresh: tuple[Tensor, Tensor] | None,
    ) -> tuple[AscentState, Outcome]:
        """Climb on the fresh examples, and on this many from the memory."""
        parts = [] if fresh is None else [fresh]
        parts += [state.memory.draw(replayed)] if replayed and state.memory else []
        originals, labels = map(torch.cat, zip(*parts, strict=True))
        points = originals if augment is None else augment(originals).clamp(*self.space.bounds)
        if points.shape[1:] != self.image_shape:
            raise ValueError(MIXED_SIZES)
        progress = state.taken / self.steps if self.anneal else torch.ones_like(state.taken)
        learned = self.pattern.learned(state.values)
        copies = learned.expand(len(points), *learned.shape[1:]) if self.equalize else learned
        noisy, carry_back = vjp(partial(self.pattern.show, points, progress), copies)

        found = [
            self._probe(*source, points, noisy, labels)
            for source in zip(backends, self.targets, state.running, strict=True)
        ]
        running, *totals = zip(*found, strict=True)
        gradient, loss, hardness, faults = (sum(parts[1:], parts[0]) for parts in totals)
        if state.memory is not None:
            state.memory.keep(originals, labels, hardness / len(found))

        gradient = carry_back(gradient / len(points))
        gradient = unit(gradient, 2).mean(0, keepdim=True) if self.equalize else gradient
        gradient, count = self.ranks.mean(gradient), state.taken + 1
        direction, moments = self.adam.update(gradient, state.moments, count)
        rate = self.rate * (1 + (math.pi * progress).cos()) / 2 if self.anneal else self.rate
        values = self.pattern.project(learned + rate * direction, state.limits)
        state = AscentState(values, state.limits, moments, count, running, state.memory)
        return state, Outcome(values, loss / len(found), faults)

    def _probe(
        self,
        backend: Backend,
        target: int | None,
        running: Running | None,
        points: Tensor,
        noisy: Tensor,
        labels: Tensor,
    ) -> tuple[Running, Tensor, Tensor, Tensor, Tensor]:
        """One network's statistics, gradient, mean objective, hardness and faults."""
        normalize = self.space.normalize
        labels = labels.to(backend.device)
        goal = Goal(labels, None if target is None else torch.full_like(labels, target))
        objective: AnyObjective = objectives.soft_margin(goal, running)
        if self.loss == "dissimilarity":
            clean = backend.logits(normalize(points.to(backend.device)))
            goal = Goal(clean.argmax(1))
            objective = objectives.soft_margin(goal, running)
            if backend.count_classes() >= objectives.CLASSES_FOR_AN_ANGLE:
                objective = Objective(objectives.dissimilarity, (clean,))
        elif self.loss != "margin":
            objective = (
                goal.objective(self.loss)
                if callable(self.loss)
                else goal.by_rows(objectives.cross_entropy)
            )
        probe, sizes = pixel_probe(
            backend, self.space, normalize(noisy.to(backend.device)), objective, rough=True
        )
        running = objectives.updated(running, probe.logits, goal.labels)
        hardness = 1 - objectives.soft_margin(goal, running)(probe.logits).exp()  # its slope
        found = probe.gradient, probe.loss.nanmean(), hardness, count_faults(sizes)
        return running, *(one.to(points.device) for one in found)  # type: ignore[return-value]
