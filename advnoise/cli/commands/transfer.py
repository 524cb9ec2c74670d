"""``advnoise transfer``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import advnoise
from advnoise.cli import options as o


def transfer(
    images: o.Images,
    model: Annotated[list[str], Option("--model", "-m", help=f"{o.MODEL_HELP} Repeat it.")],
    method: o.AttackName = None,
    fit: Annotated[Path | None, Option(help="Images to fit a universal noise on.")] = None,
    noise: Annotated[list[Path] | None, Option(help="A saved noise. Repeat it.")] = None,
    patch: Annotated[list[Path] | None, Option(help="A saved patch. Repeat it.")] = None,
    eps: o.Eps = None,
    norm: o.Norm = None,
    steps: o.Steps = None,
    step_size: o.StepSize = None,
    loss: o.Loss = None,
    target: o.Target = None,
    budget: Annotated[
        int | None, Option(help="Image-gradients for each noise, or an attack's for each image.")
    ] = None,
    topk: o.Topk = None,
    weights: Annotated[
        list[Path] | None,
        Option(help="One for each function, or one for each model with - for none, in order."),
    ] = None,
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
    """Attack each network, and score the result on all of them."""
    from advnoise.cli import setup

    steering: dict[str, Any] = {"steps": steps, "step_size": step_size, "loss": loss}
    threat: Any
    if noise or patch:
        reason = "with --noise" if noise else "with --patch"
        setup.refuse(reason, attack=method, fit=fit, eps=eps, norm=norm, budget=budget, **steering)
        threat = {str(path): setup.noise(path) for path in noise or ()}
        threat |= {str(path): advnoise.io.load_patch(path) for path in patch or ()}
    elif fit:
        setup.refuse("with --fit", attack=method, **steering)
        threat = advnoise.UniversalNoise(**setup.given(eps=eps, norm=norm, budget=budget))
    else:
        threat = setup.attack(method, eps=eps, norm=norm, budget=budget, **steering)
    with setup.runtime(device, batch_size, as_json) as run:
        networks = run.models(model, weights or [], classes, mean, std, prompt, size)
        first = next(iter(networks.values()))
        loader = run.loader(images, first, labels, size)
        fit_loader = fit and run.loader(fit, first, None, size)
        networks = {name: run.restricted(one, loader) for name, one in networks.items()}
        if isinstance(next(iter(networks.values())), advnoise.models.Restricted):
            setup.refuse("on ImageNet-A or -R: fit with 'universal', then give --noise", fit=fit)
        settings = setup.given(fit_loader=fit_loader, topk=topk, target=target, seed=seed)
        run.show(advnoise.transfer.matrix(networks, loader, threat, **settings))
