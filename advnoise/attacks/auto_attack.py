"""The standard AutoAttack: four fixed stages, each on the images that still stand."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from torch import Tensor

from advnoise._helpers.settings import check_positive
from advnoise.attacks.base import Attack
from advnoise.attacks.black_box.square import area_at, run_square
from advnoise.attacks.gradient.apgd import run_apgd, run_apgd_t
from advnoise.attacks.minimal.fab import FAB
from advnoise.engine.search import Search, Stage

_SQUARE_SCHEDULE = 10_000  # queries: the reference keeps this schedule, and stops halfway through


@dataclass(frozen=True, kw_only=True)
class AutoAttack(Attack):
    r"""The standard AutoAttack (`Croce and Hein, 2020 <https://arxiv.org/abs/2003.01690>`_).

    It gives the figure that RobustBench lists, under L-infinity or L2, and has no settings of its
    own. An image is robust if it stands all four stages, and a report counts those that stand each:

    1. APGD-CE: 100 steps of :class:`APGD` on the cross-entropy.
    2. APGD-T: 100 steps on the targeted DLR loss, towards each of the 9 likeliest wrong classes.
    3. FAB-T: 100 steps of :class:`FAB` towards each of them.
    4. :class:`Square`: 5,000 queries, with the schedule of a run of 10,000.

    APGD runs as published here: from the ball's surface, and along the whole gradient. Unlike the
    reference code, it differentiates the cross-entropy in a form that does not underflow, and
    :class:`Square` keeps its own departures.

    It is defined for untargeted top-1 attacks on deterministic models with gradients. A missing
    gradient is an error, and a zero or masked one a warning: use :class:`WorstCase` then.

    So for the margin m, and the points :math:`U_s` that stage s finds within ``eps`` and the
    bounds, an image is robust if

    .. math:: \max_{s \le 4} \max_{u \in U_s} m(u) \le 0

    Args:
        norm: ``"linf"`` or ``"l2"``.
        target, k: It takes neither. :class:`WorstCase` does.

    Example:
        >>> result = advnoise.AutoAttack(eps=16 / 255).run(model, images, labels)
    """

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")
    stops_early: ClassVar[bool] = True

    # The reference settings.
    _steps: ClassVar[int] = 100
    _rivals: ClassVar[int] = 9
    _queries: ClassVar[int] = 5000

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("eps", self.eps or None)
        if self.target is not None or self.k > 1:
            raise ValueError(
                "AutoAttack is defined without a target or k. Leave them out, or use WorstCase."
            )

    def perturb(self, search: Search) -> Tensor:
        def stage(name: str, algorithm: Callable[[Search], Tensor]) -> None:
            search.delegate(lambda branch, _: algorithm(branch))
            search.stages.append(Stage(name, search.robust()))

        _ = search.best  # so that images which are wrong already take no part
        stage("APGD-CE", self._apgd_ce)
        stage("APGD-T", partial(run_apgd_t, rivals=self._rivals, steps=self._steps, published=True))
        stage("FAB-T", FAB(steps=self._steps, rivals=self._rivals, refine=0).perturb)
        log, broken = search.gradients, search.best.success.clone()
        areas = [area_at(query / _SQUARE_SCHEDULE) for query in range(self._queries)]
        stage("Square", partial(run_square, areas=areas))
        # One run of Square does not make up for gradients that were of no use.
        search.gradients = log._replace(masked=log.masked | (search.best.success & ~broken))
        return search.best.points

    def _apgd_ce(self, search: Search) -> Tensor:
        return run_apgd(search, search.goal.objective("ce"), self._steps, published=True)
