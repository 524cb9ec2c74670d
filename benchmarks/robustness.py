"""WorstCase beside AutoAttack: images left standing, and seconds.

    python -m benchmarks.robustness --mnist FOLDER [--count 500] [CASE ...]

The colour network is trained here, adversarially, on tinted digits over textured backgrounds.
"""

import argparse
import warnings

import torch
from pyautoattack import AutoAttack
from torch.nn import functional as F

import advnoise
from benchmarks.common import (
    DEVICE,
    hardware,
    mnist_test_set,
    show,
    small_cnn,
    timed,
    trades_network,
    train,
)


def colour_problem(folder, norm, eps):
    digits, labels = mnist_test_set(folder)
    strokes = F.interpolate(digits, 16, mode="area")
    backgrounds = F.interpolate(
        torch.rand(len(digits), 3, 3, 3, device=DEVICE), 16, mode="bilinear"
    )
    tints = torch.rand(len(digits), 3, 1, 1, device=DEVICE)
    images = torch.lerp(0.5 * backgrounds, 0.6 + 0.4 * tints, strokes)
    network = small_cnn(channels=3, side=16)

    def loss(batch, classes, progress):
        attack = advnoise.PGD(eps=eps * min(1, 2 * progress), norm=norm, steps=3)
        return advnoise.training.adversarial_loss(network, batch, classes, attack)

    return train(network, images[2000:], labels[2000:], loss, epochs=4), images, labels


def compare(name, network, images, labels, norm, eps, alone):
    def standing(adversarial):
        with torch.no_grad():
            return (network(adversarial).argmax(1) == labels) & (
                network(images).argmax(1) == labels
            )

    row = {"": name, "images": len(images), "clean": int(standing(images).sum())}
    parts = zip(images.split(500), labels.split(500), strict=True)
    ours, seconds = timed(
        lambda: torch.cat(
            [advnoise.worst_case(network, *part, eps=eps, norm=norm, seed=0) for part in parts]
        )
    )
    row["WorstCase"] = f"{standing(ours).sum()} in {seconds:.0f} s"
    print(row, flush=True)
    if not alone:
        peer = AutoAttack(network, norm=norm.capitalize(), eps=eps, seed=0, device=DEVICE)
        (theirs, _), peer_seconds = timed(lambda: peer.run_standard_evaluation(images, labels))
        row["AutoAttack"] = f"{standing(theirs).sum()} in {peer_seconds:.0f} s"
        row["speed-up"] = f"{peer_seconds / seconds:.1f}"
    return row


CASES = {"trades": ("linf", 0.3), "colour": ("linf", 0.06), "colour-l2": ("l2", 0.8)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument(
        "--mnist", required=True, help="the MNIST test files and the TRADES weights"
    )
    parser.add_argument("--count", type=int, default=500, help="the first so many digits")
    parser.add_argument("--alone", action="store_true", help="leave AutoAttack out")
    options = parser.parse_args()
    warnings.simplefilter("once", advnoise.AdvnoiseWarning)
    print(hardware())
    for case in options.cases or CASES:
        torch.manual_seed(0)
        norm, eps = CASES[case]
        if case == "trades":
            network, (images, labels) = trades_network(options.mnist), mnist_test_set(options.mnist)
        else:
            network, images, labels = colour_problem(options.mnist, norm, eps)
        first = slice(options.count)
        batch = images[first], labels[first]
        show([compare(f"{case}, {norm} {eps}", network, *batch, norm, eps, options.alone)])
