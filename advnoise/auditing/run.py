"""The steps of an audit. Each is stored under ``work/``, so that it resumes."""

import math
import warnings
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from advnoise._helpers.files import check_writable, write_atomically
from advnoise._helpers.settings import check_count
from advnoise.attacks.base import Attack, as_attack
from advnoise.attacks.worst_case import WorstCase
from advnoise.auditing.gate import check_least
from advnoise.auditing.ladder import Ladder
from advnoise.auditing.noise import try_noise, with_failures_of
from advnoise.auditing.page import render
from advnoise.auditing.results import Audit
from advnoise.auditing.subsets import images_of
from advnoise.data import loaders
from advnoise.data.loaders import Loader
from advnoise.data.ranks import Ranks
from advnoise.engine.diagnostics import AdvnoiseWarning, warn
from advnoise.evaluation.evaluate import evaluate
from advnoise.evaluation.provenance import hashed
from advnoise.evaluation.report import Curve, Report
from advnoise.evaluation.resuming import REPORT
from advnoise.models.function import Model
from advnoise.threat.norms import NormName
from advnoise.threat.pixels import Bounds, Normalization

PAGE, _WORK = "report.html", "work"
_EXAMPLES = 6


def audit(
    model: Model,
    loader: Loader,
    attack: Attack | None = None,
    *,
    out: str | PathLike[str],
    eps: float | None = None,
    norm: NormName | None = None,
    budget: int | None = None,
    fail_under: float | None = None,
    name: str | None = None,
    command: str | None = None,
    bounds: Bounds | None = None,
    normalization: Normalization | None = None,
    seed: int | None = None,
    progress: bool | None = None,
    distributed: bool = True,
) -> Audit:
    """Attack a model, and write what was found as one page: ``report.html``, with ``report.json``.

    :doc:`/audit` says what is on the page, and what it costs.

    Args:
        model: Any module or function from images to logits.
        loader: As for :func:`evaluate`. It is read several times, and must give the same images.
        attack: An untargeted attack. By default, :class:`WorstCase`.
        out: The folder. The same call resumes there, and refuses to under another attack, model
            or data.
        eps: The bound that the verdict is about.
        norm: Its norm, by default ``"linf"``. Both replace the attack's own.
        budget: The image-gradients for the universal noise, as for :class:`UniversalNoise`.
            0 leaves it out.
        fail_under: The robust accuracy that the model must reach, as a fraction.
        name: What the page calls the model.
        command: What the page gives as the way to repeat the run. By default, this call.
        bounds, normalization, progress, distributed: As for :func:`evaluate`.
        seed: By default the attack's own, or else 0.

    Example:
        >>> found = advnoise.audit(model, loader, eps=0.1, budget=32, fail_under=0.5, out=folder)
        >>> found.robust_accuracy, found.passed, (folder / "report.html").exists()
        (0.0, False, True)
    """
    settings = {"eps": eps, "norm": norm, "bounds": bounds, "normalization": normalization}
    attack = _chosen(attack, settings, seed).for_models(model)
    check_count("budget", budget, least=0)
    check_least(fail_under)
    if isinstance(loader, Iterator):
        raise TypeError("An audit reads the images several times. Give a DataLoader or a list.")
    folder, ranks, ladder = Path(out), Ranks.of(distributed), Ladder(attack)
    ranks.attempt(lambda: check_folder(folder))
    work = folder / _WORK

    def climb(images: Loader, step: str, **more: Any) -> Curve:
        more |= {"topk": 1, "out": work / step, "progress": progress}
        return evaluate(model, images, ladder, eps=ladder.radii(), **more)

    def pictured(failures: Report) -> Report:
        """Attacking a few again costs less than keeping a megabyte of every image."""
        weakest = failures.select(slice(2 * _EXAMPLES))  # a random start may miss some this time
        step = f"examples-{hashed(weakest.per_image['fingerprint'].tolist())[:8]}"
        again = climb(images_of(weakest, loader), step, keep_images=True, distributed=False)
        return again[attack.eps].failures().select(slice(_EXAMPLES))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AdvnoiseWarning)  # those that bear on the verdict follow
        curve = climb(loader, "curve", distributed=distributed)
        verdict = curve[attack.eps]
        trial = try_noise(model, loader, attack, verdict, budget, work, ranks, progress)
        failures = verdict.failures()
        examples = ranks.on_rank_0(lambda: pictured(failures)) if failures.count else None
    if not isinstance(trial, str):
        curve = Curve({**curve, attack.eps: with_failures_of(trial, verdict)})

    found = Audit(
        name=name or verdict.provenance["model"]["name"],
        attack=attack,
        curve=curve,
        examples=examples,
        universal=trial,
        available=loaders.length(getattr(loader, "dataset", ())) or verdict.count,
        fail_under=fail_under,
        command=command or _call(attack, out, budget=budget, fail_under=fail_under),
    )
    ranks.on_rank_0(lambda: _write(found, folder))
    for note in verdict.warnings:
        warn(note, model)
    return found


def check_folder(folder: Path) -> None:
    check_writable(folder, folder=True)
    taken = any((folder / name).exists() for name in (PAGE, REPORT))
    if taken and not (folder / _WORK).is_dir():
        raise FileExistsError(
            f"{folder} holds a report, and no audit to resume. Choose a new folder, so that "
            "nothing is lost."
        )


def _chosen(attack: Attack | None, settings: dict[str, Any], seed: int | None) -> Attack:
    if attack is None:
        if settings["eps"] is None:
            raise ValueError("An audit needs a bound, such as eps=4/255.")
        attack = WorstCase(**{name: one for name, one in settings.items() if one is not None})
    attack = as_attack(attack, seed=seed, **settings)
    if not 0 < attack.eps < math.inf:
        raise ValueError(f"An audit needs a finite eps above zero, not {attack.eps}.")
    if attack.target is not None or attack.k != 1:
        raise ValueError("An audit counts any wrong answer as a failure. Leave out target and k.")
    return as_attack(attack, seed=attack.seed or 0)


def _call(attack: Attack, out: str | PathLike[str], **settings: Any) -> str:
    given = "".join(f", {name}={one!r}" for name, one in settings.items() if one is not None)
    return f"advnoise.audit(model, loader, advnoise.{attack!r}, out={str(out)!r}{given})"


def _write(found: Audit, folder: Path) -> None:
    found.save(folder / REPORT)
    write_atomically(folder / PAGE, render(found).encode(errors="backslashreplace"))
