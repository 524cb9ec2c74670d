"""As in ``attacks/signatures.py``, for the functions that fit one change for all images."""

from collections.abc import Callable
from typing import Generic, Protocol

from torch import Tensor

from advnoise._helpers.docstrings import spell_out
from advnoise.attacks.signatures import Function, Settings
from advnoise.data.loaders import Loader
from advnoise.data.ranks import Distributed
from advnoise.universal.base import Sources, Universal


class FitFunction(Protocol[Settings]):
    def __call__(
        self,
        model: Sources,
        loader: Loader | None = None,
        progress: bool | None = None,
        distributed: Distributed = True,
        *args: Settings.args,
        **settings: Settings.kwargs,
    ) -> Tensor: ...


class RecipeOf(Generic[Settings]):
    def __init__(self, build: Callable[Settings, Universal]) -> None:
        self.build = build

    def __call__(self, function: Function) -> Function | FitFunction[Settings]:
        spell_out(function, self.build)
        return function
