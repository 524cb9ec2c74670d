"""How well a fit did, beside a random change of the same size."""

from typing import NamedTuple

from advnoise.tables import percent

# Of the images that a random change leaves, a fit that is worth using wins many more than this.
_LEAST_GAIN = 0.1


class Score(NamedTuple):
    """Shares of held-out images, as the mean over the source networks."""

    success: float
    """The share that is predicted as the target or, without one, wrongly."""
    random_success: float
    """The same under the noise with random signs, or under a patch of random pixels."""
    images: int

    def __str__(self) -> str:
        return (
            f"succeeds on {percent(self.success)} % of {self.images} held-out images "
            f"(random: {percent(self.random_success)} %)"
        )

    @property
    def warnings(self) -> list[str]:
        if self.success - self.random_success >= _LEAST_GAIN * (1 - self.random_success):
            return []
        return [
            f"The fit does little better than a random change of its size: it succeeds on "
            f"{percent(self.success)} % of the images tried, and that on "
            f"{percent(self.random_success)} %. This does not show that the model is robust. Try a "
            "larger budget, several starts or, if there is one, another target."
        ]
