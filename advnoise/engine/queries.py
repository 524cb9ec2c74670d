"""From points in pixel units to the model, and from its gradient back."""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from advnoise._helpers.trees import take
from advnoise.backends.backend import Backend
from advnoise.backends.network import Probe
from advnoise.backends.planning import DEVICE_BOUND_VALUES
from advnoise.threat.objective import AnyObjective, Objective
from advnoise.threat.pixels import PixelSpace, widened

Transform = Callable[..., Tensor]
"""A differentiable change of a batch of points."""

_LARGEST_GRADIENT = 1e18  # its square still fits into float32


def pixel_probe(
    backend: Backend,
    space: PixelSpace,
    images: Tensor,
    objective: AnyObjective,
    *,
    draws: int = 1,
    rough: bool = False,
    skip: Objective | None = None,
) -> tuple[Probe, Tensor]:
    """The mean probe of some passes, with a finite gradient in pixel units; and its size before."""
    probe = mean_of(lambda: backend.gradient(images, objective, rough, skip), draws)
    gradient = widened(probe.gradient)
    gradient = space.pixel_gradient(gradient, widened(images[:0]))
    size = gradient.abs().sum(tuple(range(1, gradient.ndim)))
    gradient = gradient.nan_to_num(0, _LARGEST_GRADIENT, -_LARGEST_GRADIENT)
    return Probe(probe.logits, probe.loss.to(gradient.dtype), gradient), size


def transformed_probe(
    backend: Backend,
    space: PixelSpace,
    points: Tensor,
    objective: Objective,
    transform: Transform,
    *,
    draws: int,
    copies: int,
    rough: bool,
) -> tuple[Probe, Tensor]:
    """:func:`pixel_probe` through some draws of a transform, up to ``copies`` of them in a batch.

    The transform is called once for each draw, so it always sees the batch as it is.
    """
    count, total = len(points), None
    for done in range(0, draws, copies):
        drawn = [vjp(transform, points) for _ in range(min(copies, draws - done))]
        for _, alike in groupby(drawn, lambda draw: draw[0].shape):  # a transform may resize
            views, ways_back = zip(*alike, strict=True)
            images = space.normalize(torch.cat(views))
            rows = torch.arange(len(images), device=points.device) % count
            probe, size = pixel_probe(backend, space, images, take(objective, rows), rough=rough)
            for index, carry_back in enumerate(ways_back):
                *found, gradient = take((size, *probe), slice(index * count, (index + 1) * count))
                found.append(carry_back(gradient))
                total = found if total is None else [*map(torch.add, total, found)]
    assert total is not None
    size, *mean = (part / draws for part in total)
    return Probe(*mean), size


def copies_per_pass(backend: Backend, images: Tensor, draws: int) -> int:
    """As many copies of a batch as it takes to keep a device busy, if the model allows any."""
    room = min(DEVICE_BOUND_VALUES // images.numel(), draws)
    return room if room > 1 and backend.examine(images).stable else 1


def mean_of(draw: Callable[[], Probe], draws: int) -> Probe:
    total = draw()
    for _ in range(draws - 1):
        total = Probe(*map(torch.add, total, draw()))
    return total if draws == 1 else Probe(*(part / draws for part in total))


def supplied[T](part: Callable[..., T], **offered: Tensor) -> Callable[..., T]:
    """The part, with those of these values that it requires as keyword-only parameters."""
    try:
        parameters = inspect.signature(part).parameters.values()
    except ValueError:  # torch's own functions have none
        return part
    required = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is p.empty]
    return partial(part, **{name: offered[name] for name in required if name in offered})


def vjp(transform: Transform, inputs: Tensor) -> tuple[Tensor, Transform]:
    """Apply a transform. Also give the function that carries a gradient back through it."""
    leaf = inputs.detach().requires_grad_()
    output = transform(leaf)
    return output.detach(), lambda gradient: torch.autograd.grad(output, leaf, gradient)[0]
