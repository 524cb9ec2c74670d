"""Borrowing the caller's autograd mode and random generators, and handing them back."""

import functools
import pickle
import random
from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from advnoise._helpers import torch_private

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


def entry_point[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run a public call in plain eager autograd, whatever mode the caller is in."""

    def eager(*args: P.args, **kwargs: P.kwargs) -> T:
        # Casts cached here would lack a gradient when the caller's training step reused them.
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with torch.inference_mode(False), torch.enable_grad():
                return function(*args, **kwargs)
        finally:
            torch.set_autocast_cache_enabled(cached)

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(eager)(*args, **kwargs)  # type: ignore[no-any-return]
        return eager(*args, **kwargs)

    return wrapped


@contextmanager
def rewinding(*devices: torch.device) -> Generator[list[torch.Generator], None, None]:
    """Give torch's global generators, and put them back as they were after the block."""
    generators = global_generators(*devices)
    states = [generator.get_state() for generator in generators]
    try:
        yield generators
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextmanager
def seeded(seed: int | None, *devices: torch.device) -> Generator[None, None, None]:
    """Draw from ``seed`` inside the block, and leave the global generators as they were.

    The block borrows the global generators so that the seed also governs a randomised model,
    a shuffling loader and the user's own transforms.
    """
    if seed is None:
        yield
        return
    with rewinding(*devices) as generators:
        for generator in generators:
            generator.manual_seed(int(seed))
        yield


def random_state(generators: Iterable[Any] = ()) -> list[Any]:
    """A value that changes with any draw from these generators, or from Python's or NumPy's."""
    _, words, position, *_ = np.random.get_state()  # noqa: NPY002
    states = [
        one.get_state().numpy().tobytes() if isinstance(one, torch.Generator) else _state(one)
        for one in generators
    ]
    return [*states, random.getstate(), np.asarray(words).tobytes(), position]


def _state(generator: Any) -> object:
    # The system's generator has no state, so it counts as always drawn from.
    return object() if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)


def global_generators(*devices: torch.device) -> list[torch.Generator]:
    """Those of the CPU and of these devices."""
    generators = [torch.default_generator]
    for device in dict.fromkeys(devices):
        if device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index or 0])
        elif device.type == "mps":
            generators.append(torch_private.mps_generator())
    return generators
