"""The strength of universal noise: top-1 / top-5 error on test images, as the mean over seeds.

    python -m benchmarks.universal --fit FOLDER --test FOLDER [--published NOISE] [CASE ...]

The fitting loader only centre-crops, and is in class order if the folder is.
"""

import _thread
import random
import signal
import threading
from functools import cache

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader

import advnoise
from advnoise import UniversalNoise
from advnoise.backends.backend import Backend
from advnoise.threat.objective import Objective
from benchmarks.common import (
    DEVICE,
    hardware,
    parser_for,
    photographs,
    show,
    timed,
    with_peak_memory,
)

R18, R50, A1 = "resnet18.tv_in1k", "resnet50.tv_in1k", "resnet50.a1_in1k"
MOBILE, VIT = "mobilenetv2_100.ra_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
VIT_B = "google/vit-base-patch16-224"


@cache
def network(name):
    return advnoise.models.load(name, device=DEVICE)


@cache
def test_images():
    return photographs(options.test)


def fitting(size=224):
    return DataLoader(advnoise.data.ImageFolder(options.fit, size=size), 32)


def errors(name, noise):
    """As ``evaluate`` gives them, without its pass over the clean images."""
    images, labels = test_images()
    with Backend.borrow(network(name)) as backend:
        backend.expect(images)
        logits = backend.logits(advnoise.apply_noise(images, noise))
    return [100 * advnoise.metrics.topk_error(logits, labels, k) for k in (1, 5)]


def row(method, fit, source, *others, seeds=None):
    """``fit`` takes a network and a seed, and gives a noise."""
    runs = [timed(lambda seed=seed: fit(network(source), seed)) for seed in seeds or options.seeds]
    found = {"network": source, "method": method, "seconds": f"{np.mean([s for _, s in runs]):.0f}"}
    for name in (source, *others):
        scores = [errors(name, noise) for noise, _ in runs]
        print(method, source, "on", name, np.round(scores, 1).tolist(), flush=True)
        found["error" if name == source else f"on {name}"] = "{:.1f} / {:.1f}".format(
            *np.mean(scores, 0)
        )
    return found


def default(source, budget, *others, eps=0.05, data=True):
    def fit(model, seed):
        return advnoise.universal_noise(
            model, fitting() if data else None, eps=eps, budget=budget, seed=seed
        )

    return row(
        f"{'default' if data else 'data-free'}, {budget}, eps {eps:.3g}", fit, source, *others
    )


def random_signs(source):
    def fit(model, seed):
        return 0.05 * torch.randn(3, 224, 224, generator=torch.Generator().manual_seed(seed)).sign()

    return row("random signs, eps 0.05", fit, source, seeds=[0])


def paper():
    def fit(model, seed):
        augment = advnoise.ResizeCropRotate(224)
        return UniversalNoise.paper(budget=16_000, augment=augment, seed=seed).fit(
            model, fitting(256)
        )

    return [row("paper, 16000, eps 0.05", fit, R18, R50, MOBILE)]


def published():
    if not options.published:
        return []
    return [
        row("published", lambda *_: advnoise.io.load_noise(options.published).noise, R50, seeds=[0])
    ]


def equal_time(seconds=30):
    """Each peer runs until the time is up, and is scored on the noise that it then has."""
    from art.attacks.evasion import UniversalPerturbation

    from benchmarks.peers import art_classifier

    def deepfool(model, seed):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        timer = threading.Timer(seconds, _thread.interrupt_main)
        timer.start()
        try:
            return advnoise.DeepFoolNoise(seed=seed).fit(model, fitting())
        except advnoise.FitInterrupted as stopped:
            return stopped.noise
        finally:
            timer.cancel()

    def art(attacker, parameters):
        def fit(model, seed):
            # ART has no time limit, so it gets as many images as one pass over them has time for.
            random.seed(seed)
            images = photographs(options.fit)[0]
            images = images[
                torch.randperm(len(images), generator=torch.Generator().manual_seed(seed))
            ]
            attack = UniversalPerturbation(
                art_classifier(model, images),
                attacker,
                parameters,
                max_iter=1,
                eps=0.05,
                verbose=False,
            )
            count = 2
            _, spent = timed(lambda: attack.generate(images[:count].cpu().numpy()))
            attack.generate(images[: int(count * seconds / spent) + 1].cpu().numpy())
            return torch.as_tensor(attack.noise)[0].float()

        return fit

    first = options.seeds[:1]
    return [
        row("DeepFoolNoise", deepfool, R18, seeds=first),
        row("ART, DeepFool", art("deepfool", {"verbose": False, "max_iter": 10}), R18, seeds=first),
        row("ART, FGSM", art("fgsm", {"eps": 0.01}), R18, seeds=first),
    ]


def overhead(budget=300):
    """A fit from files beside its bare gradients, and its memory for a short and a long loader."""
    model, batch = network(R18), test_images()[0][:1]
    leaf = batch.clone().requires_grad_()

    def autograd():
        for _ in range(budget):
            torch.autograd.grad(model(leaf)[:, 0].sum(), leaf)

    def fast_path():
        with Backend.borrow(model) as backend:
            backend.expect(batch, budget)
            for _ in range(budget):
                backend.gradient(batch, Objective(torch.select, (1, 0)))

    def fit(copies):
        loader = DataLoader(ConcatDataset([fitting().dataset] * copies), 32)
        return lambda: advnoise.universal_noise(model, loader, budget=budget)

    calls = {
        "plain autograd": autograd,
        "fast path": fast_path,
        "fit, 1 x the folder": fit(1),
        "fit, 100 x the folder": fit(100),
    }
    measured = {
        name: with_peak_memory(lambda call=call: timed(call)[1]) for name, call in calls.items()
    }
    return [
        {"": name, "seconds": f"{s:.1f}", "MB": f"{memory:.0f}"}
        for name, (s, memory) in measured.items()
    ]


def shark():
    """The MathWorks example's targeted BIM, on 32 photographs."""
    model, images = network(R18), test_images()[0][:32]
    settings = {"eps": 5 / 255, "steps": 25, "step_size": 0.2 / 255, "loss": "mse"}
    result = advnoise.BIM(target="great white shark", **settings).run(model, images)
    return [{"great white sharks": f"{result.success.sum()} of 32"}]


CASES = {
    "short": lambda: [default(R18, 200), random_signs(R18)],
    "transfer": lambda: [default(R18, 800, R50, MOBILE)],
    "paper": paper,
    "resnet50": lambda: [default(R50, budget, eps=10 / 255) for budget in (200, 600)],
    "resnet50-long": lambda: [default(R50, budget, eps=10 / 255) for budget in (4000, 20_000)],
    "small-eps": lambda: [default(R18, 2000, eps=4 / 255)],
    "published": published,
    "a1": lambda: [default(A1, 2000)],
    "data-free": lambda: [default(R18, 400, data=False)],
    "vit": lambda: [default(VIT, 400), random_signs(VIT)],
    "vit-b": lambda: [default(VIT_B, 400), random_signs(VIT_B)],
    "equal-time": equal_time,
    "overhead": overhead,
    "shark": shark,
}

if __name__ == "__main__":
    parser = parser_for(__doc__, CASES)
    parser.add_argument("--fit", required=True, help="labelled images to fit on")
    parser.add_argument("--test", required=True, help="other labelled images to score on")
    parser.add_argument("--published", help="a published noise for torchvision's ResNet-50")
    parser.add_argument("--seeds", type=lambda text: [*map(int, text.split(","))], default=[0, 1])
    options = parser.parse_args()
    print(hardware())
    for case in options.cases or CASES:
        show(CASES[case]())
