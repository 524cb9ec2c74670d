"""Borrowing the caller's model, and handing it back as it was."""

import copy
from collections.abc import Generator
from contextlib import contextmanager
from itertools import compress

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from advnoise._helpers.torch_private import BatchNorm, own_buffers, own_parameters, uncompiled

StandIns = dict[tuple[object, ...], Tensor]
"""Copies of a model's buffers. Kept between calls, they stay at the addresses that graphs read."""

_SHARDED = {"FullyShardedDataParallel", "FSDPModule"}


@contextmanager
def frozen(
    model: nn.Module, stand_ins: StandIns | None = None
) -> Generator[tuple[nn.Module, list[nn.Module]], None, None]:
    """Give the model and its modules in eval mode, with no weight asking for a gradient."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(inner := uncompiled(model), DistributedDataParallel):
        model = inner.module  # the wrapper would start collective calls
    modules = list(model.modules())
    if any(base.__name__ in _SHARDED for kind in {*map(type, modules)} for base in kind.__mro__):
        raise TypeError(
            "An FSDP model needs all ranks in every pass, and attacks differ in their passes. "
            "Load its full state dict into an unsharded copy, and pass that."
        )
    weights = [weight for module in modules for weight in own_parameters(module)]
    buffers = [(m, name, b) for m in modules for name, b in own_buffers(m).items() if b is not None]
    if any(t.is_inference() for t in (*weights, *(buffer for _, _, buffer in buffers))):
        # Autograd cannot use tensors that were made in inference mode, but it can use copies.
        with frozen(copy.deepcopy(model)) as borrowed:
            yield borrowed
        return

    modes = [module.training for module in modules]
    flags = [weight.requires_grad for weight in weights]
    cudnn = torch.backends.cudnn.enabled
    try:
        if any(modes):
            _set_mode(model, False)
        for weight in compress(weights, flags):
            weight.requires_grad = False
        # Quantisation observers and the like write to their buffers even in eval mode.
        buffers = [one for one in buffers if not isinstance(one[0], BatchNorm) or one[0].training]
        for module, name, buffer in buffers:
            key = id(module), name, buffer.shape, buffer.dtype, buffer.device
            own_buffers(module)[name] = _stand_in(
                {} if stand_ins is None else stand_ins, key, buffer
            )
        if weights and weights[0].is_cuda and any(isinstance(one, nn.RNNBase) for one in modules):
            torch.backends.cudnn.enabled = False  # its recurrent layers have no backward in eval
        yield model, modules
    finally:
        if cudnn and not torch.backends.cudnn.enabled:
            torch.backends.cudnn.enabled = True
        for module, name, buffer in buffers:
            own_buffers(module)[name] = buffer
        for weight, flag in zip(weights, flags, strict=True):
            if weight.requires_grad != flag:
                weight.requires_grad = flag
        # From the top down, and through each module's own train(), which may undo a merge.
        for module, mode in zip(modules, modes, strict=True):
            if module.training != mode:
                _set_mode(module, mode)
                module.training = mode


def _set_mode(module: nn.Module, training: bool) -> None:
    try:
        module.train() if training else module.eval()
    except NotImplementedError:  # an exported module, here or below, refuses train() and eval()
        module.training = training
        for child in module.children():
            _set_mode(child, training)


def _stand_in(stand_ins: StandIns, key: tuple[object, ...], buffer: Tensor) -> Tensor:
    if key in stand_ins and buffer.layout == torch.strided and stand_ins[key].shape == buffer.shape:
        return stand_ins[key].copy_(buffer.detach())
    stand_ins[key] = buffer.detach().clone()
    return stand_ins[key]
