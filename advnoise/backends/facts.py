"""What the user's model is: found by experiment, once, before anything relies on it."""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from advnoise._helpers.state import rewinding
from advnoise._helpers.torch_private import version
from advnoise.backends.network import AdaptsError, Network

_TF32_EPS = 2**-10
# A model that draws random numbers is run this often before it counts as deterministic after all.
# That misses a coin which lands one way nine times in ten in one call of a thousand.
_REPEATS_AFTER_A_DRAW = 64
# A generator hidden in a closure shows only in the output. Small images can afford to wait for it.
_REPEATS_UNPROMPTED, _VALUES_IN_REPEATS = 24, 1 << 16
_SMALLEST_SAMPLE = 3
_REPEATS_OF_A_FUNCTION = 4  # each query may cost money
_THOROUGH_VALUES = 1 << 20  # 6 images of 224 pixels, or 341 of CIFAR's
_REFUSALS = (RuntimeError, ValueError, AssertionError, IndexError)


@dataclass(frozen=True)
class Behaviour:
    """How a model's output for an image depends on anything but that image."""

    randomised: bool = False
    independent: bool = True
    """Whether a row's output is the same in any place and any company, as far as is known."""
    draws: bool = False
    """Whether it draws random numbers. If they seem to do nothing, they may do so only rarely."""

    @property
    def stable(self) -> bool:
        """Whether what a pass showed about an image holds in the next pass too."""
        return self.independent and not (self.randomised or self.draws)


def examine(
    network: Network, images: Tensor, logits: Tensor | None, *, sample: int, thorough: bool
) -> Behaviour:
    """Run some images again, in other company, and compare. The generators stay as they were.

    Args:
        network: The model.
        images, logits: A batch and, if it is known, the model's own answer for it.
        sample: How many of the images it may run.
        thorough: Also look for randomness that has given no sign of itself.
    """
    weights = [one for one in network.tensors if isinstance(one, nn.Parameter)]
    versions = [*map(version, weights)]
    if network.is_function:
        sample = _SMALLEST_SAMPLE
    elif thorough:
        sample = max(sample, _THOROUGH_VALUES // images[0].numel())
    with rewinding(images.device):
        takes_parts = True
        if logits is None or len(images) < _SMALLEST_SAMPLE:
            images, logits, takes_parts = _run_a_sample(network, images.detach(), sample)
        behaviour = _compare(network, images, logits, max(sample, 2), thorough, takes_parts)
    if not behaviour.stable and versions != [*map(version, weights)]:
        raise AdaptsError
    return behaviour


def _run_a_sample(network: Network, images: Tensor, count: int) -> tuple[Tensor, Tensor, bool]:
    """Give images, their logits, and whether the model took a batch of another size."""
    if network.readout is None and images.ndim != 4 and not network.is_function:
        network.logits(images)  # so that a missing batch axis is named
    count = max(min(count, len(images)), _SMALLEST_SAMPLE)
    few = images[:count]
    sample = torch.cat([few, few.flip(-1), few.roll(1, -1)])[:count]
    try:
        return sample, network.logits(sample), True
    except (AdaptsError, TypeError):
        raise
    except _refusals(network):
        # If this works, it takes one batch size only, or only images that ask for a gradient.
        images = images.clone().requires_grad_()
        return images, network.logits(images).detach(), False


def _compare(
    network: Network, images: Tensor, logits: Tensor, count: int, thorough: bool, takes_parts: bool
) -> Behaviour:
    """A part of the batch, taken from its end back, has other places, company and size."""
    tolerance = logit_tolerance(resolution(network.dtype(images), images.device))
    batch, first, independent = images, logits, False
    if takes_parts:
        with suppress(*_refusals(network)):
            rows = torch.linspace(len(images) - 1, 0, min(count, len(images) - 1)).long()
            first, batch = network.logits(images[rows]), images[rows]
            independent = logit_error(first, logits[rows]) <= tolerance
    if len(batch) > 2 and independent:
        batch, first = batch[:2], first[:2]

    affordable = min(_VALUES_IN_REPEATS // images[0].numel(), _REPEATS_UNPROMPTED)
    repeats = affordable * thorough if independent else _REPEATS_UNPROMPTED
    repeats = _REPEATS_OF_A_FUNCTION if network.is_function else repeats
    for _ in range(_REPEATS_AFTER_A_DRAW if network.drew else repeats):
        if logit_error(network.logits(batch), first) > tolerance:
            return Behaviour(randomised=True, independent=batch is not images)
    return Behaviour(independent=independent, draws=network.drew)


def _refusals(network: Network) -> tuple[type[Exception], ...]:
    """The errors by which it may turn down a batch size. Other runtimes have their own."""
    return (Exception,) if network.is_function else _REFUSALS


def logit_tolerance(resolution: float) -> float:
    """The relative error of logits that rounding explains, after the many layers of a network."""
    return max(1e-4, 16 * resolution)


def logit_error(logits: Tensor, expected: Tensor) -> float:
    """The largest difference, relative to the largest logit that is not masked."""
    if logits.shape != expected.shape or not torch.equal(logits.isfinite(), expected.isfinite()):
        return torch.inf
    first, second = (values.detach().nan_to_num(0, 0, 0) for values in (logits, expected))
    return float((first - second).abs().max() / second.abs().max().clamp_min(1e-30))


def resolution(dtype: torch.dtype, device: torch.device) -> float:
    """The relative rounding error of one operation on such values, under the present settings."""
    eps = torch.finfo(dtype).eps
    if dtype == torch.float64:
        return eps
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        eps = max(eps, torch.finfo(torch.get_autocast_dtype(device.type)).eps)
    return max(eps, _TF32_EPS) if device.type == "cuda" else eps  # cuDNN's default
