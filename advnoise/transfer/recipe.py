"""The settings of the gradient loop that transfer best, for a budget of gradients."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

from torch import Tensor

from advnoise._helpers.settings import check_count, check_positive
from advnoise.attacks.base import Attack
from advnoise.attacks.gradient.bim import BIM
from advnoise.attacks.transforms import Fade, Momentum, Smoothing, Zoom
from advnoise.engine.invariance import are_photographs, is_invariant
from advnoise.engine.search import Search

# Ours, chosen on ImageNet images other than the test photographs.
_SOFT_RELU, _BLUR = 0.4, 5
_BUDGET_FOR_DRAWS = 4  # fewer gradients cannot average out a random window
_CLASSES_FOR_LOGIT_LOSS = 100  # ours: with MNIST's ten, that loss did harm


@dataclass(frozen=True, kw_only=True)
class TransferAttack(Attack):
    r"""An attack on one network that is meant to fool others. :doc:`/transfer` measures its parts.

    It is :class:`~advnoise.BIM` with momentum (`Dong et al., 2018
    <https://arxiv.org/abs/1710.06081>`_). The loss :math:`L` is cross-entropy or, with a target,
    its logit (`Zhao et al., 2021 <https://arxiv.org/abs/2012.11207>`_). Each of the :math:`N` steps
    takes one gradient, through soft ReLUs, of a fresh draw of :class:`Fade` and :class:`Zoom`, and
    blurs it by :math:`W`:

    .. math::
        g = W * \nabla_x L(\operatorname{zoom}(\operatorname{fade}(x))), \quad
        v \leftarrow v + \frac{g}{\lVert g \rVert_1}, \quad
        x \leftarrow \Pi\left(x + \epsilon \sqrt{2 / N} \operatorname{sign} v\right)

    Under L2, :math:`v / \lVert v \rVert_2` stands for the sign. A budget under 4 goes without zoom
    and fade, and a model of under 100 classes always gets cross-entropy. Images under 64 pixels,
    inputs with other than four axes, and models that a zoom of the clean images confuses get
    momentum and cross-entropy alone.

    Args:
        budget: :math:`N`, the gradients to take of each image.

    Example:
        >>> attack = advnoise.transfer.TransferAttack(eps=16 / 255, budget=20, target=3)
        >>> adversarial = attack(model, images, labels)
    """

    budget: int = 200

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("eps", self.eps or None)
        check_count("budget", self.budget)

    def perturb(self, search: Search) -> Tensor:
        logits = search.clean_logits  # this pass also shows the number of classes
        backend, space, origin = search.backend, search.threat.space, search.threat.origin
        large = origin.ndim == 4 and are_photographs(origin)
        photographs = large and is_invariant(backend, space, origin, Zoom(), logits)
        return self.as_bim(photographs, backend.count_classes()).perturb(search)

    def as_bim(self, photographs: bool, classes: int) -> BIM:
        """The loop for a model of this many ``classes``, of ``photographs`` or of other inputs."""
        momentum = BIM(
            **{field.name: getattr(self, field.name) for field in fields(Attack)},
            steps=self.budget,
            step_size=self.eps * min(math.sqrt(2 / self.budget), 1) or None,
            gradient_transforms=(Momentum(),),
        )
        if not photographs:
            return momentum
        by_logit = self.target is not None and classes >= _CLASSES_FOR_LOGIT_LOSS
        return replace(
            momentum,
            loss="logit" if by_logit else "ce",
            soft_relu=_SOFT_RELU,
            input_transform=(Fade(), Zoom()) if self.budget >= _BUDGET_FOR_DRAWS else None,
            gradient_transforms=(Smoothing(_BLUR), Momentum()),
        )


def attack(*, eps: float, budget: int = TransferAttack.budget, **settings: Any) -> TransferAttack:
    """An attack that transfers, from ``budget`` gradients an image: a :class:`TransferAttack`.

    Args:
        eps: The largest change, in pixel units.
        budget: The gradients to take of each image.
        settings: Any other setting of :class:`~advnoise.Attack`, such as ``target`` or ``norm``.

    Example:
        >>> attack = advnoise.transfer.attack(eps=16 / 255, budget=20)
        >>> adversarial = attack(model, images, labels)
    """
    return TransferAttack(eps=eps, budget=budget, **settings)
