"""Networks and defences to attack, each with images and labels that it was not trained on."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

import advnoise
from benchmarks.common import DEVICE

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
