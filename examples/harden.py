"""From a fine-tuned classifier, through its audit and hardening, to a comparison.

    python examples/harden.py TRAIN TEST --out hardening

Each folder holds a folder of images for each class. docs/hardening.md has the figures of a run.
"""

import argparse
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import advnoise

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(model, loader, epochs, rate, eps=0.0):
    """Plain training or, with an eps, training on the images that PGD makes."""
    steps = epochs * len(loader)
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    side = loader.dataset[0][0].shape[-1]
    augment = v2.Compose(
        [v2.RandomCrop(side, side // 8, padding_mode="reflect"), v2.RandomHorizontalFlip()]
    )
    model.train()
    for step, (images, labels) in enumerate(batch for _ in range(epochs) for batch in loader):
        images, labels = torch.stack([*map(augment, images)]).to(DEVICE), labels.to(DEVICE)
        if eps:
            # At the full eps from the start, the model would unlearn what it knows.
            radius = eps * min(3 * (step + 1) / steps, 1)
            attack = advnoise.PGD(eps=radius, steps=3, step_size=2 * radius / 3)
            loss = advnoise.training.adversarial_loss(model, images, labels, attack)
        else:
            loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def main(options):
    torch.manual_seed(0)
    classes = sorted(folder.name for folder in options.train.iterdir() if folder.is_dir())
    network = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=len(classes))
    mean, std = (network.pretrained_cfg[key] for key in ("mean", "std"))
    model = advnoise.models.Preprocessed(network, mean, std, class_names=classes).to(DEVICE)
    training, test = (
        advnoise.data.ImageFolder(folder, size=options.size, class_names=classes)
        for folder in (options.train, options.test)
    )
    training = DataLoader(training, 32, shuffle=True, drop_last=True)

    def audit(name):
        found = advnoise.audit(
            model, DataLoader(test, 64), eps=options.eps, name=name, out=options.out / name
        )
        save_file(network.state_dict(), options.out / f"{name}.safetensors")
        return found.curve[options.eps]

    train(model, training, options.epochs // 2, rate=3e-4)  # or load the classifier that you have
    before = audit("fine-tuned")
    train(model, training, options.epochs, rate=3e-4, eps=options.eps)
    after = audit("hardened")
    return advnoise.compare({"fine-tuned": before, "hardened": after})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--out", type=Path, default="hardening")
    parser.add_argument("--eps", type=float, default=2 / 255)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=10)
    print(main(parser.parse_args()))
