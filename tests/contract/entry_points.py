"""Every public way to run a model, behind one signature, so that each rule is tried on all."""

import math
from functools import partial

import pytest
import torch

import advnoise
from tests.attacks.test_auto_attack import BriefAutoAttack
from tests.helpers import sizes

EPS = 0.05


def _object(build):
    return lambda model, images, labels, **settings: (
        build(**settings).run(model, images, labels).images
    )


def _targeted(model, images, labels, **settings):
    return advnoise.targeted_bim(model, images, "least_likely", labels=labels, steps=3, **settings)


def _in_pixels(attack):
    """An L0 attack, with 100 pixels for each unit of eps, in shares of the bounds."""

    def call(model, images, labels=None, *, eps, **settings):
        low, high = settings.get("bounds", (0, 1))
        if isinstance(eps, float | int) and 0 < eps < high - low < math.inf:
            eps = math.ceil(100 * eps / (high - low) - 1e-6)
        return attack(model, images, labels, eps=eps, **settings)

    return call


def _cascade(**settings):
    return advnoise.Cascade(advnoise.FGSM(**settings), advnoise.APGD(steps=4, **settings))


def _universal(model, images, labels, **settings):
    return advnoise.universal_noise(model, [(images, labels)], budget=24, **settings)


def _patch(model, images, labels, *, eps, **settings):
    """A patch has no eps, so its pixels are laid out as a noise of that size."""
    recipe = advnoise.UniversalPatch(size=4, budget=24, **settings)
    pixels = recipe.fit(model, [(images, labels)]).pixels
    return eps * (2 * pixels - 1).tile(-(-images.shape[-2] // 4), -(-images.shape[-1] // 4))


def _deepfool_noise(model, images, labels, **settings):
    return advnoise.DeepFoolNoise(epochs=1, steps=2, **settings).fit(model, [(images, labels)])


def _evaluate(model, images, labels, **settings):
    report = advnoise.evaluate(model, [(images, labels)], advnoise.PGD(steps=3, **settings), topk=1)
    return torch.tensor([report.clean_error[1], report.error[1], report.fooling_rate])


def _matrix(model, images, labels, **settings):
    attack = advnoise.PGD(steps=3, **settings)
    return torch.tensor(
        advnoise.transfer.matrix({"net": model}, [(images, labels)], attack).error[1]
    )


GRADIENT_ATTACKS = {
    "fgsm": advnoise.fgsm,
    "bim": partial(advnoise.bim, steps=3),
    "targeted_bim": _targeted,
    "pgd": partial(advnoise.pgd, steps=3),
    "PGD.run": _object(partial(advnoise.PGD, steps=3)),
    "apgd": partial(advnoise.apgd, steps=5),
    "apgd-t": partial(advnoise.apgd, steps=3, rivals=2),
    "auto_attack": _object(BriefAutoAttack),
    "fab": partial(advnoise.fab, norm="linf", steps=4, refine=2),
    "fab-t": partial(advnoise.fab, norm="linf", steps=3, rivals=2, refine=0),
    "deepfool": partial(advnoise.deepfool, norm="linf", steps=5, refine=2),
    "fmn": partial(advnoise.fmn, norm="linf", steps=6),
    "lbfgs": partial(advnoise.lbfgs, steps=3, rounds=2, refine=1),
    "carlini_wagner": partial(advnoise.carlini_wagner, steps=8, rounds=2, refine=1),
    "sigma_zero": _in_pixels(partial(advnoise.sigma_zero, steps=6, refine=1)),
    "transfer.attack": _object(partial(advnoise.transfer.attack, budget=4)),
    "Restarts": _object(lambda **s: advnoise.Restarts(advnoise.PGD(steps=2, **s), 2)),
    "Cascade": _object(_cascade),
}
ATTACKS = GRADIENT_ATTACKS | {
    "square": partial(advnoise.square, steps=12),
    "one_pixel": partial(advnoise.one_pixel, norm="linf", steps=2, population=6),
    "rays": partial(advnoise.rays, budget=40),
    "cgba": partial(advnoise.cgba, budget=60),
    "sparse_rs": _in_pixels(partial(advnoise.sparse_rs, steps=12)),
    "worst_case": partial(advnoise.worst_case, effort=0.02),
}
IN_PIXELS = ("sigma_zero", "sparse_rs")
WALKERS = {
    "universal_noise": _universal,
    "DeepFoolNoise": _deepfool_noise,
    "evaluate": _evaluate,
    "matrix": _matrix,
}
PATCH = {"UniversalPatch": _patch}  # for the rules that do not rest on eps or on a noise's shape


def within(call, change, eps):
    """Whether an entry point made a change, and kept to the eps that it was given."""
    if any(call.func is ATTACKS[name] for name in IN_PIXELS):
        return 0 < sizes(change, "l0").max() <= round(100 * eps)
    return 0 < sizes(change).max() <= eps + 1e-7


def over(entry_points, *left_out):
    chosen = {
        name: partial(call, eps=EPS) for name, call in entry_points.items() if name not in left_out
    }
    return pytest.mark.parametrize("call", chosen.values(), ids=chosen)


every_attack = over(ATTACKS)
every_entry_point = over(ATTACKS | WALKERS | PATCH)
every_gradient_user = over(GRADIENT_ATTACKS | WALKERS | PATCH)
