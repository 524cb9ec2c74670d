"""``advnoise evaluate``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import advnoise
from advnoise._helpers.files import check_writable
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
    patch: Annotated[Path | None, Option(help="A saved patch, in place of an attack.")] = None,
    out: Annotated[
        Path | None, Option(help="A folder for report.json. The same command resumes it.")
    ] = None,
    keep_images: Annotated[
        bool, Option("--keep-images", help="Also keep the attacked and clean images in --out.")
    ] = False,
    fail_under: o.FailUnder = None,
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
    """Rate a model: clean, under an attack (give --eps), or under a saved noise or patch."""
    from advnoise.auditing.gate import Gate, check_least
    from advnoise.cli import setup

    settings: dict[str, Any] = {"norm": norm, "steps": steps, "step_size": step_size, "loss": loss}
    settings["budget"] = budget
    threat: Any = None
    if noise:
        setup.refuse("with --noise", patch=patch, attack=method, eps=eps, **settings)
        threat = setup.noise(noise)
    elif patch:
        setup.refuse("with --patch", attack=method, eps=eps, **settings)
        threat = advnoise.io.load_patch(patch)
    elif method or eps:
        threat = setup.attack(method, eps=eps and max(eps), **settings)
    else:
        setup.refuse("without --eps", **settings)
    check_least(fail_under)
    if out:
        check_writable(out, folder=True)
    else:
        setup.refuse("without --out", keep_images=keep_images or None)
    with setup.runtime(device, batch_size, as_json) as run:
        network = run.model(model, weights, classes, mean, std, prompt, size)
        loader = run.loader(images, network, labels, size)
        network = run.restricted(network, loader)
        curve = eps if eps and len(eps) > 1 else None
        settings = setup.given(topk=topk, eps=curve, target=target, seed=seed, out=out)
        result = advnoise.evaluate(network, loader, threat, keep_images=keep_images, **settings)
        run.show(result)
    if fail_under is not None:
        report = result[max(result)] if isinstance(result, advnoise.Curve) else result
        run.enforce(Gate.of(report, fail_under))
