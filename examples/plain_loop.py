"""Adversarial training in a plain loop, on scikit-image's faces and non-faces.

python examples/plain_loop.py
"""

import torch
from skimage.data import lfw_subset
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import advnoise

EPS = 0.06


def faces():
    """A training and a test loader. The first hundred of the 25 x 25 images are faces."""
    images = torch.from_numpy(lfw_subset()).float()[:, None]
    dataset = TensorDataset(images, (torch.arange(200) < 100).long())
    training, test = random_split(dataset, [140, 60], torch.Generator().manual_seed(0))
    return DataLoader(training, 20, shuffle=True), DataLoader(test, 60)


def network():
    return nn.Sequential(
        nn.Conv2d(1, 8, 5, stride=2), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(968, 2)
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    training, test = faces()
    model, attack = network(), advnoise.PGD(eps=EPS, steps=5)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(10):
        for images, labels in training:
            optimizer.zero_grad()
            advnoise.training.adversarial_loss(model, images, labels, attack).backward()
            optimizer.step()
    report = advnoise.evaluate(model, test, advnoise.WorstCase(eps=EPS))
    print(report)
