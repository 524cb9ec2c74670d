"""Modules that wrap networks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from advnoise.models import outputs
from advnoise.models.normalization import PLAIN, PerChannel, inherit, normalization_of
from advnoise.models.readout import Readout
from advnoise.models.resizing import Resizing, resizing_of
from advnoise.threat.pixels import widened


class Preprocessed(nn.Module):
    """A network with its resizing and normalisation inside, so that it takes plain pixels.

    Args:
        network: Takes normalised images. They are cast to the dtype of its weights.
        mean: One value, or one per channel in the network's order. By default the one that
            :func:`declare_normalization` gave the network, or else 0.
        std: Likewise, or else 1.
        size: The side, or (height, width), to resize other images to. By default, the crop of
            ``resizing`` if that is given.
        class_names: One per output, so that a target can be given by name.
        resizing: How :class:`~advnoise.data.ImageFolder` brings photographs to that size.
        bgr: The network takes blue first. The images stay RGB.
        background: The network's first output stands for no class, and is left out. So it is in
            TensorFlow's ImageNet networks, which have 1,001. ``class_names`` does not list it.

    Example:
        >>> wrapped = advnoise.models.Preprocessed(model, mean=0.5, std=0.25, size=32)
        >>> wrapped(torch.rand(1, 3, 64, 64)).shape
        torch.Size([1, 10])
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        size: int | Sequence[int] | None = None,
        class_names: Sequence[str] | None = None,
        *,
        resizing: Resizing | None = None,
        bgr: bool = False,
        background: bool = False,
    ) -> None:
        super().__init__()
        self.network, self.bgr, self.background = network, bgr, background
        self.resizing = resizing or resizing_of(network)
        if size is None and resizing is not None:
            size = resizing.crop
        self.input_size = (
            None if size is None else (size, size) if isinstance(size, int) else (*size,)
        )
        inherited = getattr(network, "class_names", None)
        self.class_names = class_names or (inherited[1:] if inherited and background else inherited)
        stated = 0 if mean is None else mean, 1 if std is None else std
        given = None if mean is None and std is None else stated
        normalization = normalization_of(network, given=given) or PLAIN
        like = widened(first_weight(network, torch.empty(0)).new_empty(0))
        for name, values in zip(("mean", "std"), normalization, strict=True):
            self.register_buffer(name, torch.as_tensor(values).to(like).view(-1, 1, 1), False)
        self.training = network.training

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4:
            raise ValueError(
                "Expected (N, C, H, W). For one image, add the batch axis: images[None]."
            )
        if self.input_size is not None and images.shape[2:] != self.input_size:
            # Of Pillow's filters, torch has these two with antialiasing.
            mode = "bicubic" if self.resizing.interpolation == "bicubic" else "bilinear"
            images = F.interpolate(widened(images), self.input_size, mode=mode, antialias=True)
        inputs = ((images.flip(1) if self.bgr else images) - self.mean) / self.std
        inputs = inputs.to(first_weight(self.network, inputs).dtype)
        scores = outputs.scores(self.network(inputs), len(images))
        return scores[:, 1:] if self.background else scores


class Ensemble(nn.Module):
    """The mean of several networks' logits, as one network.

    Args:
        networks: The networks, or lists of them. They have the same classes in the same order.

    Example:
        >>> ensemble = advnoise.models.Ensemble(model, model)
        >>> adversarial = advnoise.bim(ensemble, images, labels, eps=4 / 255)
    """

    def __init__(self, *networks: nn.Module | Sequence[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(
            one
            for group in networks
            for one in ([group] if isinstance(group, nn.Module) else group)
        )
        if not self.networks:
            raise ValueError("An ensemble needs at least one network.")
        self.class_names = getattr(self.networks[0], "class_names", None)
        inherit(self, *self.networks)
        self._readouts: dict[nn.Module, Readout] = {}
        recipes = [(getattr(one, "input_size", None), resizing_of(one)) for one in self.networks]
        if all(recipe == recipes[0] for recipe in recipes):
            self.input_size, self.resizing = recipes[0]

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([self._logits(network, images) for network in self.networks]).mean(0)

    def _logits(self, network: nn.Module, images: Tensor) -> Tensor:
        def scores(batch: Tensor) -> Tensor:
            return outputs.scores(network(batch), len(batch))

        values = scores(images)
        if network not in self._readouts:  # once, because it reads the scores on the host
            self._readouts[network] = Readout.find(values, scores, images)
        return self._readouts[network].logits(values)


def input_shape(
    model: nn.Module, size: int | Sequence[int] | None = None
) -> tuple[int, tuple[int, ...] | None]:
    """The channels of a network's first layer, and its image size if it states one.

    Args:
        model: Any module. It states a size in its attribute ``input_size``.
        size: Replaces the model's own. Without convolutions, only a size tells the channels.

    Example:
        >>> advnoise.models.input_shape(advnoise.models.Preprocessed(model, size=32))
        (3, (32, 32))
    """
    first = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    linear = next((module for module in model.modules() if isinstance(module, nn.Linear)), None)
    size = size or getattr(model, "input_size", None)
    sides = None if not size else (size, size) if isinstance(size, int) else tuple(size)[-2:]
    if first is None and linear is not None and sides:
        return 1 if linear.in_features == math.prod(sides) else 3, sides
    return 1 if first is not None and first.in_channels == 1 else 3, sides


def first_weight(network: nn.Module, default: Tensor) -> Tensor:
    """The weight whose dtype and device the inputs should have. Quantised ones do not tell."""
    weights = (w for w in network.parameters() if w.is_floating_point() and w.element_size() > 1)
    return next(weights, default)
