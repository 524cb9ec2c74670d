"""Pieces for your own training loop. Attacks run in eval mode, and the update in yours."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from advnoise._helpers.freezing import frozen
from advnoise._helpers.settings import check_choice, check_positive, with_settings
from advnoise.attacks.base import AnyAttack, as_attack
from advnoise.attacks.gradient.bim import BIM, PGD
from advnoise.data.ranks import Ranks
from advnoise.engine.search import Search
from advnoise.models import outputs
from advnoise.models.readout import Readout
from advnoise.threat.labels import Labels, as_labels
from advnoise.threat.losses import log_odds
from advnoise.threat.noise import apply_noise, check_noise
from advnoise.threat.norms import LENGTHS, NORMS, NormName, per_image
from advnoise.threat.objective import Objective
from advnoise.threat.pixels import Bounds, Normalization, PixelSpace, widened
from advnoise.threat.threat import check_eps

_TRADES_JITTER = 0.001  # the reference code's, for pixels in [0, 1]


def adversarial_loss(
    model: nn.Module, images: Tensor, labels: Labels, attack: AnyAttack, *, clean_share: float = 0
) -> Tensor:
    """The mean cross-entropy on adversarial images (Madry et al., 2018), ready for ``backward``.

    Args:
        model: The network, or its ``DistributedDataParallel`` wrapper.
        images: A batch, on the model's device.
        labels: Class indices, or rows of class shares from mixup.
        attack: Any attack. Leave its ``seed`` unset, or every step draws the same start.
        clean_share: The weight of the loss on the clean images, from 0 to 1.

    Example:
        >>> loss = advnoise.training.adversarial_loss(model, images, labels, advnoise.PGD(eps=0.03))
        >>> loss.backward()
    """
    if not 0 <= clean_share <= 1:
        raise ValueError(f"clean_share must lie in [0, 1], not {clean_share}.")
    attack, wanted = as_attack(attack), _wanted(labels, images)
    on_labels = isinstance(attack, BIM) and attack.loss == "ce" and attack.target is None
    if on_labels and wanted.ndim == 2:
        attack = with_settings(attack, loss=lambda logits, _: _soft_loss(logits, wanted))
    adversarial = attack.generate(model, images, labels, stop_early=False)
    if not clean_share:
        return _cross_entropy(_logits(model, adversarial), wanted).mean()
    clean, attacked = (_cross_entropy(z, wanted).mean() for z in _both(model, images, adversarial))
    return clean_share * clean + (1 - clean_share) * attacked


def trades_loss(
    model: nn.Module, images: Tensor, labels: Labels, *, beta: float = 6, **settings: Any
) -> Tensor:
    """TRADES (Zhang et al., 2019): clean cross-entropy plus ``beta`` times the worst divergence.

    Args:
        model, images, labels: As for :func:`adversarial_loss`.
        beta: The weight of KL(clean, adversarial).
        settings: ``eps`` and any other setting of :class:`~advnoise.BIM`, for the inner attack.

    Example:
        >>> advnoise.training.trades_loss(model, images, labels, eps=8 / 255).backward()
    """
    adversarial = _Divergence(**settings)(model, images, labels)
    clean, attacked = _both(model, images, adversarial)
    return (_cross_entropy(clean, _wanted(labels, images)) + beta * _kl(attacked, clean)).mean()


def fast_fgsm(eps: float, **settings: Any) -> PGD:
    """The attack of fast adversarial training (Wong et al., 2020): a random start and one step.

    Robustness from it can collapse within an epoch, so watch a PGD evaluation while training.

    Example:
        >>> attack = advnoise.training.fast_fgsm(eps=8 / 255)
        >>> advnoise.training.adversarial_loss(model, images, labels, attack).backward()
    """
    preset: dict[str, Any] = {"steps": 1, "step_size": 1.25 * eps}
    return PGD(eps=eps, **(preset | settings))


class UniversalLayer(nn.Module):
    """An input layer that adds one noise, and learns it from the network's own backward pass.

    Each backward pass moves the noise one step up the loss. The noise is a buffer: it is in the
    ``state_dict``, and needs no optimiser. In eval mode the layer does nothing.

    Args:
        shape: The shape of one image.
        eps: The bound, in pixel units.
        step_size: By default, ``eps``.
        norm, bounds, normalization: As for :class:`~advnoise.Attack`.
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
        if not 0 <= probability <= 1:
            raise ValueError(f"probability must lie in [0, 1], not {probability}.")
        self.probability, self.bounds = probability, bounds
        self.register_buffer("noise", noise.detach().cpu().clone())  # workers cannot use CUDA

    def forward(self, image: Tensor) -> Tensor:
        if torch.rand(()) >= self.probability:
            return image
        return apply_noise(image, self.noise, bounds=self.bounds)


@dataclass(frozen=True, kw_only=True)
class _Divergence(BIM):
    """Raises the divergence from the clean output, which has no gradient at the image itself."""

    def start(self, search: Search) -> Tensor:
        threat = search.threat
        scale = per_image(threat.scale, threat.origin)
        jitter = _TRADES_JITTER * scale * torch.randn_like(threat.origin)
        return threat.project(threat.origin + jitter)

    def objective(self, search: Search) -> Objective:
        return Objective(_kl, (search.clean_logits,))


def _kl(attacked: Tensor, clean: Tensor) -> Tensor:
    masked = clean.isneginf()
    log_p, log_q = (logits.log_softmax(1).masked_fill(masked, 0) for logits in (clean, attacked))
    return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(1)


def _soft_loss(logits: Tensor, shares: Tensor) -> Tensor:
    """Cross-entropy with class shares. An unmixed row takes the form that cannot underflow."""
    largest, classes = shares.max(1)
    return torch.where(largest == 1, log_odds(logits, classes), _cross_entropy(logits, shares))


def _cross_entropy(logits: Tensor, wanted: Tensor) -> Tensor:
    """Per image. A masked class with no share adds nothing, where torch would give NaN."""
    if wanted.ndim == 1:
        return F.cross_entropy(logits, wanted, reduction="none")
    return -(wanted * logits.log_softmax(1).masked_fill(wanted == 0, 0)).sum(1)


def _wanted(labels: Labels, images: Tensor) -> Tensor:
    """Labels as ``cross_entropy`` takes them: indices, or rows of shares."""
    indices, _ = as_labels(labels, len(images))
    given = torch.as_tensor(labels)
    return (widened(given * 1.0) if given.numel() > len(images) else indices).to(images.device)


def _logits(model: nn.Module, images: Tensor) -> Tensor:
    """One pass in the caller's mode. Any more that it takes to read the output leave no trace."""

    def scores(batch: Tensor) -> Tensor:
        with frozen(model) as (network, _):
            return outputs.scores(network(batch), len(batch))

    values = outputs.scores(model(images), len(images))
    return Readout.find(values, scores, images).logits(values)


def _both(model: nn.Module, images: Tensor, adversarial: Tensor) -> tuple[Tensor, Tensor]:
    # DDP would overwrite BatchNorm's buffers between the passes, while the first still needs them.
    with getattr(model, "no_sync", nullcontext)():
        clean = _logits(model, images)
    return clean, _logits(model, adversarial)
