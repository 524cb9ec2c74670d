"""The rows of one batch: under a noise or a patch, or under an attack at each eps and k."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from advnoise.attacks.base import Attack
from advnoise.engine.search import Search
from advnoise.evaluation.baseline import Baseline
from advnoise.evaluation.report import Report
from advnoise.evaluation.rows import CLEAN, FAULTS, UNBROKEN, on_host
from advnoise.threat.change import Change, apply_change, norm_of
from advnoise.threat.goal import Target
from advnoise.threat.norms import pick


class Rated(NamedTuple):
    report: Report
    images: Tensor
    """Those that the rows are about."""


def rate_change(change: Change | None, target: Target | None, clean: Baseline) -> Iterator[Rated]:
    images, logits, distance = clean.images, clean.logits, torch.zeros(len(clean.images))
    aim = clean.target(target)
    if change is not None:
        images = apply_change(images, change, clean.space)
        logits, distance = clean.logits_of(images), clean.distance(images, norm_of(change))
    yield Rated(clean.rate(logits, distance, aim), images)


def rate_search(attack: Attack, search: Search, clean: Baseline, images: Tensor) -> Report:
    """The rows of images that one whole run of the attack gave."""
    logits = clean.logits_of(images)
    search.queries.add(None)
    aimed = [attack.k] if attack.target is None else []
    return _attacked(attack, search, clean, images, logits, aimed, search.queries.per_image())


def rate_attack(attack: Attack, radii: list[float], clean: Baseline) -> Iterator[Rated]:
    """The rows at each of these rising radii."""
    untargeted = attack.target is None
    whole = clean.search(attack, stop_early=True)
    deeper_ks = [k for k in clean.topk if k < clean.classes]
    if untargeted and attack.follows_k and whole.stopping:
        ks = sorted({attack.k, *deeper_ks})
        searches = [whole.branch(None, goal=replace(whole.goal, k=k)) for k in ks]
    else:
        searches = [whole.branch(None, depth=max(deeper_ks, default=0))]
    first, aimed = searches[0], [search.goal.k for search in searches if untargeted]
    # With no bound, the distances are all that there is to learn.
    once = attack.seeks_smallest and (len(radii) > 1 or radii[0] == torch.inf) and first.stopping
    answers = [_from_smallest(attack, search) if once else attack.answer for search in searches]

    report = None
    for radius in radii:
        # What broke an image within a smaller ball still breaks it, so each search carries on.
        for search in searches:
            search.threat, search.stages = replace(search.threat, eps=radius), []
        points = answers[0](first)
        logits, goal = first.verdict(points), first.goal
        for search, answer in zip(searches[1:], answers[1:], strict=True):
            # An image can leave the top five only if it has left the top one.
            search.commit(points, logits, None)
            if once:
                answer(search)
            else:
                search.delegate(lambda branch, _: attack.answer(branch), goal.met(logits))
            deeper, goal = search.verdict(search.best.points), search.goal
            met = goal.met(deeper)
            points, logits = pick(met, search.best.points, points), pick(met, deeper, logits)
        images, queries = first.threat.images(points), whole.queries.per_image()
        earlier = report if first.stopping else None
        report = _attacked(attack, first, clean, images, logits, aimed, queries, earlier)
        yield Rated(report, images)


def _from_smallest(attack: Attack, search: Search) -> Callable[[Search], Tensor]:
    """Run the attack once. The smallest changes answer for every eps."""
    unbounded = search.branch(None, eps=torch.inf, stop_early=False)
    points = attack.answer(unbounded)
    logits, search.gradients = unbounded.verdict(points), unbounded.gradients

    def answer(search: Search) -> Tensor:
        search.commit(search.threat.snapped(points), logits, None, check=True)
        return search.best.points

    return answer


def _attacked(
    attack: Attack,
    search: Search,
    clean: Baseline,
    images: Tensor,
    logits: Tensor,
    aimed: Sequence[int],
    queries: Tensor | None,
    earlier: Report | None = None,
) -> Report:
    """The rows, with what the attack spent and what its search ran into."""
    report = clean.rate(logits, clean.distance(images, attack.norm), search.goal.target)
    stages = tuple(stage.name for stage in search.stages)
    numbers = _stage_numbers(search, logits).cpu().numpy().copy()
    if earlier is not None:
        stages, before = max(stages, earlier.stages, key=len), earlier.per_image["stage_number"]
        numbers = np.where((before == UNBROKEN) | (numbers == UNBROKEN), numbers, before)
    names = np.array(["clean", *(stages or [attack.name]), ""], object)
    columns = {"stage": names[numbers], "stage_number": numbers}
    columns |= on_host(queries=queries, **dict(zip(FAULTS, search.fault_flags(), strict=True)))
    return replace(
        report,
        per_image=report.per_image | columns,
        stages=stages,
        aimed=tuple(aimed),
        needs_draws=attack.needs_draws,
    )


def _stage_numbers(search: Search, logits: Tensor) -> Tensor:
    """The stage, from 1, after which each image stayed broken. The final logits decide if it is."""
    numbers = logits.new_ones(len(logits), dtype=torch.long)
    for number, stage in enumerate(search.stages[:-1], 1):
        numbers.masked_fill_(stage.robust, number + 1)
    numbers.masked_fill_(search.goal.met(search.clean_logits), CLEAN)
    return numbers.masked_fill_(~search.goal.met(logits), UNBROKEN)
