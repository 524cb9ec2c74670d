"""Timing, data and tables for all benchmarks."""

import argparse
import ctypes
import gc
import gzip
import re
import sys
import time
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from tabulate import tabulate
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import advnoise

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


FOLDERS = {
    "photos": "labelled ImageNet-class photographs",
    "fit": "other labelled ImageNet-class images, to fit on",
    "mnist": "the MNIST test files and the TRADES weights",
    "verified": "alpha-beta-CROWN's small networks, and 200 CIFAR-10 images",
}


def parser_for(description, cases, *folders):
    """The arguments that scripts share: the cases to run, and folders of data."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    if cases:
        parser.add_argument("cases", nargs="*", help=", ".join(cases))
    for folder in folders:
        parser.add_argument(f"--{folder}", help=FOLDERS[folder], required=not cases)
    return parser


def timed(work):
    """The result of a call and its seconds."""
    torch.get_device_module(DEVICE).synchronize()
    start = time.perf_counter()
    result = work()
    torch.get_device_module(DEVICE).synchronize()
    return result, time.perf_counter() - start


def with_peak_memory(work):
    """The result of a call, and how many MB above the start its memory peaked (Linux or CUDA)."""
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return work(), (torch.cuda.max_memory_allocated() - before) / 1e6
    if sys.platform != "linux":
        return work(), float("nan")

    def status(key):
        return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3

    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    return work(), status("VmHWM") - before


def hardware():
    name = (
        torch.cuda.get_device_name()
        if DEVICE.type == "cuda"
        else f"CPU, {torch.get_num_threads()} threads"
    )
    return f"{name}, torch {torch.__version__}"


def show(rows):
    print("\n" + tabulate(rows, "keys", "github", disable_numparse=True) + "\n", flush=True)


def photographs(folder, count=None):
    """A folder's centre crops and their ImageNet labels, in memory."""
    folder = advnoise.data.ImageFolder(folder, size=224)
    return [part.to(DEVICE) for part in next(iter(DataLoader(folder, count or len(folder))))]


def loader_of(images, labels, batch_size=32):
    return DataLoader(TensorDataset(images, labels), batch_size)


def mnist_test_set(folder):
    def read(name, header):
        content = gzip.decompress((Path(folder) / f"t10k-{name}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header).copy()).to(DEVICE)

    return read("images-idx3", 16).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()


def trades_network(folder):
    """The MNIST network of Zhang et al. (2019), from its weights in safetensors form."""
    features, head = OrderedDict(), OrderedDict()
    for index, channels in enumerate([(1, 32), (32, 32), (32, 64), (64, 64)], 1):
        features[f"conv{index}"], features[f"relu{index}"] = nn.Conv2d(*channels, 3), nn.ReLU()
        if index % 2 == 0:
            features[f"pool{index}"] = nn.MaxPool2d(2)
    head.update(fc1=nn.Linear(1024, 200), relu1=nn.ReLU(), fc2=nn.Linear(200, 200), relu2=nn.ReLU())
    head.update(fc3=nn.Linear(200, 10))
    parts = {
        "feature_extractor": nn.Sequential(features),
        "flatten": nn.Flatten(),
        "classifier": nn.Sequential(head),
    }
    network = nn.Sequential(OrderedDict(parts))
    network.load_state_dict(load_file(Path(folder) / "trades-smallcnn.safetensors"))
    return network.to(DEVICE).eval()


def cifar_resnet18():
    from torchvision.models import resnet18

    network = resnet18(num_classes=10)
    network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return network


def small_cnn(channels=1, classes=10, side=28, width=16):
    return nn.Sequential(
        *(nn.Conv2d(channels, width, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(width, 2 * width, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(
            nn.Flatten(),
            nn.Linear(2 * width * (side // 4) ** 2, 128),
            nn.ReLU(),
            nn.Linear(128, classes),
        ),
    ).to(DEVICE)


def train(network, images, labels, loss_of, epochs, rate=3e-3, batch_size=50):
    """A plain loop. ``loss_of`` gets a batch and the share of the run that has passed."""
    batches = DataLoader(TensorDataset(images, labels), batch_size, shuffle=True)
    steps = epochs * len(batches)
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    network.train()
    for step, batch in enumerate(batch for _ in range(epochs) for batch in batches):
        optimizer.zero_grad()
        loss_of(*batch, step / steps).backward()
        optimizer.step()
        schedule.step()
    return network.eval()
