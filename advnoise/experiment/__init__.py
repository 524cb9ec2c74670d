"""The whole study of Karpenko and Ovchinnikov (2021) as one call."""

from advnoise.experiment.results import Study
from advnoise.experiment.run import study

__all__ = ["Study", "study"]
