"""``advnoise universal``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import advnoise
from advnoise._helpers.files import check_writable
from advnoise.cli import options as o
from advnoise.cli.signals import Interruption


def universal(
    model: o.Model,
    out: Annotated[Path, Option(help="A new safetensors file for the noise.")],
    images: Annotated[Path | None, Argument(help="The fitting images. None: data-free.")] = None,
    test: Annotated[Path | None, Option(help="Other images, to rate the noise on.")] = None,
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
    from advnoise.cli import setup

    with setup.runtime(device, batch_size, as_json) as run:
        if run.writes:
            check_writable(out)
            setup.check_new(out)
        network = run.model(model, weights, classes, mean, std, prompt, size)
        shape = size and (advnoise.models.input_shape(network)[0], size, size)
        recipe = advnoise.UniversalNoise(
            **setup.given(eps=eps, norm=norm, budget=budget, target=target, seed=seed, shape=shape)
        )
        fitting = run.loader(images, network, labels, size) if images else None
        testing = run.loader(test, network, None, size) if test else None
        with Interruption() as interruption:
            try:
                noise = recipe.fit(run.restricted(network, fitting), fitting)
            except advnoise.FitInterrupted as interrupted:
                run.save(interrupted.noise, out, recipe, model)
                raise
            interruption.postpone()
            run.save(noise, out, recipe, model, announce=testing is None)
        if testing is not None:
            network = run.restricted(network, testing)
            run.show(advnoise.evaluate(network, testing, noise, target=recipe.target))
