"""Each attack as a plain function. A function builds its object and calls it."""

import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol

from torch import Tensor

from advnoise.attacks.auto_attack import AutoAttack
from advnoise.attacks.base import Attack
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
from advnoise.attacks.worst_case import WorstCase
from advnoise.models.function import Model
from advnoise.threat.goal import Target
from advnoise.threat.labels import Labels

Settings = ParamSpec("Settings")


class AttackFunction(Protocol[Settings]):
    def __call__(
        self,
        model: Model,
        images: Tensor,
        labels: Labels | None = None,
        *args: Settings.args,
        **settings: Settings.kwargs,
    ) -> Tensor: ...


def _function(
    name: str, build: Callable[Settings, Attack], eps: str = "8 / 255"
) -> AttackFunction[Settings]:
    def function(
        model: Model, images: Tensor, labels: Labels | None = None, **settings: Any
    ) -> Tensor:
        return build(**settings)(model, images, labels)  # type: ignore[call-arg]

    # Editors and help() should show the settings by name.
    own = inspect.signature(function)
    parameters = [
        *list(own.parameters.values())[:-1],
        *inspect.signature(build).parameters.values(),
    ]
    function.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"""Build :class:`{build.__name__}` from the settings, and call it.

    Example:
        >>> advnoise.{name}(model, images, labels, eps={eps}).shape
        torch.Size([4, 3, 32, 32])
    """
    return function  # type: ignore[return-value]


fgsm = _function("fgsm", FGSM)
bim = _function("bim", BIM)
pgd = _function("pgd", PGD)
apgd = _function("apgd", APGD)
square = _function("square", Square)
deepfool = _function("deepfool", DeepFool)
fab = _function("fab", FAB)
fmn = _function("fmn", FMN)
lbfgs = _function("lbfgs", LBFGS)
carlini_wagner = _function("carlini_wagner", CarliniWagner)
sigma_zero = _function("sigma_zero", SigmaZero, eps="12")
sparse_rs = _function("sparse_rs", SparseRS, eps="12")
one_pixel = _function("one_pixel", OnePixel)
auto_attack = _function("auto_attack", AutoAttack)
rays = _function("rays", RayS)
cgba = _function("cgba", CGBA)
worst_case = _function("worst_case", WorstCase)


def targeted_bim(model: Model, images: Tensor, target: Target, **settings: Any) -> Tensor:
    """Give the adversarial images of :class:`BIM` for a ``target``: indices, or a class's name.

    Example:
        With the settings of the MathWorks example:

        >>> adversarial = advnoise.targeted_bim(
        ...     model, images, 2, eps=5 / 255, steps=25, step_size=0.2 / 255, loss="mse"
        ... )
    """
    if target is None:
        raise ValueError("targeted_bim needs a target. For an untargeted attack, call bim.")
    return bim(model, images, target=target, **settings)
