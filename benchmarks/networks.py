"""Networks and defences to attack, each with images and labels that it was not trained on."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from timm.models import VisionTransformer
from torch import nn
from torch.nn import functional as F

import advnoise
from benchmarks.common import DEVICE, train

# Test digits that an exact solver breaks at L-infinity 0.3, and that gradient attacks mostly miss.
HARD_DIGITS = {
    "mnist-tiny": [333, 1028, 1406, 3343, 4432, 4633, 4974, 7027, 8847, 9751],
    "mnist-cnn-a": [273, 2113, 2745, 3343, 4311, 4868, 7799, 8258, 8578, 9697],
}
_CIFAR_MEAN, _CIFAR_STD = (125.3, 123.0, 113.9), (63.0, 62.1, 66.7)


def verified_network(folder, name):
    """One of alpha-beta-CROWN's networks of two convolutions, from its weights as safetensors."""
    weights = load_file(Path(folder) / f"{name}.safetensors")
    layers = []
    for weight in (weights[key] for key in sorted(weights) if key.endswith("weight")):
        outputs, inputs, *kernel = weight.shape
        if kernel:
            layers += [nn.Conv2d(inputs, outputs, kernel, 2, (kernel[0] - 1) // 2), nn.ReLU()]
        else:
            layers += [nn.Flatten()] * (len(layers) == 4) + [nn.Linear(inputs, outputs), nn.ReLU()]
    network = nn.Sequential(*layers[:-1])
    network.load_state_dict(weights)
    if name.startswith("cifar"):
        mean, std = (torch.tensor(values) / 255 for values in (_CIFAR_MEAN, _CIFAR_STD))
        network = advnoise.models.Preprocessed(network, mean, std)
    return network.to(DEVICE).eval()


def cifar_images(folder):
    tensors = load_file(Path(folder) / "cifar-200.safetensors", str(DEVICE))
    return tensors["images"] / 255, tensors["labels"].long()


def trained(network, images, labels, eps=0, norm="linf", epochs=4):
    """Trained on all but the first 2,000 images: adversarially, if there is an eps."""

    def loss(batch, classes, progress):
        if not eps:
            return F.cross_entropy(network(batch), classes)
        attack = advnoise.PGD(eps=eps * min(1, 2 * progress), norm=norm, steps=3)
        return advnoise.training.adversarial_loss(network, batch, classes, attack)

    return train(network, images[2000:], labels[2000:], loss, epochs)


def tinted(digits):
    """Digits of 16 pixels, in random colours over textured backgrounds."""
    strokes = F.interpolate(digits, 16, mode="area")
    backgrounds = F.interpolate(
        torch.rand(len(digits), 3, 3, 3, device=DEVICE), 16, mode="bilinear"
    )
    tints = torch.rand(len(digits), 3, 1, 1, device=DEVICE)
    return torch.lerp(0.5 * backgrounds, 0.6 + 0.4 * tints, strokes)


def small_transformer():
    """For digits. It has no ReLU."""
    sizes = {"img_size": 28, "patch_size": 7, "embed_dim": 48, "depth": 2, "num_heads": 3}
    return VisionTransformer(in_chans=1, num_classes=10, mlp_ratio=2, **sizes).to(DEVICE)
