"""Replaying a function as one graph, once it has come up often enough and has passed its checks."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from advnoise._helpers import torch_private
from advnoise._helpers.state import rewinding
from advnoise._helpers.trees import cloned, tensors
from advnoise.backends.capture import Recorder
from advnoise.backends.rehearsal import Constants, Rehearsal

log = logging.getLogger("advnoise")

# Recording costs the host about as much as this many eager runs, so it waits until they are spent.
_RUNS_BEFORE_RECORDING = 6
_MOST_GRAPHS = 256
# Some kernels add in no fixed order, which flips the sign of a few tiny gradients.
_AGREEING_SHARE, _AGREEING_WITHIN = 0.98, 1e-2


class Graph:
    """``carry, outputs = function(carry, inputs)``, recorded on buffers of its own."""

    def __init__(
        self,
        recorder: Recorder,
        function: Callable[..., Any],
        carry: Any,
        inputs: Any,
        outputs: Any,
    ) -> None:
        self.carry, self._inputs, self._outputs = cloned((carry, inputs, outputs))
        self._buffers = tensors((self.carry, self._inputs))
        self.outside: list[Tensor] = []

        def in_place() -> None:
            results = tensors(function(self.carry, self._inputs))
            _assign(tensors((self.carry, self._outputs)), results)

        self._replay = recorder.capture(in_place)

    def __call__(self, carry: Any, inputs: Any) -> tuple[Any, Any]:
        if carry is not self.carry or inputs is not None:
            _assign(self._buffers, tensors((carry, inputs)))
        self._replay()
        return self.carry, None if self._outputs is None else cloned(self._outputs)


class Graphs:
    """The graphs of one model."""

    def __init__(self, recorder: Recorder, device: torch.device) -> None:
        self._recorder, self._device = recorder, device
        self._constants = Constants()
        self._runs: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, Graph | None] = {}
        self._latest: tuple[Hashable, Graph] | None = None
        self._rejected: list[Graph] = []
        self.share_of_memory = 0.0
        self.recording = False
        """Whether a function is being rehearsed or captured, when it must do nothing else."""

    def clear(self) -> None:
        self._graphs, self._runs, self._latest = {}, Counter(), None

    def rehearse(self, function: Callable[..., Any], *inputs: Any) -> Rehearsal:
        self.recording = True
        try:
            with self._recorder.aside():
                return Rehearsal(function, cloned(inputs), self._device, self._constants)
        finally:
            self.recording = False

    def run[Carry](
        self,
        name: Hashable,
        function: Callable[[Carry, Any], tuple[Carry, Any]],
        carry: Carry,
        inputs: Any = None,
    ) -> tuple[Carry, Any]:
        """Call ``function``, or replay it. ``name`` must stand for all else that it depends on.

        A replay gives the graph's own buffers as the carry, which its next replay overwrites.
        """
        if self.recording:
            return function(carry, inputs)
        if (
            self._latest
            and inputs is None
            and carry is self._latest[1].carry
            and name == self._latest[0]
        ):
            return self._latest[1](carry, inputs)
        key = name, _signature((carry, inputs))
        if (graph := self._graphs.get(key)) is not None:
            self._latest = name, graph
            return graph(carry, inputs)
        self._runs[key] += 1
        rare = self._runs[key] <= _RUNS_BEFORE_RECORDING or len(self._graphs) >= _MOST_GRAPHS
        if rare or key in self._graphs:
            return function(carry, inputs)
        self._graphs[key] = None
        return self._record(key, function, carry, inputs)

    def _record(
        self, key: Hashable, function: Callable[..., Any], carry: Any, inputs: Any
    ) -> tuple[Any, Any]:
        first = self.rehearse(function, carry, inputs)
        with self._recorder.noting_waits() as waits:
            second = self.rehearse(function, carry, inputs)
        free, total = self._recorder.memory()
        obstacle = second.obstacle or ("a kernel makes the host wait" if waits else None)
        if first.trace != second.trace:
            obstacle = obstacle or "it does something else in each pass"
        elif _signature(second.result[0]) != _signature(carry):
            obstacle = obstacle or "its state changes shape"
        elif second.bytes > free:
            obstacle = obstacle or "it might not fit into memory"
        if obstacle:
            log.info("A step runs without a graph, because %s.", obstacle)
            return function(carry, inputs)  # type: ignore[no-any-return]

        self.recording = True
        try:
            with rewinding(self._device), self._constants:
                graph = Graph(self._recorder, function, carry, inputs, second.result[1])
            with rewinding(self._device):
                replayed = graph(carry, inputs)
            expected: tuple[Any, Any] = function(carry, inputs)
        finally:
            self.recording = False
        if all(map(_agree, tensors(replayed), tensors(expected))):
            log.info("A step of %d operators is replayed as one graph.", len(second.trace))
            graph.outside, self._graphs[key] = second.outside, graph
            self.share_of_memory = max(self.share_of_memory, second.bytes / total)
        else:
            self._rejected.append(graph)  # freeing it would free cuBLAS's workspace for the others
            log.info("A step runs without a graph, because its first replay gave another result.")
        return expected


def _signature(nest: Any) -> Hashable:
    leaves, structure = torch_private.flatten(nest)
    return structure, *(
        (one.shape, one.dtype) if isinstance(one, Tensor) else one for one in leaves
    )


def _assign(buffers: list[Tensor], values: list[Tensor]) -> None:
    """Copy values into buffers. A value may lie in another of the buffers."""
    pairs = [(old, new) for old, new in zip(buffers, values, strict=True) if old is not new]
    written = {old.untyped_storage().data_ptr() for old, _ in pairs}
    sources = [
        new.clone() if new.untyped_storage().data_ptr() in written else new for _, new in pairs
    ]
    if pairs:
        torch_private.copy_all([old for old, _ in pairs], sources)


def _agree(first: Tensor, second: Tensor) -> bool:
    if not first.numel():
        return True
    first, second = first.float(), second.float()
    floor = 1e-4 * float(second.nan_to_num(0, 0, 0).abs().max())
    close = first.isclose(second, _AGREEING_WITHIN, floor, equal_nan=True)
    return bool(close.float().mean() >= _AGREEING_SHARE)
