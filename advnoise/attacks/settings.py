"""The settings that per-image attacks and universal noise share."""

from dataclasses import dataclass
from typing import ClassVar

from advnoise._helpers.settings import check_choice
from advnoise.threat.goal import Target
from advnoise.threat.norms import NORMS, NormName
from advnoise.threat.pixels import Bounds, Normalization, PixelSpace
from advnoise.threat.threat import check_eps


@dataclass(frozen=True, kw_only=True)
class CommonSettings:
    """See :class:`~advnoise.Attack` for what each means."""

    eps: float
    norm: NormName = "linf"
    target: Target | None = None
    bounds: Bounds = (0, 1)
    normalization: Normalization | None = None
    seed: int | None = None

    norms: ClassVar[tuple[str, ...]] = tuple(NORMS)
    """The norms that the algorithm supports."""

    def __init_subclass__(cls) -> None:
        # torch.compile 2.11 hashes the object before it has its fields.
        cls.__hash__ = lambda self: hash(type(self))  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        if self.norm == "l0" and "l0" not in self.norms:
            raise ValueError(
                f"norm must be one of {', '.join(map(repr, self.norms))} for {self.name}. "
                "SigmaZero and SparseRS attack under L0."
            )
        check_choice("norm", self.norm, self.norms)
        check_eps(self.eps, NORMS[self.norm], self.space)
        if not isinstance(self.eps, int | float):  # an array or a tensor of one number
            object.__setattr__(self, "eps", float(self.eps))

    @property
    def space(self) -> PixelSpace:
        return PixelSpace(self.bounds, self.normalization)

    @property
    def name(self) -> str:
        return type(self).__name__
