"""What the attacks that only query the model have in common."""

from dataclasses import dataclass
from typing import ClassVar

from advnoise._helpers.settings import check_count
from advnoise.attacks.base import Attack


@dataclass(frozen=True, kw_only=True)
class BlackBoxAttack(Attack):
    """An attack that takes no gradients, and so may be limited by its queries.

    Args:
        budget: The most queries for one image, as :attr:`Result.queries` counts them: with the
            clean image and the confirmation of the result. It holds for one run, and
            :func:`evaluate` makes one for each ``topk`` and ``eps``.
    """

    budget: int | None = None

    stops_early: ClassVar[bool] = True
    reserved: ClassVar[int] = 2
    """The queries that are not the search's: the clean image and the confirmation."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("budget", self.budget, least=self.reserved + 1)

    def search_queries(self, default: int) -> int:
        """How many queries the search may make of each image: ``default``, without a budget."""
        return default if self.budget is None else self.budget - self.reserved

    def check_steps(self, steps: int | None) -> None:
        """For an attack whose length may also be given as ``steps``."""
        check_count("steps", steps)
        if steps is not None and self.budget is not None:
            raise ValueError(f"steps and budget both set the length of {self.name}. Give one.")
