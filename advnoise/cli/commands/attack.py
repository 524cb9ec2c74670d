"""``advnoise attack``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import advnoise
from advnoise._helpers.files import check_writable
from advnoise.cli import options as o


def attack(
    images: o.Images,
    model: o.Model,
    out: Annotated[Path, Option(help="A new folder for the adversarial images.")],
    method: o.AttackName = None,
    eps: o.Eps = None,
    norm: o.Norm = None,
    steps: o.Steps = None,
    budget: o.Queries = None,
    step_size: o.StepSize = None,
    loss: o.Loss = None,
    target: o.Target = None,
    pictures: Annotated[int, Option(min=0, help="Three-panel pictures, of the first images.")] = 1,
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
    """Write adversarial PNG files, and rate the pixels as saved."""
    from advnoise.cli import setup
    from advnoise.export import attack_folder

    steering: dict[str, Any] = {"steps": steps, "step_size": step_size, "loss": loss}
    chosen = setup.attack(
        method, eps=eps, norm=norm, target=target, seed=seed, budget=budget, **steering
    )
    check_writable(out, folder=True)
    with setup.runtime(device, batch_size, as_json) as run:
        network = run.model(model, weights, classes, mean, std, prompt, size)
        folder = advnoise.data.ImageFolder(images, network, labels=labels, size=size)
        network = run.restricted(network, folder)
        run.show(
            attack_folder(network, folder, chosen, out, pictures=pictures, batch_size=batch_size)
        )
