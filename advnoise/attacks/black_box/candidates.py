"""Many candidates for each image, which depend on no answer and so can share a pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from advnoise._helpers.trees import take
from advnoise.engine.search import Search
from advnoise.threat.objective import Objective
from advnoise.threat.threat import Threat

# Ours: a pass stays in a CPU's cache, or fills a GPU.
_CPU_VALUES, _GPU_VALUES, _MOST_ROWS = 1 << 19, 1 << 22, 4096


def score_candidates(
    search: Search,
    rows: Tensor,
    count: int,
    objective: Objective,
    make: Callable[[slice, Threat], Tensor],
) -> Tensor:
    """The objective for ``count`` candidates of each of ``rows``, shape (rows, count).

    ``make(members, threat)`` gives the points of those members, one member after another. The
    threat's rows repeat to match. The tracker sees none of them.
    """
    backend, source = search.backend, search.threat.source
    most = min((_CPU_VALUES if source.is_cpu else _GPU_VALUES) // source[0].numel(), _MOST_ROWS)
    together = max(min(most // len(rows), count), 1) if backend.examine(source).independent else 1
    backend.expect(source, count)
    search.queries.add(rows, count)
    threat, objective = take((search.threat, objective), rows.repeat(together))
    scores = []
    for first in range(0, count, together):
        if first + together > count:
            threat, objective = take((threat, objective), slice((count - first) * len(rows)))
        points = make(slice(first, first + together), threat)
        scores.append(objective(backend.logits(threat.images(points))))
    return torch.cat(scores).view(count, len(rows)).T
