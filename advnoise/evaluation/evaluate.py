"""Rating a model on a loader: clean, under a noise, or under an attack."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import overload

import numpy as np
import torch

from advnoise._helpers.state import entry_point
from advnoise.attacks.base import AnyAttack, Attack, Custom, as_attack
from advnoise.backends import options
from advnoise.backends.backend import Backend
from advnoise.data.loaders import Loader
from advnoise.data.ranks import Distributed, Ranks
from advnoise.engine.diagnostics import warn
from advnoise.evaluation import provenance
from advnoise.evaluation.baseline import Baseline
from advnoise.evaluation.kept import Keeper
from advnoise.evaluation.rating import Rated, rate_attack, rate_change
from advnoise.evaluation.report import Curve, Report, with_columns
from advnoise.evaluation.resuming import Run
from advnoise.evaluation.walking import Part, Walk
from advnoise.models.function import Model
from advnoise.models.normalization import normalization_of
from advnoise.threat.change import Change, target_of
from advnoise.threat.goal import Target, is_per_image
from advnoise.threat.pixels import Bounds, Normalization, PixelSpace


@overload
def evaluate(
    model: Model,
    loader: Loader,
    attack: AnyAttack | Change | None = None,
    *,
    eps: float | None = None,
    topk: int | Sequence[int] | None = None,
    target: Target | None = None,
    bounds: Bounds | None = None,
    normalization: Normalization | None = None,
    seed: int | None = None,
    out: str | PathLike[str] | None = None,
    keep_images: bool = False,
    progress: bool | None = None,
    distributed: Distributed = True,
) -> Report: ...
@overload
def evaluate(
    model: Model,
    loader: Loader,
    attack: AnyAttack,
    *,
    eps: Sequence[float],
    topk: int | Sequence[int] | None = None,
    target: Target | None = None,
    bounds: Bounds | None = None,
    normalization: Normalization | None = None,
    seed: int | None = None,
    out: str | PathLike[str] | None = None,
    keep_images: bool = False,
    progress: bool | None = None,
    distributed: Distributed = True,
) -> Curve: ...
@entry_point
def evaluate(
    model: Model,
    loader: Loader,
    attack: AnyAttack | Change | None = None,
    *,
    eps: float | Sequence[float] | None = None,
    topk: int | Sequence[int] | None = None,
    target: Target | None = None,
    bounds: Bounds | None = None,
    normalization: Normalization | None = None,
    seed: int | None = None,
    out: str | PathLike[str] | None = None,
    keep_images: bool = False,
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
        attack: An attack, a function ``(model, images, labels) -> images``, a noise, a
            patch, or None.
        eps: Replaces the attack's own. Given several, the result is a :class:`Curve`.
        topk: The values of k. By default 1 and, if there are more classes, 5.
        target: The class to reach, as for :class:`Attack`. This and the next three replace the
            attack's own.
        bounds: The range of the pixels. By default, 0 to 1.
        normalization: ``(mean, std)``, if the loader's images are already normalised.
        seed: Makes the call repeatable, with a shuffling loader and a randomised model too.
        out: A folder that receives the rows as the work goes, and ``report.json`` at its end. The
            same call resumes there, and refuses to under other settings, weights or data.
        keep_images: Also keep the attacked and clean images in ``out``, for :meth:`Report.images`.
        progress: Show a bar with the running figure. By default, in terminals and notebooks.
        distributed: Under ``torch.distributed``, all ranks make this call, share the work and get
            the same report. Pass False to evaluate on one rank alone. :doc:`/ranks` explains
            ``"same"`` and ``"shards"``.

    Returns:
        A :class:`Report` with one row per image or, for several eps, a :class:`Curve` of them.

    Example:
        >>> report = advnoise.evaluate(model, loader, advnoise.PGD(eps=4 / 255), topk=(1, 5))
        >>> report.error[1] >= report.error[5]
        True
    """
    if keep_images and out is None:
        raise ValueError("keep_images needs out=, the folder to keep them in.")
    rate: Callable[[Baseline], Iterator[Rated]]
    if attack is None or isinstance(attack, Change):
        if eps is not None:
            raise ValueError("eps applies to attacks. To rate a smaller noise, scale the tensor.")
        normalization = normalization_of(model, given=normalization)
        target = target_of(attack, target)
        space, pool = PixelSpace(bounds or (0, 1), normalization), not is_per_image(target)
        rate, radii = partial(rate_change, attack, target), [0.0]
        done = [provenance.of_change(attack, space, target)]
    else:
        attack = as_attack(
            attack, target=target, seed=seed, bounds=bounds, normalization=normalization
        ).for_models(model)
        space, seed, pool = attack.space, attack.seed, attack.takes_any_batch
        rate = partial(rate_attack, attack, radii := _radii(attack, eps))
        given = provenance.of_attack(attack)
        done = [given | {"eps": provenance.described(radius)} for radius in radii]

    def rate_part(part: Part) -> list[Report]:
        (clean,) = part.baselines
        if run is None or not keep_images:
            return [rated.report for rated in rate(clean)]
        keeper = Keeper(run.images_file(part.number), clean.images)
        reports = [with_columns(report, keeper.add(images)) for report, images in rate(clean)]
        keeper.write()
        return reports

    ranks = Ranks.of(distributed)
    settings = {
        "attack": done[0]["attack"],
        "eps": radii,
        "target": target,
        "keep_images": keep_images,
    }
    with (
        Backend.borrow(model, isinstance(attack, Attack) and attack.needs_scores) as backend,
        Run.at(out, ranks, settings) as run,
    ):
        walk = Walk([backend], loader, space, topk, seed, ranks, run)
        found = walk.tally(rate_part, progress, pool=pool and options.current.get().fuse)
        reports = [
            walk.signed(report, backend, one) for report, one in zip(found, done, strict=True)
        ]
        several = eps is not None and np.ndim(eps)
        result = Curve(dict(zip(radii, reports, strict=True))) if several else reports[0]
        if run is not None:
            run.finish(result)
    for note in result.warnings:
        warn(note, model)
    return result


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
