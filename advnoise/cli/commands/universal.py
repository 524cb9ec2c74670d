"""``advnoise universal``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import advnoise
from advnoise.cli import options as o


def universal(
    model: o.Model,
    out: Annotated[Path, Option(help="A new safetensors file for the noise.")],
    images: o.FitImages = None,
    test: o.Test = None,
    eps: o.Eps = None,
    norm: o.Norm = None,
    budget: o.Budget = None,
    target: o.Target = None,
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
    """Fit one noise for all images and save it. Ctrl-C or SIGTERM saves the best so far."""
    from advnoise.cli import fitting, setup

    with setup.runtime(device, batch_size, as_json) as run:
        fitting.check_outputs(run, out)
        network = run.model(model, weights, classes, mean, std, prompt, size)
        settings = setup.given(eps=eps, norm=norm, budget=budget, target=target, seed=seed)
        recipe = advnoise.UniversalNoise(shape=fitting.shape(network, size), **settings)

        def save(noise: Any) -> dict[str, Any]:
            facts: dict[str, Any] = {"eps": recipe.radius, "norm": recipe.norm, "source": model}
            advnoise.io.save_noise(noise, out, **facts)
            return {"file": str(out)} | facts

        fitting.fit(run, recipe, network, save, images, test, labels, size)
