"""How well attacks on ResNet-18 at 16/255 carry over to three networks that they never see.

    python -m benchmarks.transfer --fit FOLDER --test FOLDER [CASE ...]

The test folder's labels.csv has a target for each file. Parts are compared on the other folder.
"""

import csv
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, default_collate

import advnoise
from advnoise import transfer
from advnoise.backends.backend import Backend
from advnoise.threat.losses import margin
from benchmarks.common import DEVICE, hardware, parser_for, photographs, show

EPS, BATCH_SIZE = 16 / 255, 16
SOURCE = "resnet18.tv_in1k"
OTHERS = {
    "ResNet-50": "resnet50.a1_in1k",
    "ViT-Ti": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "ViT-B": "google/vit-base-patch16-224",
}
# As in TransferAttack. It weighs its copies by cross-entropy itself, where "ce" weighs all alike.
BSR = advnoise.BIM(
    eps=EPS,
    step_size=EPS / 10,
    loss=partial(F.cross_entropy, reduction="none"),
    input_transform=transfer.BlockShuffle(),
    draws=20,
    gradient_transforms=[advnoise.Momentum()],
)


@cache
def network(name):
    return advnoise.models.load(name, device=DEVICE)


def leads(images, classes):
    """How far each image's class is ahead of all others, in logits: shape (networks, N)."""
    found = []
    for name in OTHERS.values():
        with Backend.borrow(network(name)) as backend:
            backend.expect(images)
            found.append(-margin(backend.logits(images), classes))
    return torch.stack(found)


def attacked(attack, images, labels, seed, targets=None):
    torch.manual_seed(seed)
    batches = torch.arange(len(images)).split(BATCH_SIZE)
    run = partial(attack, network(SOURCE))
    return torch.cat(
        [run(images[b], labels[b], target=None if targets is None else targets[b]) for b in batches]
    )


def row(name, runs):
    """The share of images on which the class leads, and in brackets its mean lead."""
    found = torch.cat(runs, 1)
    cells = (f"{100 * (one > 0).float().mean():.1f} ({one.mean():.1f})" for one in found)
    return {"attack": name, **dict(zip(OTHERS, cells, strict=True))}


def over_seeds(name, attack, images, labels, targets=None):
    runs = []
    for seed in options.seeds:
        adversarial = attacked(attack, images, labels, seed, targets)
        runs.append(leads(adversarial, labels if targets is None else targets))
        print(f"seed {seed}:", *row(name, runs[-1:]).values(), sep="  ", flush=True)
    return row(name, runs)


def untargeted():
    images, labels = photographs(options.test, options.count)
    return [
        row("none", [leads(images, labels)]),
        over_seeds("BSR", BSR, images, labels),
        over_seeds("transfer.attack", transfer.attack(eps=EPS), images, labels),
    ]


def targeted():
    images, labels = photographs(options.test, options.count)
    with open(Path(options.test) / "labels.csv", newline="") as file:
        by_name = {line["file"]: int(line["target"]) for line in csv.DictReader(file)}
    paths = advnoise.data.ImageFolder(options.test).paths[: len(images)]
    targets = torch.tensor([by_name[path.name] for path in paths], device=DEVICE)
    return [over_seeds("transfer.attack, hits", transfer.attack(eps=EPS), images, labels, targets)]


@dataclass(frozen=True, kw_only=True)
class FromNoise(advnoise.BIM):
    """The loop, started from one noise for all images."""

    noise: torch.Tensor

    def start(self, search):
        return search.threat.project(search.threat.origin + self.noise)


def parts(budget=20):
    folder, count = advnoise.data.ImageFolder(options.fit, size=224), options.count
    chosen = range(0, len(folder), len(folder) // count)[:count]
    images, labels = (part.to(DEVICE) for part in default_collate([folder[i] for i in chosen]))
    rest = DataLoader(Subset(folder, [i for i in range(len(folder)) if i not in chosen]), 32)
    noise = advnoise.universal_noise(network(SOURCE), rest, eps=EPS, budget=400, seed=0)
    whole = transfer.attack(eps=EPS, budget=budget).as_bim(photographs=True, classes=1000)
    (fade, zoom), (blur, momentum) = whole.input_transform, whole.gradient_transforms
    variants = {
        "all parts": {},
        "no zoom": {"input_transform": fade},
        "no fade": {"input_transform": zoom},
        "no soft ReLU": {"soft_relu": None},
        "logit loss": {"loss": "logit"},
        "no blur": {"gradient_transforms": [momentum]},
        "no momentum": {"gradient_transforms": [blur]},
    }
    attacks = {name: replace(whole, **changes) for name, changes in variants.items()}
    attacks["from universal noise"] = FromNoise(**vars(whole), noise=noise)
    return [over_seeds(name, attack, images, labels) for name, attack in attacks.items()]


CASES = {"untargeted": untargeted, "targeted": targeted, "parts": parts}

if __name__ == "__main__":
    parser = parser_for(__doc__, CASES)
    parser.add_argument("--fit", required=True, help="labelled images to compare the parts on")
    parser.add_argument("--test", required=True, help="other labelled images to score on")
    parser.add_argument("--count", type=int, default=48, help="the number of images")
    parser.add_argument("--seeds", type=lambda text: [*map(int, text.split(","))], default=[0, 1])
    options = parser.parse_args()
    print(hardware())
    for case in options.cases or CASES:
        show(CASES[case]())
