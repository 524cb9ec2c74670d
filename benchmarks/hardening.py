"""What the training pieces achieve: a small CNN trained on 8,000 MNIST digits, tested on 2,000.

python -m benchmarks.hardening --mnist FOLDER
"""

import warnings
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

import advnoise
from benchmarks.common import (
    DEVICE,
    hardware,
    loader_of,
    mnist_test_set,
    parser_for,
    show,
    small_cnn,
    timed,
    train,
)

EPS = 0.3


def plain_loss(network, images, labels, _):
    return F.cross_entropy(network(images), labels)


def adversarial_loss(network, images, labels, progress):
    # Starting at the full eps would leave a network this small guessing.
    attack = advnoise.PGD(eps=EPS * min(1, 3 * progress), steps=7)
    return advnoise.training.adversarial_loss(network, images, labels, attack)


def trained(loss, epochs, *first_layers):
    torch.manual_seed(0)
    network = nn.Sequential(*first_layers, small_cnn()).to(DEVICE)
    return timed(lambda: train(network, *training, partial(loss, network), epochs))


def against_worst_case(epochs):
    for name, loss in (("undefended", plain_loss), ("PGD-7 training", adversarial_loss)):
        network, seconds = trained(loss, epochs)
        report = advnoise.evaluate(network, test, advnoise.WorstCase(eps=EPS, seed=0), topk=1)
        yield {
            "": name,
            "training seconds": f"{seconds:.0f}",
            "clean accuracy": f"{100 - 100 * report.clean_error[1]:.1f}",
            "under WorstCase": f"{100 * report.robust_accuracy[1]:.1f}",
        }


def against_universal_noise(epochs):
    layer = advnoise.training.UniversalLayer((1, 28, 28), eps=EPS)
    for name, layers in (("undefended", []), ("UniversalLayer", [layer])):
        network, seconds = trained(plain_loss, epochs, *layers)
        noise = advnoise.universal_noise(
            network, loader_of(*training), eps=EPS, budget=8000, seed=0
        )
        report = advnoise.evaluate(network, test, noise, topk=1)
        yield {
            "": name,
            "seconds per epoch": f"{seconds / epochs:.2f}",
            "clean error": f"{100 * report.clean_error[1]:.1f}",
            "error under a fresh noise": f"{100 * report.error[1]:.1f}",
        }


if __name__ == "__main__":
    parser = parser_for(__doc__, (), "mnist")
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()
    warnings.simplefilter("once", advnoise.AdvnoiseWarning)
    digits, classes = mnist_test_set(options.mnist)
    training, test = (digits[2000:], classes[2000:]), loader_of(digits[:2000], classes[:2000], 500)
    print(hardware())
    trained(plain_loss, 1)  # warm-up
    show(list(against_universal_noise(options.epochs)))
    show(list(against_worst_case(options.epochs)))
