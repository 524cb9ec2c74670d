"""From points in pixel units to the model, and from its gradient back."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from advnoise._helpers.trees import take
from advnoise.backends.backend import Backend
from advnoise.backends.network import Probe
from advnoise.threat.objective import AnyObjective, Objective
from advnoise.threat.pixels import PixelSpace, widened

T = TypeVar("T")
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
    """:func:`pixel_probe` through some draws of a transform, of which ``copies`` share a batch.

    The transform is called once for each copy, so it always sees the batch as it is.
    """
    count = len(points)
    if copies > 1:
        objective = take(objective, torch.arange(copies * count, device=points.device) % count)
    sizes = []

    def draw() -> Probe:
        views, carry_back = vjp(lambda p: torch.cat([transform(p) for _ in range(copies)]), points)
        probe, size = pixel_probe(backend, space, space.normalize(views), objective, rough=rough)
        logits, loss, size = (
            part.unflatten(0, (copies, count)).mean(0) for part in (probe.logits, probe.loss, size)
        )
        sizes.append(size)
        return Probe(logits, loss, carry_back(probe.gradient) / copies)

    return mean_of(draw, draws // copies), torch.stack(sizes).mean(0)


def mean_of(draw: Callable[[], Probe], draws: int) -> Probe:
    total = draw()
    for _ in range(draws - 1):
        total = Probe(*map(torch.add, total, draw()))
    return total if draws == 1 else Probe(*(part / draws for part in total))


def supplied(part: Callable[..., T], **offered: Tensor) -> Callable[..., T]:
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
