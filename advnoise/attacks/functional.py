"""Each attack as a plain function. A function builds its object and calls it.

They are written out because Jedi finds the settings by following ``**settings`` into the class.
"""

from typing import Any

from torch import Tensor

from advnoise.attacks.auto_attack import AutoAttack
from advnoise.attacks.black_box.cgba import CGBA
from advnoise.attacks.black_box.one_pixel import OnePixel
from advnoise.attacks.black_box.rays import RayS
from advnoise.attacks.black_box.sparse_rs import SparseRS
from advnoise.attacks.black_box.square import Square
from advnoise.attacks.gradient.apgd import APGD
from advnoise.attacks.gradient.bim import BIM, FGSM, PGD
from advnoise.attacks.minimal.carlini_wagner import CarliniWagner
from advnoise.attacks.minimal.deepfool import DeepFool
from advnoise.attacks.minimal.fab import FAB
from advnoise.attacks.minimal.fmn import FMN
from advnoise.attacks.minimal.lbfgs import LBFGS
from advnoise.attacks.minimal.sigma_zero import SigmaZero
from advnoise.attacks.signatures import SettingsOf, TargetedSettingsOf
from advnoise.attacks.worst_case import WorstCase
from advnoise.models.function import Model
from advnoise.threat.goal import Target
from advnoise.threat.labels import Labels


@SettingsOf(FGSM)
def fgsm(model: Model, images: Tensor, labels: Labels | None = None, **settings: Any) -> Tensor:
    """The images of :class:`FGSM`: one step of ``eps`` along the gradient.

    Example:
        >>> adversarial = advnoise.fgsm(model, images, labels, eps=1 / 255)
    """
    return FGSM(**settings)(model, images, labels)


@SettingsOf(BIM)
def bim(model: Model, images: Tensor, labels: Labels | None = None, **settings: Any) -> Tensor:
    """The images of :class:`BIM`: gradient steps from the original.

    Example:
        >>> adversarial = advnoise.bim(model, images, labels, eps=4 / 255, steps=20)
    """
    return BIM(**settings)(model, images, labels)


@SettingsOf(PGD)
def pgd(model: Model, images: Tensor, labels: Labels | None = None, **settings: Any) -> Tensor:
    """The images of :class:`PGD`: gradient steps from a random start.

    Example:
        >>> adversarial = advnoise.pgd(model, images, labels, eps=0.5, norm="l2", seed=0)
    """
    return PGD(**settings)(model, images, labels)


@SettingsOf(APGD)
def apgd(model: Model, images: Tensor, labels: Labels | None = None, **settings: Any) -> Tensor:
    """The images of :class:`APGD`: gradient steps that find their own size.

    Example:
        >>> adversarial = advnoise.apgd(model, images, labels, eps=4 / 255, steps=20)
    """
    return APGD(**settings)(model, images, labels)


@SettingsOf(DeepFool)
def deepfool(model: Model, images: Tensor, labels: Labels | None = None, **settings: Any) -> Tensor:
    """The images of :class:`DeepFool`: a small change in a few steps.

    Example:
        >>> adversarial = advnoise.deepfool(model, images, labels, norm="linf")
    """
    return DeepFool(**settings)(model, images, labels)


@SettingsOf(FAB)
def fab(model: Model, images: Tensor, labels: Labels | None = None, **settings: Any) -> Tensor:
    """The images of :class:`FAB`: the smallest change, by projections on the boundary.

    Example:
        >>> adversarial = advnoise.fab(model, images, labels, steps=10)
    """
    return FAB(**settings)(model, images, labels)


@SettingsOf(FMN)
def fmn(model: Model, images: Tensor, labels: Labels | None = None, **settings: Any) -> Tensor:
    """The images of :class:`FMN`: the smallest change, by steps in a shrinking ball.

    Example:
        >>> adversarial = advnoise.fmn(model, images, labels, steps=20)
    """
    return FMN(**settings)(model, images, labels)


@SettingsOf(LBFGS)
def lbfgs(model: Model, images: Tensor, labels: Labels | None = None, **settings: Any) -> Tensor:
    """The images of :class:`LBFGS`: the smallest L2 change towards a class.

    Example:
        >>> adversarial = advnoise.lbfgs(model, images, labels, target=3, rounds=2)
    """
    return LBFGS(**settings)(model, images, labels)


@SettingsOf(CarliniWagner)
def carlini_wagner(
    model: Model, images: Tensor, labels: Labels | None = None, **settings: Any
) -> Tensor:
    """The images of :class:`CarliniWagner`: the smallest L2 change, by Adam.

    Example:
        >>> adversarial = advnoise.carlini_wagner(model, images, labels, steps=50)
    """
    return CarliniWagner(**settings)(model, images, labels)


@SettingsOf(SigmaZero)
def sigma_zero(
    model: Model, images: Tensor, labels: Labels | None = None, **settings: Any
) -> Tensor:
    """The images of :class:`SigmaZero`: the fewest pixels.

    Example:
        >>> adversarial = advnoise.sigma_zero(model, images, labels, steps=50)
    """
    return SigmaZero(**settings)(model, images, labels)


@SettingsOf(Square)
def square(model: Model, images: Tensor, labels: Labels | None = None, **settings: Any) -> Tensor:
    """The images of :class:`Square`: random search, with the scores alone.

    Example:
        >>> adversarial = advnoise.square(model, images, labels, eps=8 / 255, budget=100)
    """
    return Square(**settings)(model, images, labels)


@SettingsOf(SparseRS)
def sparse_rs(
    model: Model, images: Tensor, labels: Labels | None = None, **settings: Any
) -> Tensor:
    """The images of :class:`SparseRS`: ``eps`` pixels, with the scores alone.

    Example:
        >>> adversarial = advnoise.sparse_rs(model, images, labels, eps=12, budget=100)
    """
    return SparseRS(**settings)(model, images, labels)


@SettingsOf(OnePixel)
def one_pixel(
    model: Model, images: Tensor, labels: Labels | None = None, **settings: Any
) -> Tensor:
    """The images of :class:`OnePixel`: a few pixels, with the scores alone.

    Example:
        >>> adversarial = advnoise.one_pixel(model, images, labels, budget=100)
    """
    return OnePixel(**settings)(model, images, labels)


@SettingsOf(RayS)
def rays(model: Model, images: Tensor, labels: Labels | None = None, **settings: Any) -> Tensor:
    """The images of :class:`RayS`: the smallest L-infinity change, with the label alone.

    Example:
        >>> adversarial = advnoise.rays(model, images, labels, budget=200)
    """
    return RayS(**settings)(model, images, labels)


@SettingsOf(CGBA)
def cgba(model: Model, images: Tensor, labels: Labels | None = None, **settings: Any) -> Tensor:
    """The images of :class:`CGBA`: the smallest L2 change, with the label alone.

    Example:
        >>> adversarial = advnoise.cgba(model, images, labels, budget=200, seed=0)
    """
    return CGBA(**settings)(model, images, labels)


@SettingsOf(AutoAttack)
def auto_attack(
    model: Model, images: Tensor, labels: Labels | None = None, **settings: Any
) -> Tensor:
    """The images of :class:`AutoAttack`: the four stages that RobustBench uses.

    Example:
        >>> adversarial = advnoise.auto_attack(model, images, labels, eps=16 / 255)
    """
    return AutoAttack(**settings)(model, images, labels)


@SettingsOf(WorstCase)
def worst_case(
    model: Model, images: Tensor, labels: Labels | None = None, **settings: Any
) -> Tensor:
    """The images of :class:`WorstCase`: the attack to publish a robust accuracy with.

    Example:
        >>> adversarial = advnoise.worst_case(model, images, labels, eps=8 / 255)
    """
    return WorstCase(**settings)(model, images, labels)


@TargetedSettingsOf(BIM)
def targeted_bim(model: Model, images: Tensor, target: Target, **settings: Any) -> Tensor:
    """The images of :class:`BIM` for a target class.

    Args:
        target: The class to reach: an index, one index per image, a name that the model knows,
            ``"least_likely"`` or ``"random"``.

    Example:
        With the settings of the MathWorks example:

        >>> adversarial = advnoise.targeted_bim(
        ...     model, images, 2, eps=5 / 255, steps=25, step_size=0.2 / 255, loss="mse"
        ... )
    """
    if target is None:
        raise ValueError("targeted_bim needs a target. For an untargeted attack, call bim.")
    return bim(model, images, target=target, **settings)
