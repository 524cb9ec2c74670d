"""The shortest move onto a plane, within the bounds. Shapes are (N, points, values)."""

import torch
from torch import Tensor

from advnoise._helpers.sorting import ascending_order
from advnoise.threat.norms import Norm
from advnoise.threat.pixels import Bounds

# Both are ours.
_FAR = 1e18  # stands in for a missing bound, and leaves room for products in float32
_FLAT = 1e-12  # a slope under this share of the steepest counts as none


def onto_plane(points: Tensor, normal: Tensor, gaps: Tensor, norm: Norm, bounds: Bounds) -> Tensor:
    """The shortest moves with ``normal . move = gap``, or the nearest to that within the bounds.

    ``normal`` has shape (N, 1, values), and ``gaps`` (N, points, 1).
    """
    peak = normal.abs().amax(2, keepdim=True).clamp_min(torch.finfo(normal.dtype).tiny)
    slopes, needs = normal.abs() / peak, (gaps.abs() / peak).clamp_max(_FAR)
    signs = normal.sign() * gaps.sign()
    room = (points.add(signs, alpha=_FAR).clamp_(*bounds) - points).abs_()
    if norm.order == 1:
        lengths = _steepest_first(slopes, room, needs)
    else:
        lengths = _all_together(slopes, room, needs, slopes if norm.order == 2 else slopes.sign())
    return lengths.minimum(room).mul_(signs)


def _steepest_first(slopes: Tensor, room: Tensor, needs: Tensor) -> Tensor:
    """Each value makes up what the steeper ones, at their bounds, have left of the need."""
    order = ascending_order(slopes).flip(2).expand_as(room)
    gains = (slopes * room).minimum(needs).gather(2, order)
    earlier = torch.empty_like(gains).scatter_(2, order, gains.cumsum(2) - gains)
    return (needs - earlier).clamp_min_(0) / slopes.clamp_min(_FLAT)


def _all_together(slopes: Tensor, room: Tensor, needs: Tensor, paces: Tensor) -> Tensor:
    """Each value moves at its pace until its bound stops it, for as long as the need takes.

    The gain is concave in that time: the least of one line for each number of stopped values. So
    it meets the need when the last of those lines does.
    """
    stops = room / paces.clamp_min(_FLAT)
    order = ascending_order(stops)
    rates = (slopes * paces).expand_as(room).gather(2, order)
    gains = (slopes * room).gather(2, order).minimum(2 * needs)
    moving = rates.flip(2).cumsum(2).flip(2).clamp_min_(_FLAT**2)
    times = (needs - (gains.cumsum(2) - gains)) / moving
    return times.amax(2, keepdim=True).clamp_max(_FAR) * paces
