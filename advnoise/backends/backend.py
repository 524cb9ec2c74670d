"""Logits and input gradients for any batch, by the fastest route that has earned trust."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from advnoise._helpers.freezing import frozen
from advnoise._helpers.torch_private import BatchNorm
from advnoise._helpers.trees import take
from advnoise.backends import planning
from advnoise.backends.checks import compare
from advnoise.backends.classes import NamedClasses
from advnoise.backends.facts import logit_tolerance
from advnoise.backends.kernels import UnsureError
from advnoise.backends.network import Network, Probe
from advnoise.backends.planning import Plan
from advnoise.backends.router import Router
from advnoise.backends.routes import UNLIMITED, Route
from advnoise.models.function import Model, as_module
from advnoise.threat.objective import AnyObjective, Objective, linear

# 128 images of 224 pixels keep the largest GPU busy.
_LARGEST_PASS_VALUES = 128 * 3 * 224 * 224
# Fusing saves memory traffic. A network so light that the cache holds this many images has too
# little in a forward pass: on two small convolutions, the model's own code is up to twice as fast.
_LIGHT_CHUNK = 256
_LIGHT_GRADIENTS = 64  # up to this batch size, that holds for its gradients too


def standard_size(count: int) -> int:
    """The next of four batch sizes an octave. Each new size costs a GPU new plans and graphs."""
    step = 1 << max(count.bit_length() - 3, 1)
    return -(-count // step) * step


class Backend(Router):
    """A frozen model for the length of one public call. Get one from :meth:`borrow`."""

    def __init__(self, network: Network, recalled: Plan) -> None:
        super().__init__(network, recalled)
        self.model, self.device = network.model, network.device
        self.class_names: Sequence[str] | None = getattr(self.model, "class_names", None)
        self.classes = NamedClasses()
        self.gradients = 0
        """The image-gradients taken so far, checks aside."""
        self._takes_two_passes: bool | None = None

    @cached_property
    def _has_norms(self) -> bool:
        return any(isinstance(module, BatchNorm) for module in self.network.modules)

    @classmethod
    @contextmanager
    def borrow(cls, model: Model, needs_scores: bool = True) -> Generator["Backend", None, None]:
        """Unless ``needs_scores`` is off, the first pass refuses a model that gives only labels."""
        model = as_module(model)
        recalled = planning.recall(model)
        with frozen(model, recalled.stand_ins) as borrowed:
            backend = cls(Network(*borrowed, needs_scores), recalled)
            yield backend
        backend.close(model)

    @property
    def labels_only(self) -> bool:
        """Whether a pass has shown that the model gives only labels. Its logits are one-hot."""
        return self.network.readout is not None and self.network.readout.kind == "labels"

    def expect(self, images: Tensor, passes: int = 1) -> None:
        # A function keeps to the plain route, which needs neither checks nor padding.
        super().expect(images, 0 if self.network.is_function else passes)

    def check_classes(self, logits: Tensor) -> None:
        if self.classes.k > 1 and self.labels_only:
            raise ValueError(f"k={self.classes.k} needs scores, but the model gives only labels.")
        self.classes.check(logits.shape[1], self.network.readout)

    def count_classes(self) -> int:
        """How many classes compete, masked ones aside. A pass must have shown it."""
        assert self.network.readout is not None
        return self.network.readout.classes

    def logits(self, images: Tensor, own: bool = False) -> Tensor:
        """The logits, at the model's precision. If ``own``, by nothing but its own code."""
        return self._in_chunks(images, None, None, self._plain if own else False).logits

    def gradient(
        self,
        images: Tensor,
        objective: AnyObjective,
        rough: bool = False,
        skip: Objective | None = None,
    ) -> Probe:
        """See :meth:`Network.probe`. If ``rough``, the pass may run at reduced precision."""
        if isinstance(objective, Objective):
            probe = self._in_chunks(images, objective, skip, rough)
        elif len(images) > self._memory_limit or (self.graphs and self._takes_two_passes):
            probe = self._in_two_passes(images, objective, rough)
        else:
            probe = self._in_chunks(images, objective, None, rough)
            if self._takes_two_passes is None and self.graphs and self._is_stable:
                self._takes_two_passes = self._two_passes_serve(images, objective, rough, probe)
        self.gradients += probe.loss.numel()
        return probe

    def _two_passes_serve(
        self, images: Tensor, objective: AnyObjective, rough: bool, probe: Probe
    ) -> bool:
        """They can be replayed, but they miss a loss that reads the model's features."""
        if images.numel() >= planning.DEVICE_BOUND_VALUES or probe.loss.ndim > 1:
            return False
        try:
            compare(self._in_two_passes(images, objective, rough), probe, self.resolution(images))
        except (UnsureError, RuntimeError):
            return False
        return True

    def _in_two_passes(self, images: Tensor, objective: AnyObjective, rough: bool) -> Probe:
        """For an objective that must see all the logits at once, and that Python must run."""
        logits = self.logits(images).requires_grad_()
        loss = objective(logits)
        (slope,) = torch.autograd.grad(loss.sum(), logits)
        gradient = self._in_chunks(images, linear(slope), None, rough).gradient
        return Probe(logits.detach(), loss.detach(), gradient)

    def confirmed(self, images: Tensor, logits: Tensor, margin: Tensor) -> Tensor:
        """The logits, with the model's own where a fast route's error could exceed the margin."""
        if not (self._fast and self._is_stable):
            return logits
        error = logit_tolerance(self.resolution(images)) * logits.nan_to_num(0, 0, 0).abs().amax(1)
        rows = (margin.abs() <= error).nonzero()[:, 0]
        return (
            logits.index_copy(0, rows, self.logits(images[rows], own=True)) if len(rows) else logits
        )

    def _in_chunks(
        self,
        images: Tensor,
        objective: AnyObjective | None,
        skip: Objective | None,
        wanted: Route | bool,
    ) -> Probe:
        """Run the batch in parts. A part that raises any doubt is run again in a safer way."""
        by_rows = objective is None or isinstance(objective, Objective)
        parts: list[Probe] = []
        start = 0
        while start < len(images):
            route = wanted if isinstance(wanted, Route) else self._route(wanted)
            size = self._chunk_size(route, images, len(images) - start) if by_rows else len(images)
            if (objective is None or size <= _LIGHT_GRADIENTS) and self._is_light(route, images):
                route = self._plain
            chunk = images, objective, skip
            try:
                rows = slice(start, start + size)
                parts.append(
                    self._pass(route, *(chunk if size == len(images) else take(chunk, rows)))
                )
                start += size
            except torch.OutOfMemoryError:
                if size == 1 or self._recording:
                    raise
                self._memory_limit = size // 2
            except Exception as error:
                if self._recording or not self._retreat(route, size, error):
                    raise
            if self._memory_limit < len(images) and not parts:
                if not self.examine(images).independent:
                    raise torch.OutOfMemoryError(
                        "The batch does not fit, and the model mixes its rows."
                    )
                if objective is not None and not by_rows:
                    return self.gradient(images, objective, wanted is True)
        if self.network.drew and not self._recording:
            self.examine(images)
        return parts[0] if len(parts) == 1 else Probe(*map(torch.cat, zip(*parts, strict=True)))

    def _is_light(self, route: Route, images: Tensor) -> bool:
        """Whether the network has too little for the route to gain on."""
        eager = route is not self._plain and images.is_cpu and not self.graphs
        return eager and route.chunk_size(images) >= _LIGHT_CHUNK and not self._has_norms

    def _chunk_size(self, route: Route, images: Tensor, left: int) -> int:
        size = route.chunk_size(images)
        if not images.is_cpu and self._plan.behaviour and self._plan.behaviour.stable:
            size = max(_LARGEST_PASS_VALUES // images.shape[1:].numel(), self._batch_size, 2)
        size = min(size, self._memory_limit, left)
        return size - 1 if left - size == 1 and size > 2 else size  # leave no chunk of one

    def _pass(
        self, route: Route, images: Tensor, objective: AnyObjective | None, skip: Objective | None
    ) -> Probe:
        count = size = len(images)
        if self._is_stable and self._memory_limit == UNLIMITED:
            if self.graphs and count != self._batch_size:
                size = standard_size(count)
            elif count == 1 and self._doubles and objective is not None:
                size = 2
        inputs = images, objective, None if self.graphs else skip
        if size > count:
            inputs = take(inputs, torch.arange(size, device=images.device).clamp_max(count - 1))
            if objective is not None and not isinstance(objective, Objective):
                inputs = inputs[0], lambda logits: objective(logits[:count]), inputs[2]

        def work(_: None, inputs: Any) -> tuple[None, tuple[Probe, Tensor | None]]:
            images, objective, skip = inputs
            if objective is not None:
                return None, self.network.probe(images, self._checking(objective), route, skip)
            logits = self.network.logits(images, route).detach()  # hidden weights are not frozen
            nothing = logits[:, :0]
            return None, (Probe(logits, nothing, nothing), None)

        found: tuple[Probe, Tensor | None]
        if self.graphs and (objective is None or isinstance(objective, Objective)):
            _, found = self.graphs.run((route.name, self.network.smoothing), work, None, inputs)
        else:
            _, found = work(None, inputs)
        probe, slope = found if size == count else take(found, slice(count))
        self.check_classes(probe.logits)
        replayed = self.graphs is not None and self._is_stable and isinstance(objective, Objective)
        lone = size == 1 and slope is not None and self._fast and self._is_stable
        case = images.shape[1:], slope is None, None if self.graphs else route.path()
        if (route is not self._plain or lone or replayed) and not self._recording:
            route.check(case, self.network, images, probe, slope, self._plan.exact)
        return probe

    def _checking(self, objective: AnyObjective) -> AnyObjective:
        """The objective, but it names a class out of range before using it as an index."""

        def checked(logits: Tensor) -> Tensor:
            self.check_classes(logits)
            return objective(logits)

        return checked
