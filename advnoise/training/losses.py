"""Losses on adversarial images."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from advnoise._helpers.freezing import frozen
from advnoise._helpers.settings import with_settings
from advnoise.attacks.base import AnyAttack, as_attack
from advnoise.attacks.gradient.bim import BIM, PGD
from advnoise.engine.search import Search
from advnoise.models import outputs
from advnoise.models.readout import Readout
from advnoise.threat.labels import Labels, as_labels
from advnoise.threat.losses import log_odds
from advnoise.threat.norms import NormName, per_image
from advnoise.threat.objective import Objective
from advnoise.threat.pixels import Bounds, Normalization, widened

_TRADES_JITTER = 0.001  # the reference code's, for pixels in [0, 1]
_FAST_STEP = 1.25  # Wong et al.'s, as a share of eps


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
    model: nn.Module,
    images: Tensor,
    labels: Labels,
    *,
    eps: float,
    beta: float = 6,
    norm: NormName = "linf",
    steps: int = 10,
    step_size: float | None = None,
    bounds: Bounds = (0, 1),
    normalization: Normalization | None = None,
    seed: int | None = None,
    **settings: Any,
) -> Tensor:
    """TRADES (Zhang et al., 2019): clean cross-entropy plus ``beta`` times the worst divergence.

    Args:
        model: The network, or its ``DistributedDataParallel`` wrapper.
        images: A batch, on the model's device.
        labels: Class indices, or rows of class shares from mixup.
        eps: The largest change, in pixel units.
        beta: The weight of KL(clean, adversarial).
        norm: ``"linf"``, ``"l2"`` or ``"l1"``.
        steps: The gradients of the inner attack.
        step_size: In pixel units. By default ``2.5 * eps / steps``.
        bounds: The range of the pixels.
        normalization: ``(mean, std)``, if the images are normalised and the model does not say so.
        seed: Leave it unset in training, or every step draws the same start.
        settings: Any other setting of :class:`~advnoise.BIM`, such as ``mask`` or ``draws``.

    Example:
        >>> advnoise.training.trades_loss(model, images, labels, eps=8 / 255).backward()
    """
    if unused := sorted(settings.keys() & {"loss", "target", "random_start"}):
        raise ValueError(f"{unused[0]} has no effect on TRADES, which has its own loss and start.")
    settings |= {"bounds": bounds, "normalization": normalization, "seed": seed}
    attack = _Divergence(eps=eps, norm=norm, steps=steps, step_size=step_size, **settings)
    adversarial = attack(model, images, labels)
    clean, attacked = _both(model, images, adversarial)
    return (_cross_entropy(clean, _wanted(labels, images)) + beta * _kl(attacked, clean)).mean()


def fast_fgsm(
    eps: float,
    *,
    step_size: float | None = None,
    norm: NormName = "linf",
    bounds: Bounds = (0, 1),
    normalization: Normalization | None = None,
    **settings: Any,
) -> PGD:
    """The attack of fast adversarial training (Wong et al., 2020): a random start and one step.

    Robustness from it can collapse within an epoch, so watch a PGD evaluation while training.

    Args:
        eps: The largest change, in pixel units.
        step_size: By default ``1.25 * eps``, as in the paper.
        norm: ``"linf"``, ``"l2"`` or ``"l1"``.
        bounds: The range of the pixels.
        normalization: ``(mean, std)``, if the images are normalised and the model does not say so.
        settings: Any other setting of :class:`~advnoise.PGD`.

    Example:
        >>> attack = advnoise.training.fast_fgsm(eps=8 / 255)
        >>> advnoise.training.adversarial_loss(model, images, labels, attack).backward()
    """
    step_size = _FAST_STEP * eps if step_size is None else step_size
    settings |= {"bounds": bounds, "normalization": normalization}
    settings.setdefault("steps", 1)
    return PGD(eps=eps, step_size=step_size, norm=norm, **settings)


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
