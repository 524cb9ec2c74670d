"""A robustness figure that can be trusted, with nothing to tune."""

from advnoise.attacks.worst_case.attack import WorstCase

__all__ = ["WorstCase"]
