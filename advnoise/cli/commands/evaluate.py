"""``advnoise evaluate``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import advnoise
from advnoise.cli import options as o


def evaluate(
    images: o.Images,
    model: o.Model,
    method: o.AttackName = None,
    eps: Annotated[
        list[float] | None,
        Option(parser=o.fraction, metavar="NUMBER", help="As in 8/255. Repeat it for a curve."),
    ] = None,
    noise: Annotated[Path | None, Option(help="A saved noise, in place of an attack.")] = None,
    norm: o.Norm = None,
    steps: o.Steps = None,
    budget: o.Queries = None,
    step_size: o.StepSize = None,
    loss: o.Loss = None,
    target: o.Target = None,
    topk: o.Topk = None,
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
    """Rate a model: clean, under an attack (give --eps), or under a saved noise."""
    from advnoise.cli import setup

    settings: dict[str, Any] = {"norm": norm, "steps": steps, "step_size": step_size, "loss": loss}
    settings["budget"] = budget
    threat: Any = None
    if noise is None and (method or eps):
        threat = setup.attack(method, eps=eps and max(eps), **settings)
    else:
        setup.refuse(
            "with --noise" if noise else "without --eps", attack=method, eps=eps, **settings
        )
        threat = noise and setup.noise(noise)
    with setup.runtime(device, batch_size, as_json) as run:
        network = run.model(model, weights, classes, mean, std, prompt, size)
        loader = run.loader(images, network, labels, size)
        network = run.restricted(network, loader)
        curve = eps if eps and len(eps) > 1 else None
        settings = setup.given(topk=topk, eps=curve, target=target, seed=seed)
        run.show(advnoise.evaluate(network, loader, threat, **settings))
