"""Modules that add a universal noise during training."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from advnoise._helpers.settings import check_choice, check_positive
from advnoise.data.ranks import Ranks
from advnoise.models.normalization import declare_normalization
from advnoise.threat.noise import apply_noise, check_noise
from advnoise.threat.norms import LENGTHS, NORMS, NormName
from advnoise.threat.patch import Patch, apply_patch
from advnoise.threat.pixels import Bounds, Normalization, PixelSpace
from advnoise.threat.threat import check_eps


class UniversalLayer(nn.Module):
    """An input layer that adds one noise, and learns it from the network's own backward pass.

    Each backward pass moves the noise one step up the loss. The noise is a buffer: it is in the
    ``state_dict``, and needs no optimiser. In eval mode the layer does nothing.

    Args:
        shape: The shape of one image.
        eps: The bound, in pixel units.
        step_size: By default, ``eps``.
        norm: ``"linf"``, ``"l2"`` or ``"l1"``.
        bounds: The range of the pixels.
        normalization: ``(mean, std)``, if the images are normalised. The layer then declares it,
            for a network that begins with it. See :func:`~advnoise.models.normalization_of`.
        distributed: Under ``torch.distributed``, average the noise's gradient over the ranks.

    Example:
        >>> layer = advnoise.training.UniversalLayer((3, 32, 32), eps=8 / 255)
        >>> extended = torch.nn.Sequential(layer, model).train()
        >>> torch.nn.functional.cross_entropy(extended(images), labels).backward()
        >>> bool(layer.noise.any())
        True
    """

    noise: Tensor

    def __init__(
        self,
        shape: tuple[int, ...],
        *,
        eps: float,
        step_size: float | None = None,
        norm: NormName = "linf",
        bounds: Bounds = (0, 1),
        normalization: Normalization | None = None,
        distributed: bool = True,
    ) -> None:
        super().__init__()
        check_choice("norm", norm, LENGTHS)
        self.space = PixelSpace(bounds, normalization)
        if normalization is not None:
            declare_normalization(self, *normalization)
        check_eps(eps, NORMS[norm], self.space)
        check_positive("step_size", step_size)
        self.eps, self.step_size = eps, step_size or eps
        self.norm, self.distributed = norm, distributed
        self.register_buffer("noise", torch.zeros(shape))

    def forward(self, images: Tensor) -> Tensor:
        if not self.training:
            return images
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(images)  # type: ignore[no-any-return]
        noisy = apply_noise(images, self.noise, **vars(self.space))
        if not torch.is_grad_enabled():
            return noisy
        noisy.requires_grad_().register_hook(self._ascend)
        # The second term keeps any layers before this one learning.
        return noisy + (images - images.detach()) if images.requires_grad else noisy.clone()

    def _ascend(self, gradient: Tensor) -> None:
        total = self.space.pixel_gradient(gradient.float(), gradient.float()).sum(0, keepdim=True)
        total = Ranks.of(self.distributed).mean(total)
        # A direction ignores GradScaler's factor. An overflowed step is skipped, as it skips it.
        norm = NORMS[self.norm]
        step = torch.where(total.isfinite().all(), norm.direction(total), 0)
        self.noise.copy_(norm.project(self.noise + self.step_size * step, self.eps)[0])


class AddNoise(nn.Module):
    """A torchvision transform that adds a fixed noise to a float image, before ``Normalize``.

    Args:
        noise: Shaped like one image.
        probability: The chance that a call adds it.
        bounds: The range of the pixels.

    Example:
        >>> advnoise.training.AddNoise(noise, probability=0.5)(images[0]).shape
        torch.Size([3, 32, 32])
    """

    noise: Tensor

    def __init__(self, noise: Tensor, *, probability: float = 1, bounds: Bounds = (0, 1)) -> None:
        super().__init__()
        check_noise(noise, PixelSpace(bounds))
        _check_probability(probability)
        self.probability, self.bounds = probability, bounds
        self.register_buffer("noise", noise.detach().cpu().clone())  # workers cannot use CUDA

    def forward(self, image: Tensor) -> Tensor:
        if torch.rand(()) >= self.probability:
            return image
        return apply_noise(image, self.noise, bounds=self.bounds)


class AddPatch(nn.Module):
    """A torchvision transform that puts a patch on a float image, before ``Normalize``.

    Args:
        patch: Its placement is drawn anew for each image.
        probability: The chance that a call adds it.
        bounds: The range of the pixels.

    Example:
        >>> advnoise.training.AddPatch(advnoise.Patch(torch.rand(3, 8, 8)))(images[0]).shape
        torch.Size([3, 32, 32])
    """

    def __init__(self, patch: Patch, *, probability: float = 1, bounds: Bounds = (0, 1)) -> None:
        super().__init__()
        _check_probability(probability)
        self.probability, self.bounds = probability, bounds
        self.patch = replace(patch, pixels=patch.pixels.detach().cpu())  # workers cannot use CUDA

    def forward(self, image: Tensor) -> Tensor:
        if torch.rand(()) >= self.probability:
            return image
        return apply_patch(image, self.patch, bounds=self.bounds)


def _check_probability(probability: float) -> None:
    if not 0 <= probability <= 1:
        raise ValueError(f"probability must lie in [0, 1], not {probability}.")
