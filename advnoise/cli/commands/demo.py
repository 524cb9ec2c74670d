"""``advnoise demo``."""

from pathlib import Path
from typing import Annotated

from typer import Option

from advnoise._helpers.files import check_writable
from advnoise.cli import options as o


def demo(
    out: Annotated[Path, Option(help="Where the picture goes.")] = Path("advnoise-demo.png"),
    device: o.Device = None,
) -> None:
    """Attack a pretrained ResNet-18, fit a universal noise and print a transfer matrix."""
    from advnoise.cli import setup
    from advnoise.cli.demo import run_demo

    _check_picture(out)
    with setup.runtime(device, 8, as_json=False) as run:
        run_demo(out, run.device)


def _check_picture(path: Path) -> None:
    from advnoise._helpers.extras import require

    check_writable(path)
    canvas = require("matplotlib.backend_bases", "The demo").FigureCanvasBase
    if path.suffix[1:].lower() not in canvas.get_supported_filetypes():
        raise ValueError(f"{path} does not end as a picture's name does. Use .png, .pdf or .svg.")
