"""One run towards each of several wrong classes, side by side when few images are left."""

from collections.abc import Callable

import torch
from torch import Tensor

from advnoise._helpers.trees import take
from advnoise.backends.planning import DEVICE_BOUND_VALUES
from advnoise.engine.search import Search

# Ours. Under this many values, a step on a CPU costs mostly Python's overhead.
_CPU_BOUND_VALUES = 1 << 17


def towards_each(search: Search, count: int, attempt: Callable[[Search, Tensor], Tensor]) -> None:
    """Run ``attempt(branch, rival)`` for the likeliest wrong classes, on the images that stand.

    ``rival`` has one class for each row of the branch. The search keeps what each run finds.
    """
    rivals, origin = search.goal.rivals(search.clean_logits, count), search.threat.origin
    criterion = search.tracker.criterion
    while rivals.shape[1] and not search.done:
        rows = search.open_rows()
        rows = torch.arange(len(search), device=origin.device) if rows is None else rows
        width = _runs_at_once(search, len(rows))
        turn, rivals = rivals[rows, :width].T, rivals[:, width:]
        branch = search.branch(
            rows.repeat(len(turn)), enough=criterion.enough, depth=criterion.depth
        )
        points = attempt(branch, turn.flatten())
        if not branch.holds(points):
            branch.judge(points)
        found = branch.threat.snapped(branch.best.points), branch.best.logits, branch.gradients
        for first in range(0, len(branch), len(rows)):
            # The likeliest rival that decides an image has the say, as if they had run in turn.
            decided = criterion.decided(search.best)[rows] & search.stopping
            standing = (~decided).nonzero()[:, 0]
            points, logits, gradients = take(found, first + standing)
            if len(standing):
                search.commit(points, logits, rows[standing])
                search.gradients = search.gradients.merge(gradients, rows[standing])


def _runs_at_once(search: Search, images: int) -> int:
    source = search.threat.source
    if not search.backend.examine(source).stable:
        return 1
    values = _CPU_BOUND_VALUES if source.is_cpu else DEVICE_BOUND_VALUES
    return max(values // (images * source.shape[1:].numel()), 1)
