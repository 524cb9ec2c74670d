"""Which route the next pass takes, from the work announced and the checks so far."""

import logging
import math
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from advnoise._helpers.state import rewinding
from advnoise._helpers.torch_private import holds_data
from advnoise.backends import facts, options, planning
from advnoise.backends.capture import RECORDERS
from advnoise.backends.facts import Behaviour
from advnoise.backends.graphs import Graphs
from advnoise.backends.network import Network
from advnoise.backends.planning import Plan
from advnoise.backends.routes import UNLIMITED, Route
from advnoise.threat.threat import Threat

log = logging.getLogger("advnoise")

# The examination of a model runs about one image in this many of those that the call will.
_EXAMINED_ONE_IN = 64
# A larger change a pixel flips more ReLUs than 16 bits do. A smaller one needs the true gradient.
_FINEST_ROUGH_CHANGE = 0.5 / 255
# Smoothing falls to zero over this share of a run, in these many levels: each has its own graphs.
_SMOOTH_SHARE, _SMOOTHING_LEVELS = 0.6, 4


class Router:
    """Starts plain, takes up faster routes once they will repay it, and retreats on any doubt."""

    def __init__(self, network: Network, recalled: Plan) -> None:
        self.network = network
        self._options = options.current.get()
        self._recalled: Plan | None = recalled
        self._plan, self._plain = Plan(recalled.stand_ins), Route()
        self._snapshot: list[Any] = []
        self._fast = self._doubles = False
        self._passes = self._images = self._batch_size = 0
        self._memory_limit = UNLIMITED
        self._first_smoothing: float | None = None
        self._takes_smoothing = True

    def close(self, model: nn.Module) -> None:
        """End the call, and keep what the next one on this model may reuse."""
        if not self._fast:
            log.info("The plain route ran: the call was too short to repay another.")
        planning.keep(model, self._recalled or self._plan)

    @property
    def graphs(self) -> Graphs | None:
        return self._plan.graphs

    @property
    def randomised(self) -> bool:
        """Whether the model has been found to be so."""
        return self._plan.behaviour is not None and self._plan.behaviour.randomised

    @property
    def announced(self) -> int:
        """The image-passes that :meth:`expect` has been told of, which the routes depend on."""
        return self._images

    @property
    def examined(self) -> bool:
        return self._plan.behaviour is not None

    @property
    def _is_stable(self) -> bool:
        return self._plan.behaviour is not None and self._plan.behaviour.stable

    @property
    def _recording(self) -> bool:
        return self.graphs is not None and self.graphs.recording

    @property
    def rough(self) -> torch.dtype | None:
        """The reduced precision that passes get if they ask for it."""
        return self._plan.rough.precision if self._fast and self._plan.rough else None

    def resolves(self, threat: Threat) -> bool:
        """Whether reduced precision is there, and is fine enough for a change of this size."""
        change = threat.norm.per_value(threat.eps, threat.origin.shape[1:].numel())
        fine = change < _FINEST_ROUGH_CHANGE * threat.space.span
        return self.rough is not None and not (fine and self._options.precision == "auto")

    def route_name(self, rough: bool) -> tuple[str, bool, float | None]:
        """What a recorded step depends on, beside the model."""
        return self._route(rough).name, self._doubles, self.network.smoothing

    @contextmanager
    def smoothing(self, width: float | None) -> Generator[None, None, None]:
        """Each run in this block takes surrogate gradients, from this width down to zero."""
        self._first_smoothing = width
        try:
            self.anneal(0)
            yield
        finally:
            self._first_smoothing = self.network.smoothing = None

    def anneal(self, progress: float) -> None:
        """Announce a step, this far into its run."""
        if self._first_smoothing is not None and self._takes_smoothing:
            level = math.ceil(_SMOOTHING_LEVELS * max(1 - progress / _SMOOTH_SHARE, 0))
            self.network.smoothing = self._first_smoothing * level / _SMOOTHING_LEVELS

    def resolution(self, images: Tensor) -> float:
        """The relative rounding error of the model's own operations."""
        return facts.resolution(self.network.dtype(images), images.device)

    def expect(self, images: Tensor, passes: int = 1) -> None:
        """Announce passes over such a batch. Faster routes start once they will repay it."""
        self._passes += passes
        self._images += passes * len(images)
        self._batch_size = self._batch_size or len(images)
        self._doubles |= len(images) > 1
        if not (passes and holds_data(images)):
            return
        if self.graphs and self.network.snapshot() != self._snapshot:
            log.info("Graphs are given up, because the model's attributes change during the call.")
            self._plan.graphs = None
        records = self._options.graphs and images.device.type in RECORDERS
        if records and self._recalled and self._passes >= planning.PASSES_THAT_REPAY_GRAPHS:
            self._start_graphs(images, self._recalled)
        values = self._images * images.shape[1:].numel()
        repays = self._images >= planning.IMAGES_THAT_REPAY and values >= planning.VALUES_THAT_REPAY
        asked = self._options.compile or isinstance(self._options.precision, torch.dtype)
        if not self._fast and (repays or asked):
            if not self._plan.chosen:
                self._plan.choose_routes(self.network, images, self._options)
            if self._plan.exact or self._plan.rough or len(images) == 1:
                self._plan.allow_for(self.examine(images))
            self._fast = True

    def examine(
        self, images: Tensor, logits: Tensor | None = None, thorough: bool = False
    ) -> Behaviour:
        """The model's behaviour. The first call finds it, from these images and their logits."""
        if not holds_data(images):
            return Behaviour(independent=False)
        if self._plan.behaviour is None:
            sample = min(self._images // _EXAMINED_ONE_IN, self._memory_limit)
            self._plan.behaviour = facts.examine(
                self.network, images, logits, sample=sample, thorough=thorough
            )
        return self._plan.behaviour

    def _start_graphs(self, images: Tensor, recalled: Plan) -> None:
        """Take up the plan of the last call, if the model still does just what it did then."""
        sample = images.detach()
        if images.numel() >= planning.DEVICE_BOUND_VALUES and self.examine(images).independent:
            sample = sample[:2]
        with rewinding(images.device):
            calls = planning.transcribed(self.network, sample)
        self._snapshot = self.network.snapshot()
        plan = recalled.with_graphs(self.network, sample, calls, self._options)
        plan.behaviour = self._plan.behaviour or plan.behaviour
        self._recalled, self._plan, self._fast = None, plan, False
        if self.network.snapshot() != self._snapshot:
            log.info("No graphs are recorded, because the model's forward sets its attributes.")
            plan.graphs = None
        self.examine(images)

    def _route(self, rough: bool) -> Route:
        fast = (rough and self._plan.rough) or self._plan.exact
        return fast if self._fast and fast else self._plain

    def _retreat(self, route: Route, size: int, error: Exception) -> bool:
        """Find a safer way for the next try, if there is one."""
        if size == 1 and self._fast and not self._doubles and self._is_stable:
            log.info("Lone images are doubled from now on, because %s.", error)
            self._doubles = True
            return True
        if route is self._plain and self._batch_size < size <= self._memory_limit:
            log.info("Passes keep to the caller's batch size, because %s.", error)
            self._memory_limit = self._batch_size
            return self._batch_size > 0
        if route is self._plain and self.network.smoothing is not None:
            log.info("Surrogate gradients are given up, because %s.", error)
            self.network.smoothing, self._takes_smoothing = None, False
            return True
        if route is self._plain:
            return False
        log.info("The route '%s' is given up, because %s.", route.name, error)
        if route is self._plan.rough:
            self._plan.rough = None
        else:
            self._plan.exact = self._plan.rough = None
        return True
