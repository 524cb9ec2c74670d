"""Forcing each route on calls that are too small for it, and a CPU twin of CUDA's graph capture."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from advnoise.backends import backend, capture, graphs, kernels, planning

aten = torch.ops.aten
REFUSED = {
    *(aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select),
    *(aten.lift_fresh, aten._unique2, aten.multinomial),
}


class CaptureFailed(BaseException):
    """No Exception, because nothing recovers from a failed capture on a GPU either."""


class Tape(TorchDispatchMode):
    """Notes each operator with the very memory that it read and wrote."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        masks = func.overloadpacket in (aten.index, aten.index_put_) and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if masks or func.overloadpacket in REFUSED:
            raise CaptureFailed(func)
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or torch.Tag.inplace_view in func.tags):
            results = [tensor.data for tensor in _tensors(result)]
            self.operators.append((func, *given, results, torch.is_grad_enabled()))
        return result

    def replay(self):
        Twin.replays += 1
        with _disable_current_modes(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, results, mode in self.operators:
                with torch.set_grad_enabled(mode):  # some kernels give more when it is on
                    found = _tensors(func(*args, **kwargs))
                for old, new in zip(results, found, strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def _tensors(result):
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


class Twin:
    """Has the interface of ``capture.Recorder``. A replay runs none of the recorded Python."""

    captures = replays = 0

    def __init__(self, device):
        pass

    def memory(self):
        return 1 << 36, 1 << 36

    def aside(self):
        return nullcontext()

    def noting_waits(self):
        return nullcontext([])

    def capture(self, function):
        Twin.captures += 1
        with Tape() as tape:
            function()
        return tape.replay


def force_fusing(monkeypatch):
    monkeypatch.setattr(planning, "IMAGES_THAT_REPAY", 0)
    monkeypatch.setattr(planning, "VALUES_THAT_REPAY", 0)
    monkeypatch.setattr(backend, "_LIGHT_GRADIENTS", 0)


def force_bfloat16(monkeypatch):
    force_fusing(monkeypatch)
    monkeypatch.setattr(planning, "has_bfloat16", lambda device: True)


def force_graphs(monkeypatch):
    """Record from a function's second run on. oneDNN's packed weights have no part on a GPU."""
    monkeypatch.setitem(capture.RECORDERS, "cpu", Twin)
    monkeypatch.setattr(kernels, "onednn_takes", lambda dtype: False)
    monkeypatch.setattr(graphs, "_RUNS_BEFORE_RECORDING", 1)
    monkeypatch.setattr(planning, "PASSES_THAT_REPAY_GRAPHS", 1)
    monkeypatch.setattr(planning, "_kept", [])
    Twin.captures = Twin.replays = 0
