"""Comparing a route's pass with plain autograd."""

from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from advnoise.backends.facts import logit_error, logit_tolerance
from advnoise.backends.kernels import UnsureError
from advnoise.backends.network import Call, Network, Probe, plain
from advnoise.threat.objective import linear

_FLOAT32_EPS = torch.finfo(torch.float32).eps
# Float32's rounding flips a few ReLUs. A sign step loses at most this share of its gain.
_GRADIENT_TOLERANCE = 0.02
# Coarser rounding flips more of them, with its square root. In bfloat16 this allows a step to lose
# a quarter of its linear gain; pretrained MobileNetV2, the worst that we know, loses an eighth.
_LOST_GAIN_PER_ROOT = 2.8


def last_two(network: Network, images: Tensor, slope: Tensor | None, call: Call = plain) -> Probe:
    """The answer for the last two images, from the same gradient at the logits.

    A lone image is doubled: torch's own gradient is wrong for some networks at a batch size of one.
    """
    pair = torch.stack([images[-min(2, len(images))], images[-1]])
    if slope is None:
        logits = network.logits(pair, call)
        return Probe(logits, logits, logits[:0])
    return network.probe(pair, linear(slope[-2:].expand(2, -1)), call)[0]


def compare(found: Probe, expected: Probe, resolution: float) -> None:
    """Raise :class:`UnsureError` unless a pass's last images agree with :func:`last_two`."""
    count = min(2, len(found.logits))
    logits = found.logits[-count:], expected.logits[-count:]
    # An offset that all classes share must not excuse errors in the gaps between them.
    centred = (one - one.amax(1, keepdim=True) for one in logits)
    error = logit_error(*(logits if resolution <= _FLOAT32_EPS else centred))
    if not error <= logit_tolerance(resolution):
        raise UnsureError(f"its logits are off by {error:.2g} of their size")
    if not len(expected.gradient):
        return
    gradients = (
        (found.gradient if found.loss.ndim == 1 else found.gradient[:, 0]),
        expected.gradient,
    )
    gradient, true = (one[-count:].flatten(1).double() for one in gradients)
    if not torch.equal(gradient.isfinite(), true.isfinite()):
        raise UnsureError("its gradient is not finite where the model's is")
    gradient, true = gradient.nan_to_num(0, 0, 0), true.nan_to_num(0, 0, 0)
    size = true.abs().sum(1).clamp_min(1e-300)
    if resolution <= _FLOAT32_EPS:
        error = float(((gradient - true).abs().sum(1) / size).max())
        if error > _GRADIENT_TOLERANCE:
            raise UnsureError(f"its gradient is off by {error:.2g} of its size")
        return
    lost = float((((true.sign() - gradient.sign()) * true).sum(1) / size).mean())
    if lost > _LOST_GAIN_PER_ROOT * resolution**0.5:
        raise UnsureError(f"a step along its gradient loses {lost:.2g} of its gain")


def compare_strictly(
    network: Network, images: Tensor, slope: Tensor, call: Call, expected: Probe | None
) -> None:
    """Compare on two images in true float32, without autocast or TF32."""
    with torch.autocast(images.device.type, enabled=False), _without_tf32():
        found = last_two(network, images, slope, call)
        compare(found, expected or last_two(network, images, slope), _FLOAT32_EPS)


@contextmanager
def _without_tf32() -> Generator[None, None, None]:
    every: list[Any] = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    lowered = [kernels for kernels in every if kernels.fp32_precision == "tf32"]
    try:
        for kernels in lowered:
            kernels.fp32_precision = "ieee"
        yield
    finally:
        for kernels in lowered:
            kernels.fp32_precision = "tf32"
