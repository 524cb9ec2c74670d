"""What the fast routes cost in strength, at an eps where about half of the images break.

    python -m benchmarks.precision --photos FOLDER --mnist FOLDER [CASE ...]

Without hardware for bfloat16, its products are computed in float32 and rounded, as such hardware
does. That shows their effect on the result, but nothing about their speed.
"""

import logging
from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import advnoise
from advnoise.backends.planning import has_bfloat16
from benchmarks.common import (
    DEVICE,
    hardware,
    loader_of,
    mnist_test_set,
    parser_for,
    photographs,
    show,
    trades_network,
)

PRODUCTS = ("convolution", "mm", "addmm", "bmm", "_scaled_dot_product")


class EmulatedBfloat16(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not func.__name__.startswith(PRODUCTS) or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs)
        wide = tree_map_only(torch.Tensor, lambda t: t.float(), (args, kwargs))
        result = func(*wide[0], **wide[1])
        if func.__name__.endswith("for_cpu.default"):  # attention keeps its sums in float32
            return result[0].bfloat16(), result[1]
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result)


def compare(name, model, images, labels, attack, direct=False):
    routes = {
        "float32": {"precision": None},
        "bfloat16": {"precision": torch.bfloat16},
    }
    row = {"": name, "images": len(images)}
    for route, choices in routes.items():
        emulated = route == "bfloat16" and not has_bfloat16(DEVICE)
        with advnoise.speed(**choices), EmulatedBfloat16() if emulated else nullcontext():
            called = (lambda *batch: attack(*batch)) if direct else attack
            report = advnoise.evaluate(model, loader_of(images, labels, 500), called, topk=1)
        row[route] = f"{100 * report.error[1]:.2f}"
    print(row, flush=True)
    return row


def on_photographs(name, eps):
    model, attack = advnoise.models.load(name, device=DEVICE), advnoise.BIM(eps=eps / 255)
    return compare(
        f"{name}, BIM-10 at {eps}/255", model, *photographs(options.photos, options.count), attack
    )


def on_digits(name, attack, count, direct=False):
    images, labels = (part[:count] for part in mnist_test_set(options.mnist))
    return compare(f"TRADES, {name}", trades_network(options.mnist), images, labels, attack, direct)


CASES = {
    "cnn": lambda: on_photographs("resnet18.tv_in1k", 0.1),
    "transformer": lambda: on_photographs("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 0.2),
    "trades": lambda: on_digits("BIM-10 at 0.38", advnoise.BIM(eps=0.38), 4000),
    "trades-call": lambda: on_digits(
        "the same as a direct call", advnoise.BIM(eps=0.38), 4000, True
    ),
    "trades-fmn": lambda: on_digits("FMN-50, L2 1.9", advnoise.FMN(eps=1.9, steps=50), 1000),
}

if __name__ == "__main__":
    parser = parser_for(__doc__, CASES, "photos", "mnist")
    parser.add_argument("--count", type=int, default=300, help="the number of photographs")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("advnoise").setLevel(logging.INFO)
    print(hardware())
    show([CASES[case]() for case in options.cases or CASES])
