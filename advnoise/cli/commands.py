"""The commands. Each imports the library only when it runs, so that ``--help`` is instant."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import advnoise
from advnoise._helpers.files import check_writable
from advnoise.cli import options as o
from advnoise.cli.signals import Interruption

app = Typer(
    help="Test image classifiers against adversarial attacks and universal noise.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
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


@app.command()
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
    labels: o.LabelFile = None,
    classes: o.Classes = None,
    size: o.Size = None,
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
        network = run.model(model, weights, classes)
        folder = advnoise.data.ImageFolder(images, network, labels=labels, size=size)
        network = run.restricted(network, folder)
        run.show(
            attack_folder(network, folder, chosen, out, pictures=pictures, batch_size=batch_size)
        )


@app.command()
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
    labels: o.LabelFile = None,
    classes: o.Classes = None,
    size: o.Size = None,
    seed: o.Seed = 0,
    batch_size: o.BatchSize = 32,
    device: o.Device = None,
    as_json: o.Json = False,
) -> None:
    """Fit one noise for all images and save it. Ctrl-C or SIGTERM saves the best so far."""
    from advnoise.cli import setup

    with setup.runtime(device, batch_size, as_json) as run:
        if _writes():
            check_writable(out)
            setup.check_new(out)
        network = run.model(model, weights, classes)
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


@app.command()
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
    labels: o.LabelFile = None,
    classes: o.Classes = None,
    size: o.Size = None,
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
        network = run.model(model, weights, classes)
        loader = run.loader(images, network, labels, size)
        network = run.restricted(network, loader)
        curve = eps if eps and len(eps) > 1 else None
        settings = setup.given(topk=topk, eps=curve, target=target, seed=seed)
        run.show(advnoise.evaluate(network, loader, threat, **settings))


@app.command()
def transfer(
    images: o.Images,
    model: Annotated[list[str], Option("--model", "-m", help=f"{o.MODEL_HELP} Repeat it.")],
    method: o.AttackName = None,
    fit: Annotated[Path | None, Option(help="Images to fit a universal noise on.")] = None,
    noise: Annotated[list[Path] | None, Option(help="A saved noise. Repeat it.")] = None,
    eps: o.Eps = None,
    norm: o.Norm = None,
    steps: o.Steps = None,
    step_size: o.StepSize = None,
    loss: o.Loss = None,
    target: o.Target = None,
    budget: o.Budget = None,
    topk: o.Topk = None,
    weights: Annotated[
        list[Path] | None, Option(help="One for each module:function, in order.")
    ] = None,
    labels: o.LabelFile = None,
    classes: o.Classes = None,
    size: o.Size = None,
    seed: o.Seed = 0,
    batch_size: o.BatchSize = 32,
    device: o.Device = None,
    as_json: o.Json = False,
) -> None:
    """Attack each network, and score the result on all of them."""
    from advnoise.cli import setup

    steering: dict[str, Any] = {"steps": steps, "step_size": step_size, "loss": loss}
    threat: Any
    if noise:
        setup.refuse(
            "with --noise", attack=method, fit=fit, eps=eps, norm=norm, budget=budget, **steering
        )
        threat = {str(path): setup.noise(path) for path in noise}
    elif fit:
        setup.refuse("with --fit", attack=method, **steering)
        threat = advnoise.UniversalNoise(**setup.given(eps=eps, norm=norm, budget=budget))
    else:
        setup.refuse("without --fit", budget=budget)
        threat = setup.attack(method, eps=eps, norm=norm, **steering)
    with setup.runtime(device, batch_size, as_json) as run:
        networks = run.models(model, weights or [], classes)
        first = next(iter(networks.values()))
        loader = run.loader(images, first, labels, size)
        fit_loader = fit and run.loader(fit, first, None, size)
        networks = {name: run.restricted(one, loader) for name, one in networks.items()}
        if isinstance(next(iter(networks.values())), advnoise.models.Restricted):
            setup.refuse("on ImageNet-A or -R: fit with 'universal', then give --noise", fit=fit)
        settings = setup.given(fit_loader=fit_loader, topk=topk, target=target, seed=seed)
        run.show(advnoise.transfer.matrix(networks, loader, threat, **settings))


@app.command()
def study(
    images: o.Images,
    out: Annotated[Path, Option(help="The study's folder. The same folder resumes it.")],
    model: Annotated[
        list[str] | None, Option("--model", "-m", help="By default, the paper's eight.")
    ] = None,
    sizes: Annotated[
        tuple[int, int, int] | None, Option(help="Images to fit, validate and test on.")
    ] = None,
    epochs: Annotated[int | None, Option(help="Passes over the fitting images.")] = None,
    starts: Annotated[int | None, Option(help="Runs from random noise.")] = None,
    eps: o.Eps = None,
    seed: o.Seed = 0,
    batch_size: o.BatchSize = 32,
    device: o.Device = None,
    as_json: o.Json = False,
) -> None:
    """Run the study of Karpenko and Ovchinnikov (2021): by default, at the paper's full size."""
    from advnoise.cli import setup

    with setup.runtime(device, batch_size, as_json) as run:
        if _writes():
            check_writable(out, folder=True)
        settings = setup.given(
            networks=model, sizes=sizes, epochs=epochs, starts=starts, eps=eps, seed=seed
        )
        settings |= {"batch_size": batch_size, "device": run.device, "workers": run.workers}
        run.show(advnoise.experiment.study(images, out, **settings))


def _writes() -> bool:
    """Rank 0 alone saves a noise or a study, so other nodes need not have the place."""
    from advnoise.data.ranks import rank

    return rank() == 0


def _check_picture(path: Path) -> None:
    from advnoise._helpers.extras import require

    check_writable(path)
    canvas = require("matplotlib.backend_bases", "The demo").FigureCanvasBase
    if path.suffix[1:].lower() not in canvas.get_supported_filetypes():
        raise ValueError(f"{path} does not end as a picture's name does. Use .png, .pdf or .svg.")
