"""The audit's universal noise: fitted on half of the images, and rated on the other half."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from advnoise import io
from advnoise._helpers.state import seeded
from advnoise.attacks.base import Attack
from advnoise.auditing.subsets import images_of
from advnoise.backends.network import NoGradientError
from advnoise.data.loaders import Loader
from advnoise.data.ranks import Ranks
from advnoise.evaluation.evaluate import evaluate
from advnoise.evaluation.provenance import hashed
from advnoise.evaluation.report import Report
from advnoise.models.outputs import LabelsOnlyError
from advnoise.threat.change import random_control
from advnoise.universal.gradient import UniversalNoise
from advnoise.universal.holding_out import FEWEST_HELD_OUT
from advnoise.universal.scoring import Score

STAGE = "universal noise"


class NoiseTrial(NamedTuple):
    """A universal noise and its control, rated on the same images, which the fit never saw."""

    noise: Tensor
    control: Tensor
    """The same noise with random signs."""
    report: Report
    control_report: Report

    @property
    def score(self) -> Score:
        return Score(self.report.error[1], self.control_report.error[1], self.report.count)


def try_noise(
    model: Any,
    loader: Loader,
    attack: Attack,
    rows: Report,
    budget: int | None,
    work: Path,
    ranks: Ranks,
    progress: bool | None,
) -> NoiseTrial | str:
    """The trial within the attack's bound, or why there is none."""
    # Halved by their hashes, so that copies of an image stay on one side and classes mix.
    distinct, places = np.unique(rows.per_image["fingerprint"], return_inverse=True)
    if budget == 0:
        return "its budget was set to 0"
    if attack.norm not in UniversalNoise.norms or attack.mask is not None or attack.eight_bit:
        return "it cannot be fitted under the L0 norm, a mask or eight_bit"
    if len(distinct) < 2 * FEWEST_HELD_OUT:
        return f"it takes {2 * FEWEST_HELD_OUT} different images, half to fit on and half to rate"
    fitting, rating = (images_of(rows.select(places % 2 == half), loader) for half in (0, 1))

    shared: dict[str, Any] = {"seed": attack.seed, **vars(attack.space)}
    running: dict[str, Any] = {"progress": progress, "distributed": ranks.distributed}
    recipe = UniversalNoise(eps=attack.eps, norm=attack.norm, budget=budget, **shared)
    # Another budget gets another folder, so that it may change without losing the rest.
    folder = work / f"noise-{hashed([budget, rows.provenance['started']])[:8]}"
    file = folder / "noise.safetensors"
    if (noise := ranks.on_rank_0(lambda: file.exists() and io.load_noise(file).noise)) is False:
        try:
            noise = recipe.fit(model, fitting, **running).cpu()
        except (NoGradientError, LabelsOnlyError):
            return "the model gives no gradients to fit it by"
        about: dict[str, Any] = {"eps": attack.eps, "norm": attack.norm, "bounds": attack.bounds}
        ranks.on_rank_0(lambda: io.save_noise(noise, file, **about))
    with seeded(attack.seed):
        control = random_control(noise)
    assert isinstance(control, Tensor)
    report, control_report = (
        evaluate(model, rating, one, topk=1, out=folder / name, **shared, **running)
        for name, one in (("fitted", noise), ("random", control))
    )
    return NoiseTrial(noise, control, report, control_report)


def with_failures_of(trial: NoiseTrial, verdict: Report) -> Report:
    """The noises keep to the bound, so an image that one of them breaks is not robust."""
    if verdict.randomised:  # one unlucky draw shows nothing
        return verdict
    columns, stages = {k: v.copy() for k, v in verdict.per_image.items()}, (*verdict.stages, STAGE)
    for report in (trial.report, trial.control_report):
        found = report.failures().per_image
        standing = columns["robust"] & np.isin(columns["fingerprint"], found["fingerprint"])
        for row in standing.nonzero()[0]:
            theirs = (found["fingerprint"] == columns["fingerprint"][row]).argmax()
            for name in ("prediction", "rank", "robust"):
                columns[name][row] = found[name][theirs]
            columns["distance"][row] = verdict.provenance["eps"]
            columns["stage"][row], columns["stage_number"][row] = STAGE, len(stages)
    return replace(verdict, per_image=columns, stages=stages)
