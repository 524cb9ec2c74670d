"""The settings that per-image attacks and universal noise share."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from advnoise._helpers.docstrings import inherit_arguments
from advnoise._helpers.settings import check_choice, with_settings
from advnoise.models.normalization import normalization_of
from advnoise.threat.goal import Target
from advnoise.threat.norms import NORMS, NormName
from advnoise.threat.pixels import Bounds, Normalization, PixelSpace
from advnoise.threat.threat import check_eps


@dataclass(frozen=True, kw_only=True)
class CommonSettings:
    """The docstring of each subclass gains the arguments that it inherits.

    Args:
        eps: The largest change, in the units of ``bounds``.
        norm: How a change is measured: ``"linf"``, ``"l2"``, ``"l1"`` or, if the attack has it,
            ``"l0"``. L0 counts the pixels that change in any channel (axis 1) or, with under four
            axes, the values.
        target: The class to reach: an index, one index per image, a name that the model knows,
            ``"least_likely"`` or ``"random"``. Without it, any wrong class will do.
        bounds: The range of the pixels.
        normalization: ``(mean, std)``, if the images are already normalised and the model expects
            them so. ``eps`` stays in pixel units, and the images come back normalised.
        seed: Makes the call repeatable, and leaves the global generators untouched.
    """

    eps: float
    norm: NormName = "linf"
    target: Target | None = None
    bounds: Bounds = (0, 1)
    normalization: Normalization | None = None
    seed: int | None = None

    norms: ClassVar[tuple[str, ...]] = tuple(NORMS)
    """The norms that the algorithm supports."""

    def __init_subclass__(cls) -> None:
        inherit_arguments(cls)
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

    def for_models(self, *models: Any) -> Self:
        """These settings, with the normalisation that the models declare."""
        found = normalization_of(*models, given=self.normalization)
        return self if found is self.normalization else with_settings(self, normalization=found)

    @property
    def space(self) -> PixelSpace:
        return PixelSpace(self.bounds, self.normalization)

    @property
    def name(self) -> str:
        return type(self).__name__
