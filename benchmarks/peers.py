"""The same attacks in each library, as ``name -> function(model, images, labels)``."""

import sys
from functools import partial
from types import SimpleNamespace

import foolbox
import torch
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier
from pyautoattack.autopgd_base import APGDAttack

import advnoise
from benchmarks import racing

# adv-lib imports visdom for plots that are never drawn here.
sys.modules.setdefault("visdom", SimpleNamespace(Visdom=None))
from adv_lib import attacks as adv_lib  # noqa: E402


def _torchattacks(name, **settings):
    return racing.with_torchattacks(name, **settings)["torchattacks"]


def _foolbox(name, eps=None, **settings):
    def call(model, images, labels):
        wrapped = foolbox.PyTorchModel(model, (0, 1), device=images.device)
        return getattr(foolbox.attacks, name)(**settings).run(
            wrapped, images, labels, **({"epsilon": eps} if eps else {})
        )

    return call


def art_classifier(model, images):
    with torch.no_grad():
        classes = model(images[:1]).shape[1]
    device = "gpu" if images.is_cuda else "cpu"
    loss = torch.nn.CrossEntropyLoss()
    return PyTorchClassifier(
        model, loss, images.shape[1:], classes, clip_values=(0, 1), device_type=device
    )


def _art(name, **settings):
    classifiers = {}

    def call(model, images, labels):
        if model not in classifiers:
            classifiers[model] = art_classifier(model, images)
        attack = getattr(evasion, name)(classifiers[model], batch_size=len(images), **settings)
        return torch.from_numpy(attack.generate(images.cpu().numpy(), labels.cpu().numpy())).to(
            images.device
        )

    return call


def bim(eps, steps, step_size):
    return {
        **racing.bim(eps, steps, step_size),
        "foolbox": _foolbox("LinfBasicIterativeAttack", eps, steps=steps, abs_stepsize=step_size),
        "ART": _art(
            "BasicIterativeMethod", eps=eps, max_iter=steps, eps_step=step_size, verbose=False
        ),
        "adv-lib": partial(
            adv_lib.pgd_linf, ε=eps, steps=steps, absolute_step_size=step_size, random_init=False
        ),
    }


def fgsm(eps):
    return {
        "advnoise": partial(advnoise.fgsm, eps=eps),
        **racing.with_torchattacks("FGSM", eps=eps),
        "foolbox": _foolbox("FGSM", eps),
        "ART": _art("FastGradientMethod", eps=eps),
    }


def apgd(eps, steps, norm="linf", loss="ce"):
    order = {"linf": float("inf"), "l2": 2}[norm]
    return {
        "advnoise": partial(advnoise.apgd, eps=eps, steps=steps, norm=norm, loss=loss),
        "torchattacks": _torchattacks(
            "APGD", eps=eps, steps=steps, norm=norm.capitalize(), loss=loss
        ),
        "adv-lib": partial(adv_lib.apgd, eps=eps, n_iter=steps, norm=order, loss_function=loss),
    }


def apgd_l1(eps, steps):
    def reference(model, images, labels):
        settings = {"eps": eps, "n_iter": steps, "use_largereps": True}
        return APGDAttack(model, norm="L1", **settings).perturb(images, labels)

    return {
        "advnoise": partial(advnoise.apgd, eps=eps, steps=steps, norm="l1"),
        "pyautoattack": reference,
        "adv-lib": partial(adv_lib.apgd, eps=eps, n_iter=steps, norm=1, use_large_reps=True),
    }


def fab(norm, steps=100):
    order = {"linf": float("inf"), "l2": 2, "l1": 1}[norm]
    contenders = {
        "advnoise": partial(advnoise.fab, norm=norm, steps=steps),
        "adv-lib": partial(adv_lib.fab, norm=order, n_iter=steps),
    }
    theirs = _torchattacks("FAB", norm=norm.capitalize(), steps=steps, eps=1e9)
    return contenders | ({} if norm == "l1" else {"torchattacks": theirs})  # under L1 it raises


def apgd_targeted(eps, steps):
    return {
        "advnoise": partial(advnoise.apgd, eps=eps, steps=steps, rivals=9),
        "torchattacks": _torchattacks("APGDT", eps=eps, steps=steps),
        "adv-lib": partial(adv_lib.apgd_targeted, eps=eps, n_iter=steps, norm=float("inf")),
    }


def square(eps, steps, norm="linf"):
    return {
        "advnoise": partial(advnoise.square, eps=eps, steps=steps, norm=norm),
        "torchattacks": _torchattacks("Square", eps=eps, n_queries=steps, norm=norm.capitalize()),
    }


def one_pixel(pixels, steps, population):
    # torchattacks multiplies popsize by 1 / (genes per candidate), and SciPy multiplies it back.
    return {
        "advnoise": partial(advnoise.one_pixel, pixels=pixels, steps=steps, population=population),
        "torchattacks": _torchattacks("OnePixel", pixels=pixels, steps=steps, popsize=population),
    }


def labels_only(norm, rounds, budget):
    """HopSkipJump takes no budget: ``budget`` is what that many rounds cost it for an image."""
    ours, order = {"linf": (advnoise.rays, "inf"), "l2": (advnoise.cgba, 2)}[norm]
    art = _art("HopSkipJump", norm=order, max_iter=rounds, verbose=False)

    def art_in_float32(model, *batch):  # under NumPy 2, it sends some queries as float64
        with model[0].register_forward_pre_hook(lambda _, inputs: inputs[0].float()):
            return art(model, *batch).float()

    return {
        "advnoise": partial(ours, budget=budget),
        "foolbox": _foolbox("HopSkipJumpAttack", steps=rounds, constraint=norm),
        "ART": art_in_float32,
    }


def deepfool(norm, steps=50):
    contenders = {
        "advnoise": partial(advnoise.deepfool, norm=norm, steps=steps),
        "foolbox": _foolbox(f"{norm.capitalize()}DeepFoolAttack", steps=steps),
        "adv-lib": partial(adv_lib.df, steps=steps, norm={"linf": float("inf"), "l2": 2}[norm]),
    }
    return contenders | (
        {"torchattacks": _torchattacks("DeepFool", steps=steps)} if norm == "l2" else {}
    )


def fmn(norm, steps=100):
    order, name = {"linf": (float("inf"), "LInf"), "l2": (2, "L2"), "l1": (1, "L1")}[norm]
    first_step = 10 if norm == "linf" else 1  # as the paper's authors advise
    return {
        "advnoise": partial(advnoise.fmn, norm=norm, steps=steps),
        "foolbox": _foolbox(f"{name}FMNAttack", steps=steps, max_stepsize=first_step),
        "adv-lib": partial(adv_lib.fmn, norm=order, steps=steps, α_init=first_step),
    }


def sigma_zero(steps):
    return {
        "advnoise": partial(advnoise.sigma_zero, steps=steps),
        "adv-lib": partial(adv_lib.sigma_zero, num_steps=steps),
    }


def carlini_wagner(steps, rounds, constant):
    search = {"binary_search_steps": rounds, "initial_const": float(constant)}
    contenders = {
        "advnoise": partial(advnoise.carlini_wagner, steps=steps, rounds=rounds, constant=constant),
        "foolbox": _foolbox("L2CarliniWagnerAttack", steps=steps, **search),
        "adv-lib": partial(adv_lib.carlini_wagner_l2, max_iterations=steps, **search),
    }
    # torchattacks does not search the constant.
    fixed = {"torchattacks": _torchattacks("CW", c=constant, steps=steps)}
    return contenders | (fixed if rounds == 1 else {})


def sparse_rs(pixels, queries):
    """No peer has Sparse-RS. OnePixel is the nearest that keeps to a number of pixels."""
    return {
        "advnoise": partial(advnoise.sparse_rs, eps=pixels, budget=queries),
        "torchattacks": one_pixel(pixels, 9, queries // 10)["torchattacks"],
    }
