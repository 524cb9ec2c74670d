"""How well a change made for one network fools the others."""

from advnoise.transfer.matrices import Matrix, matrix

__all__ = ["Matrix", "matrix"]
