"""The page's pictures, as data URLs, so that it needs no other file."""

import base64
import io
from importlib.util import find_spec
from typing import Any, NamedTuple

from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from advnoise import plot
from advnoise.auditing.results import Audit
from advnoise.plot.images import stretched
from advnoise.threat.pixels import PixelSpace

_LONGEST_SIDE = 320  # pixels, which keep a page to a few megabytes


class Example(NamedTuple):
    row: dict[str, Any]
    original: str | None
    change: str | None
    attacked: str | None


def chart(found: Audit) -> str | None:
    """Accuracy against eps. Without matplotlib, the page has the table alone."""
    if find_spec("matplotlib") is None:
        return None
    from matplotlib import rc_context

    figure = plot.accuracy(found.curve)
    (ax,) = figure.axes
    ticks = [radius for radius in found.curve if not 0 < radius < found.attack.eps / 4]
    ax.set_xticks(ticks, [found.size(tick).split()[0] for tick in ticks])
    ax.set_ylabel("Right answers, %" if found.report.labelled else "Unchanged answers, %")
    if found.fail_under is not None:
        required = ax.axhline(100 * found.fail_under, color="0.3", linestyle=":", linewidth=1.2)
        ax.legend([required], ["Required"], frameon=False, fontsize=9)
    encoded = io.BytesIO()
    with rc_context({"svg.hashsalt": "advnoise"}):  # the same audit gives the same bytes
        figure.savefig(encoded, format="svg", metadata={"Date": None})
    return _url("svg+xml", encoded)


def examples(found: Audit) -> list[Example]:
    """Each example's row, with its pictures if it is a grey or RGB image."""
    if (report := found.examples) is None or not report.count:
        return []
    space, shown = found.attack.space, []
    pairs = zip(space.points(report.originals()), space.points(report.images()), strict=True)
    for place, (before, after) in enumerate(pairs):
        row = {name: column.tolist()[place] for name, column in report.per_image.items()}
        shown.append(
            Example(row, _image(before, space), noise(after - before), _image(after, space))
        )
    return shown


def noise(change: Tensor) -> str | None:
    # Smoothing would average it to grey.
    return _png(stretched(change), Image.Resampling.NEAREST)


def _image(points: Tensor, space: PixelSpace) -> str | None:
    if space.width == float("inf"):
        return noise(points)
    return _png(space.levels(points) / 255, Image.Resampling.LANCZOS)


def _png(pixels: Tensor, resampling: Image.Resampling) -> str | None:
    if pixels.ndim != 3 or len(pixels) not in (1, 3):
        return None
    picture, encoded = to_pil_image((255 * pixels.float().cpu()).round().byte()), io.BytesIO()
    if (factor := _LONGEST_SIDE // max(picture.size)) > 1:  # a browser would blur a small one
        picture = ImageOps.scale(picture, factor, Image.Resampling.NEAREST)
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), resampling)
    picture.save(encoded, "PNG")
    return _url("png", encoded)


def _url(kind: str, encoded: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
