"""One run towards each of several wrong classes, side by side when few images are left."""

from collections.abc import Callable

import torch
from torch import Tensor

from advnoise._helpers.trees import take
from advnoise.backends.planning import DEVICE_BOUND_VALUES
from advnoise.engine.search import Search

# Ours. Under this many values, a step on a CPU costs mostly Python's overhead.
_CPU_BOUND_VALUES = 1 << 16


def towards_each(
    search: Search,
    rivals: int | Tensor,
    attempt: Callable[[Search, Tensor], Tensor],
    wanted: Tensor | None = None,
    from_best: bool = False,
) -> Tensor:
    """Run ``attempt(branch, rival)`` for each column of ``rivals``, on the images that stand.

    A number stands for that many likeliest wrong classes. ``rival`` has one class for each row of
    the branch. The search keeps what each run finds. This gives each run's best margin, in the
    shape of the rivals, or minus infinity. With ``from_best``, a branch begins with the best points
    so far as its own.
    """
    origin, criterion = search.threat.origin, search.tracker.criterion
    if isinstance(rivals, int):
        rivals = search.goal.rivals(search.clean_logits, rivals)
    margins, column = origin.new_full(rivals.shape, -torch.inf), 0
    # The likeliest rival breaks most of what will break, and the others would run on for nothing.
    alone = search.stopping and criterion.enough != 0 and wanted is None
    while column < rivals.shape[1] and not search.done:
        rows = search.open_indices(wanted)
        if not len(rows):
            break
        width, alone = 1 if alone else _runs_at_once(search, len(rows)), False
        turn = rivals[rows, column : column + width].T
        branch = search.branch(
            rows.repeat(len(turn)), enough=criterion.enough, depth=criterion.depth
        )
        if from_best:
            branch.commit(*take(search.best[:2], rows.repeat(len(turn))), None)
        points = attempt(branch, turn.flatten())
        if not branch.holds(points):
            branch.judge(points)
        found = branch.threat.snapped(branch.best.points), branch.best.logits, branch.gradients
        margins[rows, column : column + width] = branch.best.merit.view(turn.shape).T.to(origin)
        column += width
        for first in range(0, len(branch), len(rows)):
            # The likeliest rival that decides an image has the say, as if they had run in turn.
            decided = criterion.decided(search.best)[rows] & search.stopping
            standing = (~decided).nonzero()[:, 0]
            points, logits, gradients = take(found, first + standing)
            if len(standing):
                search.commit(points, logits, rows[standing])
                search.gradients = search.gradients.merge(gradients, rows[standing])
    return margins


def _runs_at_once(search: Search, images: int) -> int:
    source = search.threat.source
    if not search.backend.examine(source).stable:
        return 1
    values = _CPU_BOUND_VALUES if source.is_cpu else DEVICE_BOUND_VALUES
    return max(values // (images * source.shape[1:].numel()), 1)
