"""Rating a model on a loader: clean, under a noise, or under an attack."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from advnoise._helpers.state import entry_point
from advnoise.attacks.base import AnyAttack, Attack, Custom, as_attack
from advnoise.backends import options
from advnoise.backends.backend import Backend
from advnoise.data.loaders import Batch, Loader
from advnoise.data.ranks import Distributed, Ranks
from advnoise.engine.diagnostics import warn
from advnoise.engine.search import Search
from advnoise.evaluation.baseline import Baseline
from advnoise.evaluation.report import Curve, Report
from advnoise.evaluation.subject import Subject
from advnoise.evaluation.walking import tally
from advnoise.models.function import Model
from advnoise.threat.goal import Target, is_per_image
from advnoise.threat.noise import apply_noise
from advnoise.threat.norms import pick
from advnoise.threat.pixels import Bounds, Normalization, PixelSpace


@overload
def evaluate(
    model: Model, loader: Loader, attack: AnyAttack, *, eps: Sequence[float], **settings: Any
) -> Curve: ...
@overload
def evaluate(
    model: Model,
    loader: Loader,
    attack: AnyAttack | Tensor | None = None,
    *,
    eps: float | None = None,
    **settings: Any,
) -> Report: ...
@entry_point  # type: ignore[misc]
def evaluate(
    model: Model,
    loader: Loader,
    attack: AnyAttack | Tensor | None = None,
    *,
    topk: int | Sequence[int] | None = None,
    eps: float | Sequence[float] | None = None,
    target: Target | None = None,
    bounds: Bounds | None = None,
    normalization: Normalization | None = None,
    seed: int | None = None,
    progress: bool | None = None,
    distributed: Distributed = True,
) -> Report | Curve:
    """Rate a model on every image of a loader.

    An untargeted attack aims at each k in turn, stops work on an image once it is wrong, and leaves
    alone one that is so from the start. Ask for ``topk=1`` if that is all you need: it is faster.

    Args:
        model: Any module or function from images to logits or, if the attack needs no more, to
            labels. A module is scored in eval mode and left as it was.
        loader: Yields ``images``, ``(images, labels, ...)`` or a dict, a batch at a time.
        attack: An attack, a function ``(model, images, labels) -> images``, a noise, or None.
        topk: The values of k. By default 1 and, if there are more classes, 5.
        eps: Replaces the attack's own. Given several, the result is a :class:`Curve`.
        target, bounds, normalization, seed: As for :class:`Attack`. They replace the attack's own.
        progress: Show a bar. By default, in terminals and notebooks.
        distributed: Under ``torch.distributed``, all ranks make this call, share the work and get
            the same report. Pass False to evaluate on one rank alone. :doc:`/ranks` explains
            ``"same"`` and ``"shards"``.

    Example:
        >>> report = advnoise.evaluate(model, loader, advnoise.PGD(eps=4 / 255), topk=(1, 5))
        >>> report.error[1] >= report.error[5]
        True
    """
    shared = {"bounds": bounds, "normalization": normalization}
    rate: Callable[[Baseline], dict[float, Report]]
    if attack is None or isinstance(attack, Tensor):
        if eps is not None:
            raise ValueError("eps applies to attacks. To rate a smaller noise, scale the tensor.")
        space, pool = PixelSpace(bounds or (0, 1), normalization), not is_per_image(target)
        rate = partial(_rate_noise, attack, space, target)
    else:
        attack = as_attack(attack, target=target, seed=seed, **shared)
        space, seed, pool = attack.space, attack.seed, attack.takes_any_batch
        rate = partial(_rate_attack, attack, _radii(attack, eps))

    def rate_all(batches: Iterator[Batch]) -> Iterator[dict[float, Report]]:
        pooling = pool and options.current.get().fuse
        return map(rate, Baseline.of_each(backend, batches, space, topk, pooling))

    ranks = Ranks.of(distributed)
    with Backend.borrow(model, isinstance(attack, Attack) and attack.needs_scores) as backend:
        totals = tally(ranks.share(loader), rate_all, [backend], seed, progress, ranks)
    subject = ranks.gather(
        Subject.of(model, attack, None if isinstance(attack, Attack) else target)
    )[0]
    reports = {key: replace(one, subject=subject._replace(eps=key)) for key, one in totals.items()}
    for note in dict.fromkeys(note for report in reports.values() for note in report.warnings):
        warn(note, model)
    return Curve(reports) if eps is not None and np.ndim(eps) else next(iter(reports.values()))


def _radii(attack: Attack, eps: float | Sequence[float] | None) -> list[float]:
    if eps is None:
        return [attack.eps]
    values = torch.as_tensor(eps, dtype=torch.float64)
    # The attack checks each value, and so refuses an eps per channel.
    radii = sorted(
        {replace(attack, eps=radius).eps for radius in torch.atleast_1d(values).tolist()}
    )
    if not radii:
        raise ValueError("eps must hold at least one value.")
    if isinstance(attack, Custom) and len(radii) > 1:
        raise ValueError("A plain function has no eps to vary. Subclass advnoise.Attack instead.")
    return radii


def _rate_noise(
    noise: Tensor | None, space: PixelSpace, target: Target | None, clean: Baseline
) -> dict[float, Report]:
    if noise is None:
        return {0: clean.rate(clean.logits, clean.target(target))}
    noisy = apply_noise(clean.images, noise, **vars(space))
    return {0: clean.rate_images(noisy, clean.target(target))}


def _rate_attack(attack: Attack, radii: list[float], clean: Baseline) -> dict[float, Report]:
    untargeted = attack.target is None
    whole = clean.search(attack, stop_early=True)
    deeper_ks = [k for k in clean.topk if k < clean.classes]
    if untargeted and attack.follows_k and whole.stopping:
        ks = sorted({attack.k, *deeper_ks})
        searches = [whole.branch(None, goal=replace(whole.goal, k=k)) for k in ks]
    else:
        searches = [whole.branch(None, depth=max(deeper_ks, default=0))]
    first, aimed = searches[0], [search.goal.k for search in searches if untargeted]
    once = attack.seeks_smallest and len(radii) > 1 and first.stopping
    answers = [_from_smallest(attack, search) if once else attack.answer for search in searches]

    reports = {}
    for radius in radii:
        # What broke an image within a smaller ball still breaks it, so each search carries on.
        for search in searches:
            search.threat, search.survivors = replace(search.threat, eps=radius), []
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
        reports[radius] = clean.rate(logits, goal.target).of_attack(attack, first, aimed)
    return reports


def _from_smallest(attack: Attack, search: Search) -> Callable[[Search], Tensor]:
    """Run the attack once. The smallest changes answer for every eps."""
    unbounded = search.branch(None, eps=torch.inf, stop_early=False)
    points = attack.answer(unbounded)
    logits, search.gradients = unbounded.verdict(points), unbounded.gradients

    def answer(search: Search) -> Tensor:
        search.commit(search.threat.snapped(points), logits, None, check=True)
        return search.best.points

    return answer
