"""WorstCase and our AutoAttack beside the best peer: images left standing, and seconds.

    python -m benchmarks.robustness --mnist FOLDER --verified FOLDER --photos FOLDER [CASE ...]

The peer is pyautoattack under L-infinity and L2, and each of adv-lib's attacks under L1 and L0.
"""

import logging
import warnings
from functools import cache, partial
from typing import NamedTuple

import torch
from pyautoattack import AutoAttack
from torch import nn
from torch.nn import functional as F

import advnoise
from advnoise.threat.norms import NORMS
from benchmarks import networks
from benchmarks.common import (
    DEVICE,
    hardware,
    loader_of,
    mnist_test_set,
    parser_for,
    photographs,
    show,
    small_cnn,
    timed,
    trades_network,
)
from benchmarks.defences import Step, jpeg, noisy_rounding, sawtooth
from benchmarks.networks import HARD_DIGITS, trained, verified_network
from benchmarks.peers import adv_lib


class Case(NamedTuple):
    problem: object
    """Gives a network, images and labels."""
    norm: str
    eps: float
    count: int
    peer: str = "standard"
    """The version of AutoAttack, or "square" for its one stage that needs no gradients."""


def on_digits(build, rows=slice(None)):
    def problem():
        images, labels = mnist_test_set(options.mnist)
        return build(images, labels), images[rows], labels[rows]

    return problem


def trades(*_):
    return trades_network(options.mnist)


def verified(name):
    return lambda *_: verified_network(options.verified, name)


@cache
def undefended():
    torch.manual_seed(0)
    return trained(small_cnn(), *mnist_test_set(options.mnist), epochs=2)


def defended(step):
    return on_digits(lambda *_: nn.Sequential(Step(step), undefended()))


def hard(name):
    return Case(on_digits(verified(name), HARD_DIGITS[name]), "linf", 0.3, 10)


def cifar():
    return verified("cifar-cnn-a")(), *networks.cifar_images(options.verified)


def colour(norm, eps):
    def problem():
        digits, labels = mnist_test_set(options.mnist)
        images = networks.tinted(digits)
        return trained(small_cnn(channels=3, side=16), images, labels, eps, norm), images, labels

    return Case(problem, norm, eps, 100)


def imagenet():
    """At half the usual size, which the peer can finish."""
    model = advnoise.models.load("resnet18.tv_in1k", device=DEVICE)
    model.input_size = None
    images, labels = photographs(options.photos, 64)
    return model, F.interpolate(images, 112, mode="area"), labels


def with_sawtooth(*_):
    return nn.Sequential(verified("mnist-cnn-a")(), Step(sawtooth))


def two_convolutions(images, labels):
    return trained(small_cnn(width=8), images, labels, eps=0.2)


def transformer(images, labels):
    return trained(networks.small_transformer(), images, labels, eps=0.1, epochs=3)


CASES = {
    "trades": Case(on_digits(trades), "linf", 0.3, 100),
    "trades-l2": Case(on_digits(trades), "l2", 2.0, 40),
    "cnn-a": Case(on_digits(verified("mnist-cnn-a")), "linf", 0.3, 500),
    "hard-tiny": hard("mnist-tiny"),
    "hard-cnn-a": hard("mnist-cnn-a"),
    "cifar": Case(cifar, "linf", 2 / 255, 200),
    "two-convolutions": Case(on_digits(two_convolutions), "linf", 0.2, 200),
    "transformer": Case(on_digits(transformer), "linf", 0.1, 100),
    "colour-l2": colour("l2", 0.8),
    "imagenet": Case(imagenet, "linf", 0.1 / 255, 16),
    "sawtooth": Case(on_digits(with_sawtooth), "linf", 0.3, 100),
    "noisy-rounding": Case(defended(noisy_rounding), "linf", 0.3, 50, "rand"),
    "noisy-detached": Case(
        defended(lambda x: noisy_rounding(x).detach()), "linf", 0.3, 50, "square"
    ),
    "jpeg": Case(defended(jpeg), "linf", 0.15, 50, "square"),
    "trades-l1": Case(on_digits(trades), "l1", 10, 32),
    "trades-l0": Case(on_digits(trades), "l0", 12, 32),
    "cifar-l1": Case(cifar, "l1", 6, 64),
    "cifar-l0": Case(cifar, "l0", 4, 64),
}


def peers_for(case, network):
    if case.norm == "l0":
        return {
            "sigma-zero": partial(adv_lib.sigma_zero, network),
            "FMN": partial(adv_lib.fmn, network, norm=0, steps=1000),
        }
    if case.norm == "l1":
        return {
            "FMN": partial(adv_lib.fmn, network, norm=1, steps=1000),
            "APGD-T": partial(
                adv_lib.apgd_targeted, network, eps=case.eps, norm=1, use_large_reps=True
            ),
            "PDPGD": partial(adv_lib.pdpgd, network, norm=1),
        }
    version = {"version": case.peer}
    if case.peer == "square":
        version = {"version": "custom", "attacks": ["square"]}
    settings = {"norm": case.norm.capitalize(), "eps": case.eps, "seed": 0, "device": DEVICE}
    peer = AutoAttack(network, **settings, **version)
    return {"pyautoattack": lambda *batch: peer.run_standard_evaluation(*batch)[0]}


def compare(name, case):
    network, *batch = case.problem()
    images, labels = (part[: options.count or case.count] for part in batch)

    @torch.no_grad()
    def standing(attacked):
        inside = NORMS[case.norm].size(attacked - images) <= 1.0001 * case.eps
        right = [network(one).argmax(1) == labels for one in (images, attacked)]
        return int((right[0] & (right[1] | ~inside)).sum())

    def ours(kind):
        attack = kind(eps=case.eps, norm=case.norm, seed=0)
        return lambda *batch: torch.cat([attack(network, *one) for one in loader_of(*batch, 1000)])

    contenders = {"WorstCase": ours(advnoise.WorstCase)}
    if not options.alone:
        if case.peer == "standard" and case.norm in advnoise.AutoAttack.norms and options.ours:
            contenders["AutoAttack"] = ours(advnoise.AutoAttack)
        contenders |= peers_for(case, network)
    results = {who: timed(partial(call, images, labels)) for who, call in contenders.items()}
    results = {who: (standing(attacked), seconds) for who, (attacked, seconds) in results.items()}
    row = {"": f"{name}, {case.norm} {case.eps:.3g}", "images": len(images)}
    row["clean"] = standing(images)
    row |= {who: f"{left} in {seconds:.3g} s" for who, (left, seconds) in results.items()}
    if peers := [results[who] for who in results if who not in ("WorstCase", "AutoAttack")]:
        row["speed-up"] = f"{min(peers)[1] / results['WorstCase'][1]:.1f}"
    print(row, flush=True)
    return row


if __name__ == "__main__":
    parser = parser_for(__doc__, CASES, "mnist", "verified", "photos")
    parser.add_argument("--count", type=int, help="the number of images, if not each case's own")
    parser.add_argument("--alone", action="store_true", help="run nothing but WorstCase")
    parser.add_argument("--ours", action="store_true", help="run our AutoAttack too")
    options = parser.parse_args()
    warnings.simplefilter("ignore", advnoise.AdvnoiseWarning)
    logging.getLogger("auto-attack").setLevel(logging.ERROR)
    print(hardware())
    rows = []
    for name in options.cases or CASES:
        torch.manual_seed(0)
        rows.append(compare(name, CASES[name]))
    show(rows)
