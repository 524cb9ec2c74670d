"""What rows and provenance cost, and how long a large report takes to save and load.

    python -m benchmarks.reports [rows] [files] [memory]

Times are CPU seconds, which other jobs do not disturb. The weights are random.
"""

import tempfile
import time
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torchvision
from torch.utils.data import DataLoader, TensorDataset

import advnoise
from advnoise.data.source import Source
from advnoise.evaluation import provenance, rating, walking
from advnoise.evaluation.baseline import Baseline
from advnoise.evaluation.resuming import Run
from benchmarks.common import cifar_resnet18, hardware, parser_for, show, with_peak_memory

BOOKKEEPING = {
    provenance: ["of_model", "of_attack"],
    walking: ["image_fingerprints", "together", "with_columns", "contents"],
    walking.Walk: ["_gathered", "signed"],
    Source: ["__init__", "origins"],
    Baseline: ["rate", "distance"],
    rating: ["_attacked"],
    Run: ["__enter__", "begin", "check_answers", "recall", "store", "end", "finish"],
}
"""All that makes rows, provenance and stored parts, the counting that any report needs included."""


class Stopwatch:
    """Adds up the time in some functions, once however they nest."""

    seconds = depth = 0

    def timing(self, function):
        def timed(*args, **kwargs):
            start, self.depth = time.process_time(), self.depth + 1
            try:
                return function(*args, **kwargs)
            finally:
                self.depth -= 1
                self.seconds += 0 if self.depth else time.process_time() - start

        return timed


def cpu_seconds(work):
    start = time.process_time()
    return work(), time.process_time() - start


def labelled(model, count, side):
    images = torch.rand(count, 3, side, side)
    with torch.no_grad():
        labels = torch.cat([model(batch).argmax(1) for batch in images.split(32)])
    return DataLoader(TensorDataset(images, labels), 32)


def rows():
    networks = {
        "ResNet-18, 64 images of 224 pixels": (torchvision.models.resnet18(), 64, 224),
        "ResNet-18, 128 images of 32 pixels": (cifar_resnet18().cpu(), 128, 32),
    }
    for name, (model, count, side) in networks.items():
        loader = labelled(model.eval(), count, side)
        for attack in (None, advnoise.FGSM(eps=4 / 255), advnoise.PGD(eps=4 / 255, seed=0)):
            row = {"": name, "attack": attack.name if attack else "none"}
            for column, stored in (("rows", False), ("rows and out=", True)):
                watch = Stopwatch()
                with ExitStack() as stack:
                    out = stack.enter_context(tempfile.TemporaryDirectory()) if stored else None
                    for owner, functions in BOOKKEEPING.items():
                        for one in functions:
                            timed = watch.timing(getattr(owner, one))
                            stack.enter_context(patch.object(owner, one, timed))
                    call = partial(advnoise.evaluate, model, loader, attack, topk=1, out=out)
                    seconds = cpu_seconds(call)[1]
                row[column] = f"{100 * watch.seconds / seconds:.1f} % of {seconds:.1f} s"
            yield row


def files(count=1_000_000):
    model = torch.nn.Linear(8, 1000)
    loader = DataLoader(TensorDataset(torch.rand(1000, 8), torch.randint(1000, (1000,))), 250)
    small = advnoise.evaluate(model, loader, advnoise.PGD(eps=0.1))
    report, random = small.select(np.arange(count) % small.count), np.random.default_rng(0)
    report.per_image.update(
        index=np.arange(count),
        file=np.array([f"/data/val/n{n % 1000:08}/{n:08}.JPEG" for n in range(count)], object),
        distance=random.random(count),
        fingerprint=random.integers(-(2**52), 2**52, count),
    )
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "report.json")
        saving = cpu_seconds(partial(report.save, file))[1]
        loaded, loading = cpu_seconds(partial(advnoise.io.load_report, file))
        comparing = cpu_seconds(partial(advnoise.compare, {"saved": report, "loaded": loaded}))[1]
        seconds = {"save": saving, "load": loading, "compare": comparing}
        size = {"rows": f"{loaded.count:,}", "file": f"{file.stat().st_size / 1e6:.0f} MB"}
        yield size | {name: f"{value:.1f} s" for name, value in seconds.items()}


def memory():
    model = torch.nn.Sequential(torch.nn.AvgPool2d(8), torch.nn.Flatten(), torch.nn.Linear(48, 10))
    for batches in (20, 80, 320):
        stream = (torch.rand(64, 3, 32, 32) for _ in range(batches))
        with tempfile.TemporaryDirectory() as out:
            call = partial(advnoise.evaluate, model, stream, advnoise.FGSM(eps=0.1), topk=1)
            report, peak = with_peak_memory(partial(call, out=out, keep_images=True))
            kept = sum(file.stat().st_size for file in Path(out).rglob("*.safetensors")) / 1e6
        yield {"images": report.count, "kept": f"{kept:.0f} MB", "peak memory": f"{peak:.0f} MB"}


CASES = {"rows": rows, "files": files, "memory": memory}

if __name__ == "__main__":
    warnings.simplefilter("ignore", advnoise.AdvnoiseWarning)
    torch.manual_seed(0)
    print(hardware())
    for case in parser_for(__doc__, CASES).parse_args().cases or CASES:
        show([*CASES[case]()])
