"""What a network itself tells about the range of the images that it was trained on."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from advnoise.models.wrappers import first_weight, input_shape

_LIBRARIES = ("torchvision.models", "timm.models", "transformers.models", "open_clip")
_USUAL_SIZE = (224, 224)
_RINGING = 0.05  # ours: how far a resize may move black and white
# Ours: the room for error in the deviation and in the mean that are solved for.
_SLACK, _LEAST_MEAN = 1.4, 0.02
_RANGES = (0.1, 1, 4, 30)  # ours: in pixels, over which a picture's parts may be correlated
# Ours: weight decay leaves filters this much smaller than the largest, with statistics of noise.
_DEAD = 0.01
_LEAST_FILTERS = 4  # ours: two mistook plain digits for normalised ones in 2 of 10 tries


@dataclass
class Stem:
    """What a fade from black to white meets first in a network."""

    normalises: bool = False
    """Whether it has another range than [0, 1] when it reaches the first layer."""
    library: nn.Module | None = None
    """The library's architecture that this layer belongs to."""
    layer: nn.Module | None = None
    norm: nn.BatchNorm2d | None = None
    """The BatchNorm that takes that layer's output."""

    @classmethod
    def of(cls, network: nn.Module) -> "Stem":
        """The network must be in eval mode. It runs only as far as its second layer."""
        stem = cls()
        produced: list[Tensor] = []

        def before(module: nn.Module, inputs: tuple[Any, ...]) -> None:
            if produced:
                if isinstance(module, nn.BatchNorm2d) and inputs[0] is produced[0]:
                    stem.norm = module
                raise StopIteration
            # GoogLeNet and Inception shift their input, and need it normalised before that.
            shifted = getattr(stem.library, "transform_input", False)
            if inputs and isinstance(inputs[0], Tensor) and not shifted:
                low, high = map(float, inputs[0].aminmax())
                stem.normalises = max(abs(low), abs(high - 1)) > _RINGING
            if _is_layer(module):
                stem.layer = module
            elif _is_from_library(module):
                stem.library = stem.library or module

        def after(module: nn.Module, _: Any, output: Tensor) -> None:
            produced.extend([output] * (module is stem.layer))

        modules = [*network.modules()]
        libraries = [*filter(_is_from_library, modules)]
        if not libraries and not any(isinstance(one, nn.Conv2d) for one in modules):
            return stem
        channels, size = input_shape(network)
        probe = first_weight(network, torch.empty(0)).new_zeros(2, channels, *size or _USUAL_SIZE)
        probe += torch.linspace(-2, 3, probe.shape[-1]).clamp(0, 1).to(probe)
        # A network that refuses this size has shown by then what reaches its checks.
        with ExitStack() as hooks, torch.no_grad(), suppress(Exception):
            hooks.enter_context(torch.compiler.set_stance("force_eager"))
            for module in modules:
                if _is_layer(module) or isinstance(module, nn.BatchNorm2d) or module in libraries:
                    hooks.enter_context(module.register_forward_pre_hook(before))
                    hooks.enter_context(module.register_forward_hook(after))
            network(probe)
        # Hooks miss a backbone that is entered by another method than forward.
        owners = (one for one in libraries if stem.layer in [*one.modules()])
        stem.library = next(owners, stem.library)
        return stem

    @property
    def is_untrained(self) -> bool:
        variance = None if self.norm is None else self.norm.running_var
        return variance is not None and bool((variance == 1).all())

    @property
    def saw_plain_pixels(self) -> bool | None:
        """Whether images in [0, 1] could have left the BatchNorm its statistics. None if unknown.

        The filters' means and variances give those of the pixels. Values in [0, 1] with the mean m
        have a variance of at most m (1 - m), and normalised ones as a rule have far more.
        """
        layer, norm = self.layer, self.norm
        if not isinstance(layer, nn.Conv2d) or layer.groups > 1 or self.is_untrained:
            return None
        if norm is None or norm.running_mean is None or norm.running_var is None:
            return None
        weight, mean, variance = (
            one.detach().cpu().double()
            for one in (layer.weight, norm.running_mean, norm.running_var)
        )
        # After few updates, the first values, 0 and 1, still have this share.
        start = (1 - (norm.momentum or 0)) ** int(norm.num_batches_tracked or 0)
        if start < 1 and variance.min() > 0.999 * start:
            mean, variance = mean / (1 - start), (variance - start) / (1 - start)
        mean = mean - (0 if layer.bias is None else layer.bias.detach().cpu())
        lengths = weight.flatten(1).norm(dim=1)
        alive = (lengths > _DEAD * lengths.max()) & (variance > 0)
        if alive.sum() < _LEAST_FILTERS or not mean.isfinite().all():
            return None
        means = (weight.sum((2, 3)).pinverse() @ mean).clamp(_LEAST_MEAN, 1 - _LEAST_MEAN)
        largest = float((means * (1 - means)).mean())
        return _pixel_variance(weight[alive], variance[alive]) <= _SLACK**2 * largest


def _pixel_variance(filters: Tensor, variances: Tensor) -> float:
    """That of the mix of grey and coloured textures that best explains the filters' variances."""
    from scipy.optimize import nnls

    places = torch.cartesian_prod(*map(torch.arange, filters.shape[2:])).double()
    distances, coloured = torch.cdist(places, places), filters.flatten(2)
    responses = [
        ((taps @ (-distances / length).exp()) * taps).sum((1, 2))
        for taps in (coloured, coloured.sum(1, keepdim=True))
        for length in _RANGES
    ]
    shares, _ = nnls((torch.stack(responses) / variances).T.numpy(), [1] * len(variances))
    return float(shares.sum())


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv2d | nn.Linear)


def _is_from_library(module: nn.Module) -> bool:
    return (type(module).forward.__module__ or "").startswith(_LIBRARIES)
