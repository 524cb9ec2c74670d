"""The settings of gradient ascent, which a noise and a patch share."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple, Self

from torch import Tensor, nn

from advnoise._helpers.settings import check_choice, check_count, check_positive
from advnoise.threat.losses import Loss
from advnoise.universal.adam import Adam
from advnoise.universal.augmentations import jitter
from advnoise.universal.base import Universal
from advnoise.universal.pattern import Pattern


class Start(NamedTuple):
    """What one run begins with."""

    pattern: Pattern
    values: Tensor
    adam: Adam
    rate: float
    limits: tuple[Tensor, ...] = ()
    soft_relu: float | None = None


@dataclass(frozen=True, kw_only=True)
class Recipe(Universal):
    """:class:`~advnoise.UniversalNoise` says what each setting means."""

    epochs: int | None = None
    starts: int = 1
    batch_size: int | None = None
    step_size: float | None = None
    betas: tuple[float, float] = (0.5, 0.999)
    anneal: bool = True
    replay: float = 0.5
    equalize: bool | Literal["auto"] = "auto"
    loss: Literal["auto", "margin", "ce"] | Loss = "auto"
    augment: Callable[[Tensor], Tensor] | None = jitter
    shape: Sequence[int] | None = None

    untargeted_loss: ClassVar[str] = "margin"
    """What ``loss="auto"`` stands for on real images, without a target."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("epochs", "starts", "batch_size"):
            check_count(name, getattr(self, name))
        check_positive("step_size", self.step_size)
        if not callable(self.loss):
            check_choice("loss", self.loss, ("auto", "margin", "ce"))
        check_choice("equalize", self.equalize, ("auto", True, False))
        if not 0 <= self.replay < 1:
            raise ValueError(f"replay must lie in [0, 1), not {self.replay}.")
        if self.epochs and self.budget:
            raise ValueError("Give budget or epochs, not both.")

    @property
    def equalizes(self) -> bool:
        """By default only with a target, as it weakened untargeted patches on digits."""
        return self.target is not None if self.equalize == "auto" else self.equalize

    def for_fixed_places(self) -> Self:
        """With the defaults for a network that looks for each thing in one place."""
        return replace(self, augment=None) if self.augment is jitter else self

    @abstractmethod
    def start(self, image: Tensor, networks: Sequence[nn.Module], gradients: int) -> Start:
        """Prepare a run of this many gradients, for images like this batch of one."""
