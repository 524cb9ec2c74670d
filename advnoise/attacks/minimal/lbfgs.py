"""Szegedy's attack, on SciPy's box-constrained L-BFGS-B."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from advnoise._helpers.settings import check_count
from advnoise.attacks.minimal.base import MinimalAttack, clearance
from advnoise.attacks.minimal.boundary import first_boundary
from advnoise.engine.search import Search
from advnoise.threat.goal import Goal
from advnoise.threat.norms import per_image
from advnoise.threat.objective import Objective

# All are ours.
_CLEAN_MARGIN = 20  # logits are rescaled to this, so that the search does not depend on their scale
_FIRST_CONSTANT, _GROWTH = 10 / _CLEAN_MARGIN, 10
_LEAST_MARGIN, _LEAST_LENGTH = 1e-12, 1e-6  # for an image on the boundary; the second of a pixel
_PASSES_PER_STEP, _LEAST_GAIN = 2, 1e-4  # where SciPy ends a round: its maxfun and ftol


@dataclass(frozen=True, kw_only=True)
class LBFGS(MinimalAttack):
    r"""Box-constrained L-BFGS (`Szegedy et al., 2014 <https://arxiv.org/abs/1312.6199>`_): the
    smallest L2 change towards a class.

    For the image x, the logits f and a target t, it finds within the bounds

    .. math:: \min_u \|u - x\|_2^2 / r^2 + c \, \text{CE}(s \, f(u), t)

    Each image's c starts at 0.5, grows tenfold until a round succeeds, and is then bisected. Each
    image has its own SciPy L-BFGS-B solver on the CPU; their requests are gathered into one batch
    for the model, on its device.

    Departures from the paper: the distance is squared, and measured in units of r, the distance to
    the linearised boundary. s scales the clean margin to 20. So neither the scale of the pixels nor
    that of the logits matters. Without a target, it aims at the nearest class.

    Args:
        norm: Only ``"l2"``.
        steps: The most solver iterations for each value of c.
        rounds: The number of values of c.

    Example:
        >>> result = advnoise.LBFGS(target=3, steps=5, rounds=2).run(model, images, labels)
    """

    steps: int = 20
    rounds: int = 6

    norms: ClassVar[tuple[str, ...]] = ("l2",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps)
        check_count("rounds", self.rounds)

    @property
    def takes_any_batch(self) -> bool:
        return False  # each image has a solver and a thread

    def approach(self, search: Search) -> Tensor:
        threat, goal = search.threat, search.goal
        boundary, rival = first_boundary(search)
        aim = replace(goal, target=rival) if goal.plain else goal
        scale = _CLEAN_MARGIN / aim.margin(search.clean_logits).abs().clamp_min(_LEAST_MARGIN)
        objective = Objective(_cross_entropy, (aim, scale))
        # The solver works in units of the estimated distance, where its first step is about right.
        length = boundary.distance.maximum(_LEAST_LENGTH * threat.scale)
        unit = per_image(length, threat.origin)
        points, crossed = threat.origin, search.best.success.clone()

        def evaluate(weight: Tensor, change: Tensor, waiting: Tensor) -> tuple[Tensor, Tensor]:
            nonlocal points, crossed
            points = threat.clip(threat.origin + unit * change)
            search.backend.expect(threat.source)
            logits, loss, gradient = search.probe(points, objective, wanted=waiting)
            crossed = torch.where(waiting, goal.margin(logits) > clearance(search), crossed)
            value = change.flatten(1).square().sum(1) + weight * loss
            return value, 2 * change + per_image(weight, change) * unit * threat.masked(gradient)

        low, high = ((bound - threat.origin) / unit for bound in threat.space.bounds)
        weight = torch.full_like(length, _FIRST_CONSTANT)
        failed, worked = torch.zeros_like(weight), torch.full_like(weight, torch.inf)
        for _ in range(self.rounds):
            wanted = ~search.tracker.criterion.decided(search.best)
            if wanted.any():
                _solve_together(partial(evaluate, weight), low, high, wanted, self.steps)
            failed = torch.where(crossed, failed, weight)
            worked = torch.where(crossed, weight, worked)
            weight = torch.where(worked.isfinite(), (failed + worked) / 2, weight * _GROWTH)
        return points


def _cross_entropy(logits: Tensor, aim: Goal, scale: Tensor) -> Tensor:
    return F.softplus(-aim.objective("ce")(logits * scale[:, None]))


def _solve_together(
    evaluate: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    low: Tensor,
    high: Tensor,
    wanted: Tensor,
    steps: int,
) -> None:
    """Minimise from zero for each wanted row, answering all solvers' requests in one batch."""
    from scipy.optimize import Bounds, minimize

    requests: SimpleQueue[tuple[int, Any, Future[Any]] | None] = SimpleQueue()
    failure: Future[Any] = Future()

    def solve(row: int) -> None:
        def ask(change: Any) -> Any:
            answer: Future[Any] = Future()
            requests.put((row, change, answer))
            return wait([answer, failure], return_when=FIRST_COMPLETED).done.pop().result()

        try:
            box = Bounds(*(limit[row].flatten().cpu().double().numpy() for limit in (low, high)))
            options = {"maxiter": steps, "maxfun": _PASSES_PER_STEP * steps, "ftol": _LEAST_GAIN}
            minimize(
                ask, np.zeros_like(box.lb), jac=True, method="L-BFGS-B", bounds=box, options=options
            )
        finally:
            requests.put(None)

    rows = wanted.nonzero()[:, 0].tolist()
    changes, running = torch.zeros_like(low), len(rows)
    with ThreadPoolExecutor(running) as threads:
        solvers = [threads.submit(solve, row) for row in rows]
        try:
            while asked := [request for _ in range(running) if (request := requests.get())]:
                running, waiting = len(asked), torch.zeros_like(wanted)
                for row, change, _ in asked:
                    changes[row], waiting[row] = torch.from_numpy(change).view(low.shape[1:]), True
                values, gradients = (part.cpu().double() for part in evaluate(changes, waiting))
                for row, _, answer in asked:
                    answer.set_result((values[row].item(), gradients[row].flatten().numpy()))
        except BaseException:
            failure.set_exception(InterruptedError())  # or the solvers would wait for ever
            raise
    for solver in solvers:
        solver.result()
