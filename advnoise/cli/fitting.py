"""What ``universal`` and ``patch`` share: fit, save whatever happens, and say how it did."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

import advnoise
from advnoise._helpers.files import check_writable
from advnoise.cli.setup import Runtime
from advnoise.cli.signals import Interruption
from advnoise.universal.base import Universal

_UNSCORED = "It has no held-out score: the images or the budget were too few. --test gives one."


def check_outputs(run: Runtime, *paths: Path) -> None:
    for path in paths if run.writes else ():
        check_writable(path)
        if path.exists():
            raise FileExistsError(f"{path} exists already. Choose another --out.")


def shape(network: nn.Module, size: int | None) -> tuple[int, int, int] | None:
    return (advnoise.models.input_shape(network, size)[0], size, size) if size else None


def fit(
    run: Runtime,
    recipe: Universal,
    network: nn.Module,
    save: Callable[[Any], dict[str, Any]],
    images: Path | None,
    test: Path | None,
    labels: Path | None,
    size: int | None,
) -> None:
    """``save`` writes the noise or patch, and gives facts with a ``file`` or ``picture``."""
    fitting = run.loader(images, network, labels, size) if images else None
    testing = run.loader(test, network, None, size) if test else None

    def keep(change: Any) -> dict[str, Any]:
        facts = save(change) if run.writes else {}
        if run.writes and not run.as_json:
            print("Saved", " and ".join(facts[key] for key in ("file", "picture") if key in facts))
        return facts

    def show(facts: dict[str, Any], *lines: object) -> None:
        if run.writes:
            print(*([json.dumps(facts)] if run.as_json else lines), sep="\n\n")

    with Interruption() as interruption:
        try:
            found = recipe.run(run.restricted(network, fitting), fitting)
        except advnoise.FitInterrupted as interrupted:
            show(keep(interrupted.noise), "The fit was cut short. That is its best so far.")
            raise
        interruption.postpone()
        facts = keep(found.noise) | {"score": found.score and found.score._asdict()}
    lines: list[object] = [f"It {found.score}."] if found.score else []
    if testing is not None:
        network = run.restricted(network, testing)
        report = advnoise.evaluate(
            network, testing, found.noise, target=recipe.target, seed=recipe.seed
        )
        facts, lines = facts | report.summary(), [*lines, report]
    show(facts, *lines or [_UNSCORED])
