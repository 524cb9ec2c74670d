"""``advnoise audit``."""

import random
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import advnoise
from advnoise.cli import options as o

_LIMIT = 1000  # ours: a 95 % interval then reaches at most 3.1 points either way


def audit(
    images: o.Images,
    model: o.Model,
    eps: o.Eps,
    out: Annotated[Path, Option(help="The folder for report.html. The same command resumes it.")],
    fail_under: o.FailUnder = None,
    limit: Annotated[
        int, Option(min=0, help="Of a larger folder, a random sample of so many. 0 for all.")
    ] = _LIMIT,
    norm: o.Norm = None,
    method: Annotated[
        o.Method,
        Option("--attack", "-a", case_sensitive=False, help="A weaker one is in doubt."),
    ] = o.Method["WorstCase"],
    budget: Annotated[
        int | None, Option(min=0, help="Image-gradients for the universal noise. 0 for none.")
    ] = None,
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
    """Write one HTML page on how robust a model is, with report.json beside it."""
    from advnoise.auditing.gate import check_least
    from advnoise.auditing.run import PAGE, check_folder
    from advnoise.cli import setup
    from advnoise.data import loaders

    attack = setup.attack(method, eps=eps, norm=norm, seed=seed)
    settings: dict[str, Any] = {
        "budget": budget,
        "fail_under": fail_under,
        "name": f"{model} ({weights.name})" if weights else model,
        "command": shlex.join(["advnoise", *sys.argv[1:]]),
    }
    check_least(fail_under)
    check_folder(out)
    with setup.runtime(device, batch_size, as_json) as run:
        network = run.model(model, weights, classes, mean, std, prompt, size)
        loader: Any = run.loader(images, network, labels, size)
        network, count = run.restricted(network, loader), len(loader.dataset)
        if 0 < limit < count:
            run.tell(f"Auditing a random {limit} of the {count} images. --limit 0 takes all.")
            sample = random.Random(seed).sample(range(count), limit)
            loader = loaders.rebuilt(loader, sorted(sample))
        found = advnoise.audit(network, loader, attack, out=out, **settings)
        run.show(found)
        run.tell(f"The page is {out / PAGE}")
    run.enforce(found.gate)
