"""Attacks made of attacks."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from advnoise._helpers.settings import check_choice, check_count
from advnoise.attacks.base import AnyAttack, Attack, Custom, as_attack
from advnoise.engine.search import Search, Stage


@dataclass(frozen=True, init=False)
class Cascade(Attack):
    r"""Run attacks in turn, each from the originals of the images that still stand.

    Each image keeps its worst case or, if all stages seek the smallest change, its smallest. The
    stages must agree on the norm, the bounds and the goal.
    ``eps`` is the largest of theirs, and the first seed among them seeds the whole cascade.

    With :math:`u_s` the result of stage s and m the margin, an image gets the first success, or
    else

    .. math:: \text{argmax}_{u \in \{x, u_1, u_2, \ldots\}} m(u)

    Args:
        stages: Attack objects, or functions ``(model, images, labels) -> images``.
        settings: Any setting of :class:`Attack`, to hold for all stages.

    Example:
        >>> cheap, thorough = advnoise.FGSM(eps=4 / 255), advnoise.APGD(eps=4 / 255, steps=20)
        >>> result = advnoise.Cascade(cheap, thorough).run(model, images, labels)
    """

    stages: tuple[Attack, ...]

    def __init__(self, *stages: AnyAttack | Sequence[AnyAttack], **settings: Any) -> None:
        groups = [*stages, settings.pop("stages", ())]
        attacks = tuple(
            as_attack(stage)
            for group in groups
            for stage in (group if isinstance(group, Sequence) else [group])
        )
        if not attacks:
            raise ValueError("A cascade needs at least one attack.")
        object.__setattr__(self, "stages", attacks)
        Attack.__init__(self, **_shared_settings(attacks, settings))

    @property
    def draws(self) -> int:
        return max(getattr(stage, "draws", 1) for stage in self.stages)

    @property
    def needs_draws(self) -> bool:
        return any(stage.needs_draws for stage in self.stages)

    @property
    def follows_k(self) -> bool:
        return any(stage.follows_k for stage in self.stages)

    @property
    def takes_any_batch(self) -> bool:
        return super().takes_any_batch and all(stage.takes_any_batch for stage in self.stages)

    @property
    def seeks_smallest(self) -> bool:  # type: ignore[override]
        return all(stage.seeks_smallest for stage in self.stages)

    @property
    def needs_scores(self) -> bool:  # type: ignore[override]
        return any(stage.needs_scores for stage in self.stages)

    @property
    def stops_early(self) -> bool:  # type: ignore[override]
        return not self.seeks_smallest

    def perturb(self, search: Search) -> Tensor:
        by_norm = self.seeks_smallest and not search.stopping
        stages, widest = search.branch(None, enough=0) if by_norm else search, _widest(self.stages)
        for stage in self.stages:
            share = stage.eps / widest if stage.eps < widest else 1
            stages.delegate(partial(_answer, stage), eps=share * search.threat.eps)
            search.stages.append(Stage(stage.name, stages.robust()))
        search.gradients = stages.gradients
        return stages.best.points


class Restarts(Cascade):
    """Run a randomised attack several times, on the images that still stand.

    Args:
        attack: An attack object or a function, with a random start of its own.
        restarts: The most runs for one image.
        settings: Any setting of :class:`Attack`, to hold for all runs.

    Example:
        >>> attack = advnoise.Restarts(advnoise.PGD(eps=4 / 255, seed=0), 5)
    """

    def __init__(
        self, attack: AnyAttack | None = None, restarts: int = 10, **settings: Any
    ) -> None:
        check_count("restarts", restarts)
        super().__init__([] if attack is None else [attack] * restarts, **settings)


def _answer(stage: Attack, search: Search, _: object) -> Tensor:
    return stage.answer(search)


def _widest(stages: Sequence[Attack]) -> float:
    return max((stage.eps for stage in stages if stage.eps < torch.inf), default=torch.inf)


def _shared_settings(stages: Sequence[Attack], given: dict[str, Any]) -> dict[str, Any]:
    seed = next((stage.seed for stage in stages if stage.seed is not None), None)
    settings = {"eps": _widest(stages), "seed": seed} | given
    # A bare function states no settings, so it follows the other stages.
    stating = [s for s in stages if not (isinstance(s, Custom) and s.eps == torch.inf)] or stages
    for name in {field.name for field in fields(Attack)} - settings.keys():
        first, *others = (getattr(stage, name) for stage in stating)
        if any(other is not first and _plain(other) != _plain(first) for other in others):
            raise ValueError(f"The stages disagree on {name}. Give them all the same.")
        settings[name] = first
    for stage in stages:
        check_choice(f"The norm of {stage.name}", settings["norm"], stage.norms)
    return settings


def _plain(setting: Any) -> Any:
    """A setting as lists and numbers, which compare with ``==``."""
    if isinstance(setting, tuple | list):
        return [_plain(part) for part in setting]
    return setting.tolist() if hasattr(setting, "tolist") else setting
