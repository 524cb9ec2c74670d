"""Decorators that tell ``help`` and type checkers which attack's ``**settings`` a function takes.

Each gives back a union, of which a call must fit both halves. The function itself keeps its
docstring in an editor, and is what Jedi reads. The protocol adds the settings' names and types.
"""

from collections.abc import Callable
from typing import Generic, ParamSpec, Protocol, TypeVar

from torch import Tensor

from advnoise._helpers.docstrings import spell_out
from advnoise.attacks.base import Attack
from advnoise.models.function import Model
from advnoise.threat.goal import Target
from advnoise.threat.labels import Labels

Settings = ParamSpec("Settings")
Function = TypeVar("Function", bound=Callable[..., Tensor])


class AttackFunction(Protocol[Settings]):
    def __call__(
        self,
        model: Model,
        images: Tensor,
        labels: Labels | None = None,
        *args: Settings.args,
        **settings: Settings.kwargs,
    ) -> Tensor: ...


class TargetedFunction(Protocol[Settings]):
    def __call__(
        self,
        model: Model,
        images: Tensor,
        target: Target,
        *args: Settings.args,
        **settings: Settings.kwargs,
    ) -> Tensor: ...


class SettingsOf(Generic[Settings]):
    def __init__(self, build: Callable[Settings, Attack]) -> None:
        self.build = build

    def __call__(self, function: Function) -> Function | AttackFunction[Settings]:
        spell_out(function, self.build, Attack.__call__)
        return function


class TargetedSettingsOf(SettingsOf[Settings]):
    def __call__(self, function: Function) -> Function | TargetedFunction[Settings]:  # type: ignore[override]
        super().__call__(function)
        return function
