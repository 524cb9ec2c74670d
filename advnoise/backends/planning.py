"""Which routes a call is worth, and what may be kept for the next call on the same model."""

import logging
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from advnoise._helpers import torch_private
from advnoise._helpers.freezing import StandIns
from advnoise.backends.capture import RECORDERS
from advnoise.backends.facts import Behaviour
from advnoise.backends.graphs import Graphs
from advnoise.backends.network import Network
from advnoise.backends.options import Options
from advnoise.backends.routes import Compiled, Fused, Route
from advnoise.backends.transcript import Transcript
from advnoise.threat.objective import Objective

log = logging.getLogger("advnoise")

# Preparing and checking a route costs about as much as ten plain passes of one image, and a few
# milliseconds of Python. A call repays that from these many images and input values on.
IMAGES_THAT_REPAY, VALUES_THAT_REPAY = 24, 1 << 19
PASSES_THAT_REPAY_GRAPHS = 4
_LINEAR_LAYERS_PER_CONVOLUTION = 4  # ConvNeXt has up to two, and a transformer dozens
# From this many input values on, a pass keeps a GPU busy for longer than it keeps the host.
DEVICE_BOUND_VALUES = 1 << 21
# Graphs hold on to their memory, so only those under this share of the device outlive their call.
_KEPT_SHARE_OF_MEMORY = 0.05


@dataclass
class Plan:
    """What is known about running one model. Nothing in it refers to the model itself."""

    stand_ins: StandIns = field(default_factory=dict)
    behaviour: Behaviour | None = None
    chosen: bool = False
    exact: Route | None = None
    """The fast route at the model's own precision."""
    rough: Route | None = None
    """The fast route at reduced precision."""
    graphs: Graphs | None = None
    proof: Any = None
    """The model's transcript or trace, and the settings, for which the graphs were recorded."""

    def choose_routes(self, network: Network, images: Tensor, options: Options) -> None:
        self.chosen = True
        precision = _reduced_precision(network.dtype(images), images.device, options)
        if options.compile:
            self.exact, self.rough = Compiled(), Compiled(precision) if precision else None
        elif options.fuse and (obstacle := self._against_fusing(network, images)) is None:
            # At full precision only convolutions gain, but the route also vouches for a rough one.
            gains = precision or _is_convolutional(network)
            self.exact = Fused(network.tensors) if gains else None
            self.rough = Fused(network.tensors, precision) if precision else None
        else:
            log.info("Nothing is fused, because %s.", obstacle if options.fuse else "fuse=False")
            self.rough = Route(precision) if isinstance(options.precision, torch.dtype) else None
        names = [route.name for route in (self.rough, self.exact) if route]
        log.info("Routes, each on trial against plain autograd: %s.", "; ".join(names) or "none")

    def allow_for(self, behaviour: Behaviour) -> None:
        if not behaviour.stable:
            log.info("Only the plain route runs: the model is randomised or mixes its rows.")
            self.exact = self.rough = None

    def with_graphs(
        self, network: Network, images: Tensor, calls: list[Any] | None, options: Options
    ) -> "Plan":
        """This plan if its graphs still match the model, or else a new one.

        Args:
            calls: What :func:`transcribed` gave for these images.
        """
        if _is_opaque(network):
            log.info("No graphs are recorded, because the model has hooks or compiled parts.")
            return Plan(self.stand_ins)
        _kept.clear()  # another model's graphs, which would only take up memory
        graphs = self.graphs or Graphs(RECORDERS[images.device.type](images.device), images.device)
        settings = options, network.readout, _global_settings()
        if (calls, settings) != self.proof:
            rehearsal = graphs.rehearse(partial(_forward_and_backward, network), images)
            if rehearsal.obstacle:
                log.info("No graphs are recorded, because %s.", rehearsal.obstacle)
                return Plan(self.stand_ins)
            proof = calls or rehearsal.trace, settings
            if proof != self.proof:
                graphs.clear()
                return Plan(self.stand_ins, graphs=graphs, proof=proof)
        for route in filter(None, (self.exact, self.rough)):
            route.refresh(graphs)
        return self

    def _against_fusing(self, network: Network, images: Tensor) -> str | None:
        if _is_opaque(network):
            return "the model has hooks or compiled parts, which would see the difference"
        if images.device.type not in ("cpu", *RECORDERS):
            return f"it has not been tried on {images.device.type}"
        if not images.is_cpu and self.graphs is None and images.numel() < DEVICE_BOUND_VALUES:
            return "without a graph it would cost the host more than it saves the device"
        return None


_kept: list[tuple[weakref.ref[nn.Module], Plan]] = []
"""The plan of the last model that had small graphs, as a training loop needs."""


def recall(model: nn.Module) -> Plan:
    """The plan that was kept for this model. It holds only after :meth:`Plan.with_graphs`."""
    return _kept.pop()[1] if _kept and _kept[0][0]() is model else Plan()


def keep(model: nn.Module, plan: Plan) -> None:
    if plan.graphs and plan.graphs.share_of_memory <= _KEPT_SHARE_OF_MEMORY:
        _kept[:] = [(weakref.ref(model, lambda _: _kept.clear()), plan)]


def transcribed(network: Network, images: Tensor) -> list[Any] | None:
    """The calls of a forward pass, if they tell all. Afterwards the readout is known."""
    if not _is_opaque(network):
        transcript = Transcript()
        with suppress(RuntimeError):  # it may take no images that ask for a gradient
            (network.logits if network.readout else network.first_logits)(images, transcript)
            return transcript.calls if transcript.complete else None
    if network.readout is None:
        network.logits(images)
    return None


def _reduced_precision(
    dtype: torch.dtype, device: torch.device, options: Options
) -> torch.dtype | None:
    if dtype != torch.float32 or device.type not in ("cpu", "cuda"):
        return None
    if options.precision != "auto":
        return options.precision
    # bfloat16 has the range of float32, so no gradient needs scaling.
    has_it = has_bfloat16(device) and not torch.is_autocast_enabled(device.type)
    return torch.bfloat16 if has_it else None


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch_private.cpu_has_bfloat16()


def _is_convolutional(network: Network) -> bool:
    convolutions, linear = (
        sum(isinstance(module, kind) for module in network.modules)
        for kind in (nn.Conv2d, nn.Linear)
    )
    return convolutions > 0 and linear <= _LINEAR_LAYERS_PER_CONVOLUTION * convolutions


def _is_opaque(network: Network) -> bool:
    return torch_private.has_hooks(network.modules) or any(
        torch_private.is_compiled(module)
        or isinstance(module, torch.jit.ScriptModule | nn.DataParallel)
        for module in network.modules
    )


def _forward_and_backward(network: Network, images: Tensor) -> None:
    try:
        network.probe(images, Objective(torch.amax, (1,)))
    except RuntimeError:  # it has no gradient, which a black-box attack does not mind
        network.logits(images)


def _global_settings() -> tuple[Any, ...]:
    """Those that choose kernels, and so are frozen into a graph."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    precisions = cudnn.conv.fp32_precision, matmul.fp32_precision  # type: ignore[attr-defined]
    deterministic = cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
    return *precisions, *deterministic, cudnn.enabled, cudnn.benchmark
