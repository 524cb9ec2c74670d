"""The user's model as a function from images to logits, and its input gradient by autograd."""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from advnoise._helpers.state import GENERATOR_TYPES, global_generators, random_state
from advnoise._helpers.torch_private import (
    BatchNorm,
    holds_data,
    own_buffers,
    own_parameters,
    version,
)
from advnoise.backends.smoothing import Smoothed
from advnoise.models import outputs
from advnoise.models.function import Function
from advnoise.models.readout import Readout
from advnoise.threat.objective import AnyObjective

Forward = Callable[[Tensor], Any]
Call = Callable[[Forward, Tensor], Any]
"""A way to run a model on images."""

_CALLS_DEEP = 3
_LIBRARIES = ("torch.", "torchvision.", "timm.", "transformers.", "advnoise.")


class NoGradientError(RuntimeError):
    """The model's output is not connected to its input."""

    def __str__(self) -> str:
        return (
            "No gradient reaches the model's input: look for detach(), no_grad or NumPy in its "
            "forward, and wrap that step in models.StraightThrough. WorstCase and the black-box "
            "attacks (Square, SparseRS, RayS, CGBA) work without gradients."
        )


class AdaptsError(ValueError):
    def __str__(self) -> str:
        return (
            "The model adapts its weights or statistics in its forward pass, so no pass would show "
            "the model that the next one meets. Turn the adaptation off for this call."
        )


class Probe(NamedTuple):
    """What one forward and backward pass tells about each image."""

    logits: Tensor
    loss: Tensor
    gradient: Tensor


def plain(model: Forward, images: Tensor) -> Any:
    # A copy, because some models work in place.
    return model(images.clone(memory_format=torch.contiguous_format))


class Network:
    """A frozen model. Its first pass, which is always plain, settles how its output is read.

    That pass is the attack's own, so that a call of one pass stays a call of one pass.
    """

    def __init__(
        self, model: nn.Module, modules: list[nn.Module], needs_scores: bool = True
    ) -> None:
        self.model, self.modules = model, modules
        self.is_function = isinstance(model, Function)
        self._read = outputs.scores if needs_scores else outputs.scores_or_labels
        self.readout: Readout | None = None
        self.drew = False
        """Whether the first pass drew random numbers."""
        self.smoothing: float | None = None
        """The width of the surrogate gradients that passes give at present, if they do."""

    @cached_property
    def tensors(self) -> list[Tensor]:
        """The parameters, then the buffers."""
        buffers = (b for module in self.modules for b in own_buffers(module).values())
        weights = [weight for module in self.modules for weight in own_parameters(module)]
        return [*weights, *(buffer for buffer in buffers if buffer is not None)]

    @cached_property
    def device(self) -> torch.device | None:
        """Where the model lives, or None if it has no weights and runs anywhere."""
        return self.tensors[0].device if self.tensors else None

    @cached_property
    def _dtypes(self) -> list[torch.dtype]:
        weights = (one for one in self.tensors if isinstance(one, nn.Parameter))
        return list(dict.fromkeys(one.dtype for one in weights if one.is_floating_point()))

    @cached_property
    def _custom(self) -> list[nn.Module]:
        """The modules that the user wrote. Those of the usual libraries hold no surprises."""
        return [one for one in self.modules if not type(one).__module__.startswith(_LIBRARIES)]

    def snapshot(self) -> list[Any]:
        """A value that changes with the attributes of the user's own modules, one level deep."""
        values = [value for module in self._custom for value in vars(module).values()]
        values += [one for value in values if type(value) is dict for one in value.values()]
        return [*map(_mark, values)]

    def dtype(self, images: Tensor) -> torch.dtype:
        """The dtype in which the model takes these images."""
        return images.dtype if images.dtype in self._dtypes or not self._dtypes else self._dtypes[0]

    def logits(self, images: Tensor, call: Call = plain) -> Tensor:
        if self.readout is None:
            return self.first_logits(images)
        return self.readout.logits(self._scores(images, call))

    def first_logits(self, images: Tensor, call: Call = plain) -> Tensor:
        """The pass that finds the readout. ``call`` may watch it, but not change it."""
        generators = [*global_generators(images.device), *self._own_generators()]
        before = random_state(generators)
        try:
            with self._refusing_to_adapt() if self._custom else nullcontext():
                values = self._scores(images, call)
        except (RuntimeError, ValueError) as error:
            if "does not require grad" in str(error):
                raise AdaptsError from error
            if (
                not isinstance(error, AdaptsError)
                and images.ndim < 4
                and any(isinstance(one, nn.Conv2d) for one in self.modules)
            ):
                raise ValueError(
                    f"The model failed on images of shape {tuple(images.shape)}. If that is one "
                    "image, add the batch axis: images[None]."
                ) from error
            raise
        self.drew = holds_data(images) and random_state(generators) != before
        self.readout = self._find_readout(values, images)
        return self.readout.logits(values)

    def probe(
        self,
        images: Tensor,
        objective: AnyObjective,
        call: Call = plain,
        skip: AnyObjective | None = None,
    ) -> tuple[Probe, Tensor | None]:
        """Differentiate the objective. Also give its gradient with respect to the logits.

        An objective of shape (N, K) gives a gradient of shape (N, K, ...). Where ``skip`` holds for
        every image, the backward pass is left out and the gradient is zero.
        """
        leaf = images.detach().requires_grad_()
        logits = self.logits(leaf, call)
        loss = objective(logits)
        if skip is not None and skip(logits.detach()).all():
            gradient, slope = leaf.new_zeros(*loss.shape, *leaf.shape[1:]), None
        elif loss.ndim == 1:
            gradient, slope = _gradients(loss, leaf, logits)
        else:
            columns = [_gradients(column, leaf, logits, again=True) for column in loss.T]
            gradient, slope = torch.stack([one for one, _ in columns], 1), columns[0][1]
        return Probe(logits.detach(), loss.detach(), gradient), slope

    def _find_readout(self, values: Tensor, images: Tensor) -> Readout:
        if not values.is_floating_point():
            names = getattr(self.model, "class_names", None)
            return Readout.of_labels(values, None if names is None else len(names))
        if self.is_function and values.shape[1] > 1:
            # No queries are spent on a doubt: read as logits, any scores keep their order.
            return Readout.of(values) or Readout(values.shape[1])
        return Readout.find(values, partial(self._scores, call=plain), images)

    def _scores(self, images: Tensor, call: Call) -> Tensor:
        smooth = self.smoothing is not None and images.requires_grad
        model: Forward = Smoothed(self.model, self.smoothing or 0) if smooth else self.model
        try:
            return self._read(call(model, images.to(self.dtype(images))), len(images))
        except RuntimeError as error:
            if "call numpy()" in str(error):
                raise NoGradientError from error
            raise
        except AssertionError as error:
            if "Guard failed" not in str(error):
                raise
            raise ValueError(
                f"The model was exported for another shape than {tuple(images.shape)}. Export it "
                "with a dynamic batch axis."
            ) from error

    def _own_generators(self) -> list[Any]:
        """Those that a module of the user's holds, or that its functions name."""
        custom = [self.model] if self.is_function else self._custom
        found = [
            *{type(one).forward for one in custom},
            *(v for one in custom for v in vars(one).values()),
        ]
        for _ in range(_CALLS_DEEP):
            functions = {one for one in found if isinstance(one, FunctionType)}
            found = [one for one in found if isinstance(one, GENERATOR_TYPES)]
            found += [value for function in functions for value in named_by(function)]
        return [one for one in found if isinstance(one, GENERATOR_TYPES)]

    @contextmanager
    def _refusing_to_adapt(self) -> Generator[None, None, None]:
        """Watch what test-time adaptation changes: norms, biases or, given an optimiser, all."""
        held = (value for module in self._custom for value in vars(module).values())
        learns = any(isinstance(value, torch.optim.Optimizer) for value in held)
        norms = (one for one in self.modules if isinstance(one, BatchNorm) and not one.training)
        watched = [b for norm in norms for b in own_buffers(norm).values() if b is not None]
        watched += [w for w in self.tensors if type(w) is nn.Parameter and (learns or w.ndim == 1)]
        watched = [one.detach() for one in watched if one.device == self.device and holds_data(one)]

        def values() -> Tensor:
            return torch.cat([one.flatten() for one in watched]) if watched else torch.empty(0)

        before = values()
        yield
        if not values().allclose(before, 0, 0, equal_nan=True):
            for tensor, old in zip(
                watched, before.split([*map(torch.numel, watched)]), strict=True
            ):
                tensor.copy_(old.view_as(tensor))
            raise AdaptsError


def _mark(value: Any) -> Any:
    if isinstance(value, Tensor):
        return id(value), None if value.is_inference() else version(value)
    if isinstance(value, int | float | str):
        return repr(value)  # NaN is not equal to itself
    return id(value), len(value) if isinstance(value, list) else None


def named_by(function: FunctionType) -> Iterator[Any]:
    """The globals that a function names, and the values in its closure."""
    codes = [function.__code__]
    for code in codes:
        codes += [one for one in code.co_consts if isinstance(one, CodeType)]
        yield from (function.__globals__.get(name) for name in code.co_names)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield cell.cell_contents


def _gradients(
    loss: Tensor, leaf: Tensor, logits: Tensor, again: bool = False
) -> tuple[Tensor, Tensor]:
    if loss.requires_grad and logits.requires_grad:
        try:
            gradient, slope = torch.autograd.grad(
                loss, (leaf, logits), torch.ones_like(loss), retain_graph=again, allow_unused=True
            )
        except RuntimeError as error:
            if re.match("(the )?derivative for .* is not implemented", str(error)):
                raise NoGradientError from error
            raise
        if gradient is not None:
            return gradient, slope
    raise NoGradientError
