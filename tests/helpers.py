"""Small networks and data whose right answers are known."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


def small_network(classes=10, channels=3):
    return nn.Sequential(
        nn.Conv2d(channels, 8, 3, stride=2, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.Conv2d(8, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU6(inplace=True),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(128, classes),
    )


def smooth_images(count, side, channels=3):
    coarse = torch.rand(count, channels, 4, 4)
    return F.interpolate(coarse, side, mode="bilinear").mul(255).round() / 255


def small_problem(count=12, side=16, classes=10, seed=0):
    """A network with real BatchNorm statistics and varied predictions, which are the labels."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model, images = small_network(classes), smooth_images(count, side)
        calibration = smooth_images(64, side)
        for norm in (model[1], model[4]):
            norm.momentum = None
            norm.weight.uniform_(0.5, 1.5), norm.bias.normal_(0, 0.2)
        model(calibration)
        model.eval()
        model[-1].weight *= 5
        model[-1].bias -= model(calibration).mean(0)
        return model, images, model(images).argmax(1)


def linear_problem(classes=2, count=8, shape=(1, 6, 6), dtype=torch.float32):
    """A linear model, and images so near mid-grey that no attack meets the pixel bounds."""
    layer = nn.Linear(torch.Size(shape).numel(), classes, dtype=dtype)
    images = 0.5 + 0.1 * (torch.rand(count, *shape, dtype=dtype) - 0.5)
    with torch.no_grad():
        layer.bias.copy_(-0.5 * layer.weight.sum(1))
        model = nn.Sequential(nn.Flatten(), layer).eval()
        return model, images, model(images).argmax(1)


def loader_of(*tensors, batch_size=5, **options):
    return DataLoader(TensorDataset(*tensors), batch_size, **options)


def sizes(change, norm="linf"):
    if norm == "l0":
        return ((change != 0).any(1) if change.ndim >= 4 else change != 0).flatten(1).sum(1)
    order = {"linf": torch.inf, "l2": 2, "l1": 1}[norm]
    return change.double().flatten(1).norm(order, dim=1)


def error(model, images, labels):
    with torch.no_grad():
        return (model(images).argmax(1) != labels).float().mean().item()


def reference_bim(model, images, labels, eps, steps, step_size):
    """Kurakin's iteration as the paper writes it."""
    adversarial = images
    for _ in range(steps):
        adversarial = adversarial.detach().requires_grad_()
        loss = F.cross_entropy(model(adversarial), labels)
        (gradient,) = torch.autograd.grad(loss, adversarial)
        moved = adversarial + step_size * gradient.sign()
        adversarial = (images + (moved - images).clamp(-eps, eps)).clamp(0, 1)
    return adversarial.detach()


def agreement(first, second, tolerance=1e-5):
    """The share of pixels that are equal. Rounding flips the sign of a few tiny gradients."""
    return ((first - second).abs() < tolerance).float().mean().item()


class Wrapped(nn.Module):
    """A network with a function before it and one after it."""

    def __init__(self, network, before=lambda images: images, after=lambda logits: logits):
        super().__init__()
        self.network, self.before, self.after = network, before, after
        self.training = network.training

    def forward(self, images):
        return self.after(self.network(self.before(images)))


class Counting(Wrapped):
    """Counts the images in its passes with and without a gradient."""

    forward_only = with_gradient = 0

    def forward(self, images):
        self.with_gradient += len(images) * images.requires_grad
        self.forward_only += len(images) * (not images.requires_grad)
        return self.network(images)


def torchrun(*arguments):
    """Run a module in two real processes, on loopback."""
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command = [sys.executable, *launch, "-m", "--", *map(str, arguments)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.run(
        command,
        cwd=Path(__file__).parents[1],
        env=os.environ | loopback,
        capture_output=True,
        text=True,
        timeout=110,
    )
