"""``advnoise study``."""

from pathlib import Path
from typing import Annotated

from typer import Option

import advnoise
from advnoise._helpers.files import check_writable
from advnoise.cli import options as o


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
        if run.writes:
            check_writable(out, folder=True)
        settings = setup.given(
            networks=model, sizes=sizes, epochs=epochs, starts=starts, eps=eps, seed=seed
        )
        settings |= {"batch_size": batch_size, "device": run.device, "workers": run.workers}
        run.show(advnoise.experiment.study(images, out, **settings))
