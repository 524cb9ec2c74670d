"""Every private name of torch that advnoise uses. Check this file first on a new torch release."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.utils import _python_dispatch, _pytree

BatchNorm = nn.modules.batchnorm._BatchNorm
DispatchMode = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
without_tensor_subclasses = torch._C.DisableTorchFunctionSubclass
copy_all = torch._foreach_copy_
register_tree = _pytree.register_pytree_node
flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
leaves, map_only = _pytree.tree_leaves, _pytree.tree_map_only
COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)
UNTAGGED_WAITS = (
    *(torch.ops.aten._linalg_check_errors.default, torch.ops.aten.multinomial.default),
    *(torch.ops.aten.masked_fill.Tensor, torch.ops.aten.masked_fill_.Tensor),
    *(torch.ops.aten.normal.Tensor_Tensor, torch.ops.aten.normal.float_Tensor),
)
INDEXING = (
    *(torch.ops.aten.index.Tensor, torch.ops.aten.index_put.default),
    *(torch.ops.aten.index_put_.default, torch.ops.aten._index_put_impl_.default),
)


def holds_data(tensor: Tensor) -> bool:
    """False for meta and fake tensors, whose values cannot be read."""
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def version(tensor: Tensor) -> int:
    """A number that grows with each write in place."""
    return tensor._version


def placeholder(kind: type[Tensor], shape: Sequence[int], like: Tensor, dtype: torch.dtype) -> Any:
    """A tensor of a subclass, without storage."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=like.device)


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """``module.parameters(recurse=False)``, at a tenth of its cost."""
    return [weight for weight in module._parameters.values() if weight is not None]


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The table itself, so that a buffer can be swapped without running registration hooks."""
    return module._buffers


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    everywhere = nn.modules.module
    return bool(everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks) or any(
        one._forward_hooks
        or one._forward_pre_hooks
        or one._backward_hooks
        or one._backward_pre_hooks
        for one in modules
    )


def is_compiled(module: nn.Module) -> bool:
    return bool(module._compiled_call_impl) or "_torchdynamo_orig_callable" in vars(module)


def mark_batch_dynamic(images: Tensor) -> None:
    torch._dynamo.maybe_mark_dynamic(images, 0)


def mps_generator() -> torch.Generator:
    return torch.mps._get_default_mps_generator()


def cpu_has_bfloat16() -> bool:
    """Whether the processor has instructions for it. Without them it is slower than float32."""
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return native and onednn_takes(torch.bfloat16)


def onednn_beats_blas(dtype: torch.dtype) -> bool:
    """torch's BLAS leaves AVX-512 unused on AMD's processors."""
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and dtype == torch.float32 and onednn_takes(dtype)


def onednn_takes(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch._C._get_mkldnn_enabled()):
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


def onednn_convolution(
    weight: Tensor, bias: Tensor | None, geometry: Sequence[Any], shape: Sequence[int]
) -> Callable[..., Tensor]:
    """A convolution whose weights are laid out once, for inputs of this shape.

    The result takes images and, optionally, a residual to add and the limits to clamp the sum to.
    """
    stride, padding, dilation, groups = geometry
    layout = padding, stride, dilation, groups
    packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *layout, shape)
    fused = torch.ops.mkldnn._convolution_pointwise

    def convolve(
        images: Tensor, residual: Tensor | None = None, limits: tuple[float, float] | None = None
    ) -> Any:
        rectified = limits == (0, torch.inf)
        if residual is None:
            name = "relu" if rectified else "hardtanh" if limits else "none"
            scalars = [*limits] if limits and not rectified else []
            return fused.default(images, packed, bias, *layout, name, scalars, "")
        then = "relu" if rectified else None
        total = fused.binary(images, residual, packed, bias, *layout, "add", 1.0, then, [], None)
        return total.clamp_(*limits) if limits and not rectified else total

    return convolve


def onednn_transposed_convolution(
    weight: Tensor, geometry: Sequence[Any], output_padding: Sequence[int], shape: Sequence[int]
) -> Callable[[Tensor], Tensor]:
    stride, padding, dilation, groups = geometry
    layout = padding, output_padding, stride, dilation, groups
    packed = torch.ops.mkldnn._reorder_convolution_transpose_weight(weight, *layout, shape)
    transposed = torch.ops.mkldnn._convolution_transpose_pointwise
    return lambda images: transposed(images, packed, None, *layout, "none", [], "")


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")  # type: ignore[no-any-return]
