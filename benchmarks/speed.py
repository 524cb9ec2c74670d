"""Whole-call time, peak memory and success, beside torchattacks, foolbox, ART and adv-lib.

    python -m benchmarks.speed [--photos FOLDER] [--mnist FOLDER] [SUITE ...]

It uses the GPU if there is one. Every contender runs once, in turn; then advnoise, torchattacks and
the fastest peer run again, and each keeps its best time. Without --photos, images and weights are
random.
"""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

import advnoise
from benchmarks import peers
from benchmarks.common import (
    DEVICE,
    hardware,
    loader_of,
    mnist_test_set,
    parser_for,
    show,
    small_cnn,
    timed,
    trades_network,
    train,
)
from benchmarks.racing import (
    LEFT_OUT,
    attack_race,
    copy_for,
    labelled,
    problem,
    race,
    training_race,
    with_mean,
    with_torchattacks,
)

EPS, STEP = 4 / 255, 1 / 255
MAIN = {
    "ResNet-18": "resnet18.tv_in1k",
    "ResNet-50": "resnet50.tv_in1k",
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
}
OTHERS = (
    "densenet121",
    "vgg11_bn",
    "efficientnet_b0",
    "convnext_nano",
    "regnety_008",
    "mobilenetv3_large_100",
    "swin_tiny_patch4_window7_224",
    "vit_small_patch16_224",
)


def main_networks(options):
    contenders = peers.bim(EPS, 10, STEP)
    return with_mean(
        [attack_race(t, contenders, *problem(name, 16, options.photos)) for t, name in MAIN.items()]
    )


def other_networks(options):
    return with_mean(
        [attack_race(name, peers.bim(EPS, 10, STEP), *problem(name, 16)) for name in OTHERS]
    )


def small_calls(options):
    rows = []
    for title, name in (MAIN | {"ViT-S/16": OTHERS[-1]}).items():
        model, images, labels = problem(name, 8)
        one = model, images[:1], labels[:1]
        rows.append(attack_race(f"{title}, FGSM, 1 image", peers.fgsm(EPS), *one))
        rows.append(attack_race(f"{title}, FGSM, 8 images", peers.fgsm(EPS), model, images, labels))
        rows.append(attack_race(f"{title}, BIM-10, 1 image", peers.bim(EPS, 10, STEP), *one))
    return rows + tiny_calls(options)


def tiny_calls(options):
    model = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 4)).to(DEVICE).eval()
    rows = torch.rand(16, 20, device=DEVICE)
    batch = model, rows, model(rows).argmax(1)
    return [
        attack_race("Tiny MLP, FGSM", peers.fgsm(EPS), *batch, seconds=1),
        attack_race("Tiny MLP, BIM-10", peers.bim(EPS, 10, STEP), *batch, seconds=1),
    ]


def evaluation(options):
    model, images, labels = problem(MAIN["ResNet-50"], 64, options.photos)
    loader = loader_of(images, labels, 16)

    def ours():
        attack = advnoise.PGD(eps=EPS, steps=10, step_size=STEP)
        return advnoise.evaluate(model, loader, attack, topk=1).error[1]

    def theirs(attack, network):
        wrong = 0
        for batch, classes in loader:
            adversarial = attack(network, batch, classes)
            with torch.no_grad():
                wrong += (network(adversarial).argmax(1) != classes).sum().item()
        return wrong / len(images)

    attacks = with_torchattacks("PGD", eps=EPS, alpha=STEP, steps=10)
    contenders = {"advnoise": ours}
    contenders |= {who: partial(theirs, one, copy_for(who, model)) for who, one in attacks.items()}
    return [race("evaluate, PGD-10, ResNet-50", contenders, lambda error: f"{100 * error:.1f}")]


def loader_sizes(options):
    """The same evaluation from loaders of different batch sizes."""
    model, images, labels = labelled(small_cnn(), torch.rand(2048, 1, 28, 28, device=DEVICE))
    rate = partial(advnoise.evaluate, model, attack=advnoise.PGD(eps=0.002), topk=1)
    loaders = {size: loader_of(images, labels, size) for size in (1, 16, 512)}
    seconds = {
        size: min(timed(partial(rate, one))[1] for _ in range(3)) for size, one in loaders.items()
    }
    return [{"batch size": size, "seconds": f"{spent:.2f}"} for size, spent in seconds.items()]


def other_attacks(options):
    if not options.mnist:
        return []
    images, labels = mnist_test_set(options.mnist)
    torch.manual_seed(0)
    plain = small_cnn()
    train(
        plain, images[2000:], labels[2000:], lambda x, y, _: F.cross_entropy(plain(x), y), epochs=2
    )
    digits, few = (plain, images[:500], labels[:500]), (plain, images[:100], labels[:100])
    fewest = plain, images[:25], labels[:25]
    robust = trades_network(options.mnist), images[:100], labels[:100]
    return [
        attack_race("APGD-CE, L-inf 0.1", peers.apgd(0.1, 50), *digits),
        attack_race("APGD-DLR, L2 1.5", peers.apgd(1.5, 50, "l2", "dlr"), *digits),
        attack_race("APGD-CE, L1 10", peers.apgd_l1(10, 100), *robust),
        attack_race("APGD-T, L-inf 0.1", peers.apgd_targeted(0.1, 10), *digits),
        attack_race("Square, L-inf 0.15", peers.square(0.15, 200), *digits),
        attack_race("Square, L2 2.5", peers.square(2.5, 200, "l2"), *digits),
        attack_race("OnePixel, 5 pixels", peers.one_pixel(5, 10, 90), *few),
        attack_race("RayS", peers.labels_only("linf", 8, 1700), *fewest, norm="linf"),
        attack_race("CGBA", peers.labels_only("l2", 8, 1700), *fewest, norm="l2"),
        *(attack_race(f"DeepFool, {n}", peers.deepfool(n), *few, norm=n) for n in ("l2", "linf")),
        *(attack_race(f"FAB, {n}", peers.fab(n), *few, norm=n) for n in ("l2", "linf", "l1")),
        *(attack_race(f"FMN, {n}", peers.fmn(n), *few, norm=n) for n in ("l2", "linf", "l1")),
        attack_race("FMN, l2, TRADES network", peers.fmn("l2"), *robust, norm="l2"),
        attack_race("SigmaZero", peers.sigma_zero(300), *few, norm="l0"),
        attack_race("SigmaZero, TRADES network", peers.sigma_zero(300), *robust, norm="l0"),
        attack_race("C&W, 9 rounds", peers.carlini_wagner(200, 9, 1e-3), *few, norm="l2"),
        attack_race("C&W, 1 round", peers.carlini_wagner(1000, 1, 10), *few, norm="l2"),
        attack_race("Sparse-RS, 8 pixels", peers.sparse_rs(8, 400), *few),
    ]


SUITES = {
    "bim": main_networks,
    "architectures": other_networks,
    "small": small_calls,
    "evaluate": evaluation,
    "loaders": loader_sizes,
    "training": lambda options: [training_race(steps=7)],
    "attacks": other_attacks,
}

if __name__ == "__main__":
    parser = parser_for(__doc__, SUITES, "photos", "mnist")
    parser.add_argument("--without", action="append", default=[], help="a peer to leave out")
    arguments = parser.parse_args()
    LEFT_OUT.update(arguments.without)
    print(hardware())
    for suite in arguments.cases or SUITES:
        torch.manual_seed(0)
        show(SUITES[suite](arguments))
