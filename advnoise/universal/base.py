"""What all ways to fit a universal noise share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from advnoise._helpers.settings import check_count
from advnoise._helpers.state import entry_point, seeded
from advnoise.attacks.settings import CommonSettings
from advnoise.backends.backend import Backend
from advnoise.data.loaders import Loader
from advnoise.data.ranks import Distributed, Ranks
from advnoise.engine.diagnostics import warn
from advnoise.evaluation.progress import progress_bar
from advnoise.threat.goal import AUTOMATIC_TARGETS, is_per_image
from advnoise.threat.norms import LENGTHS
from advnoise.universal.fitting import Fit, FitInterrupted, Fitting

Sources = nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module]


class _DefaultEps(float):
    """Marks an eps that nobody chose, and that therefore scales with ``bounds``."""


@dataclass(frozen=True, kw_only=True)
class Universal(CommonSettings, ABC):
    """A way to fit one noise or patch for all images.

    Args:
        eps: The bound, in pixel units. By default, 0.05 of the range.
        norm: ``"linf"``, ``"l2"`` or ``"l1"``.
        target: One class for all images, as an index or a name. Without it, any wrong class will
            do.
    """

    eps: float = _DefaultEps(0.05)
    budget: int | None = None

    norms: ClassVar[tuple[str, ...]] = LENGTHS

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("budget", self.budget)
        if self.eps == torch.inf or (isinstance(self.eps, _DefaultEps) and self.norm != "linf"):
            raise ValueError(f"Give a finite eps for norm={self.norm!r}.")
        if isinstance(self.eps, _DefaultEps):
            self.space.check_finite("The default eps")
        automatic = isinstance(self.target, str) and self.target in AUTOMATIC_TARGETS
        if automatic or is_per_image(self.target):
            raise ValueError("A universal fit has one target for all images: an index or a name.")

    @property
    def radius(self) -> float:
        """``eps``, with the default scaled to ``bounds``."""
        return self.eps * (self.space.width if isinstance(self.eps, _DefaultEps) else 1)

    @abstractmethod
    def learn(self, fitting: Fitting, loader: Loader | None) -> None:
        """The algorithm. It keeps the best noise so far in ``fitting.fit``."""

    def fit(self, model: Sources, loader: Loader | None = None, **options: Any) -> Any:
        """Give the noise or patch alone. The arguments are those of :meth:`run`.

        Args:
            model: The source network, or a list or dict of them to fool at once.
            loader: The fitting images. Without them, the fit is data-free.
            options: The other arguments of :meth:`run`.
        """
        return self.run(model, loader, **options).noise

    @entry_point
    def run(
        self,
        model: Sources,
        loader: Loader | None = None,
        *,
        validation_loader: Loader | None = None,
        progress: bool | None = None,
        distributed: Distributed = True,
    ) -> Fit:
        """Fit a noise or patch, and give it with its score and history.

        Args:
            model: The source network, or a list or dict of them to fool at once.
            loader: The fitting images, with or without labels. Without one, the fit is data-free.
            validation_loader: Scored after each epoch. It also chooses among several starts.
            progress, distributed: As for :func:`~advnoise.evaluate`.

        Raises:
            FitInterrupted: On Ctrl-C, with the best noise so far.
        """
        self = self.for_models(*_networks(model))
        ranks = Ranks.of(distributed)
        with ExitStack() as stack:
            backends = [stack.enter_context(Backend.borrow(one)) for one in _networks(model)]
            stack.enter_context(
                seeded(ranks.seed(self.seed), *(c.device for c in backends if c.device))
            )
            bar = stack.enter_context(
                progress_bar(progress, "Fitting noise", self.budget, "gradient")
            )
            fitting = Fitting(backends, self.space, ranks, validation_loader, bar)
            try:
                self.learn(fitting, loader)
            except KeyboardInterrupt:
                if (best := fitting.best_so_far()) is not None:
                    raise FitInterrupted(best) from None
                raise
            if fitting.fit.score:
                bar.set_postfix_str(str(fitting.fit.score))
        for note in fitting.notes():
            warn(note, backends[0].model)
        return fitting.fit


def _networks(model: Sources) -> list[nn.Module]:
    if isinstance(model, Mapping | list | tuple):
        if not model:
            raise ValueError("A universal noise needs at least one source network.")
        return list(model.values() if isinstance(model, Mapping) else model)
    return [model]  # type: ignore[list-item]
