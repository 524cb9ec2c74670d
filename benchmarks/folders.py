"""From a folder to a report, by the command and from Python, on one and ten copies of the folder.

    python -m benchmarks.folders --photos FOLDER

The network is tiny, so that reading files and the library's own work are not hidden behind it.
"""

import contextlib
import io
import tempfile
import warnings
from functools import partial
from pathlib import Path

from torch import nn
from torch.utils.data import DataLoader

import advnoise
from advnoise.cli.commands import app
from benchmarks.common import DEVICE, hardware, parser_for, show, timed, with_peak_memory


def network():
    layers = nn.Conv2d(3, 8, 8, stride=8), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return advnoise.models.Preprocessed(nn.Sequential(*layers, nn.Linear(32, 1000)), size=224)


def from_python(folder):
    model = network().to(DEVICE)
    advnoise.evaluate(model, DataLoader(advnoise.data.ImageFolder(folder, model), 32))


def by_command(folder):
    with contextlib.redirect_stdout(io.StringIO()):
        app(["evaluate", folder, "-m", "benchmarks.folders:network"], standalone_mode=False)


def measure(paths, copies):
    with tempfile.TemporaryDirectory() as folder:
        for index, path in enumerate(paths * copies):
            Path(folder, f"{index}{path.suffix}").symlink_to(path.resolve())
        row = {"images": len(paths) * copies}
        for name, call in (("Python", from_python), ("command", by_command)):
            (_, seconds), memory = with_peak_memory(partial(timed, partial(call, folder)))
            row[name] = f"{1000 * seconds / row['images']:.2f} ms, {memory:.0f} MB"
        return row


if __name__ == "__main__":
    parser = parser_for(__doc__, (), "photos")
    paths = advnoise.data.ImageFolder(parser.parse_args().photos).paths
    warnings.simplefilter("once", advnoise.AdvnoiseWarning)
    print(hardware())
    measure(paths[:64], 1)  # warm-up
    show([measure(paths, 1), measure(paths, 10)])
