"""``advnoise patch``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import advnoise
from advnoise.cli import options as o


def patch(
    model: o.Model,
    out: Annotated[
        Path, Option(help="A new .png file, or a .safetensors one, which gets a PNG beside it.")
    ],
    patch_size: Annotated[int, Option(min=1, help="The patch's side, in pixels.")],
    images: o.FitImages = None,
    test: o.Test = None,
    target: Annotated[str | None, Option(help="The class to cause, by name or index.")] = None,
    budget: o.Budget = None,
    position: Annotated[
        tuple[int, int] | None,
        Option(metavar="ROW COLUMN", help="Its top left corner. By default, anywhere."),
    ] = None,
    rotation: Annotated[float, Option(help="The largest turn either way, in degrees.")] = 0,
    scale: Annotated[
        tuple[float, float], Option(metavar="LEAST MOST", help="Factors on its size.")
    ] = (1, 1),
    lighting: Annotated[float, Option(help="The largest change of brightness and contrast.")] = 0,
    weights: o.Weights = None,
    classes: o.Classes = None,
    mean: o.Mean = None,
    std: o.Std = None,
    prompt: o.Prompt = None,
    size: o.Size = None,
    labels: o.LabelFile = None,
    seed: o.Seed = 0,
    batch_size: o.BatchSize = 32,
    device: o.Device = None,
    as_json: o.Json = False,
) -> None:
    """Fit one patch for all images and save it. Ctrl-C or SIGTERM saves the best so far."""
    from advnoise.cli import fitting, setup
    from advnoise.io.patches import is_png

    placement = advnoise.Placement(
        position=position, rotation=rotation, scale=scale, lighting=lighting
    )
    with setup.runtime(device, batch_size, as_json) as run:
        files = {"file": out} | ({} if is_png(out) else {"picture": out.with_suffix(".png")})
        fitting.check_outputs(run, *files.values())
        network = run.model(model, weights, classes, mean, std, prompt, size)
        recipe = advnoise.UniversalPatch(
            size=patch_size,
            placement=placement,
            shape=fitting.shape(network, size),
            **setup.given(budget=budget, target=target, seed=seed),
        )

        def save(fitted: advnoise.Patch) -> dict[str, Any]:
            for path in files.values():
                advnoise.io.save_patch(fitted, path)
            return {name: str(path) for name, path in files.items()} | fitted.settings()

        fitting.fit(run, recipe, network, save, images, test, labels, size)
