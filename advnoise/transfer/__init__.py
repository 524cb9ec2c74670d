"""How well a change made for one network fools the others, and attacks that are made to."""

from advnoise.attacks.transforms import BlockShuffle, Fade, Zoom
from advnoise.transfer.matrices import Matrix, matrix
from advnoise.transfer.recipe import TransferAttack, attack

__all__ = ["BlockShuffle", "Fade", "Matrix", "TransferAttack", "Zoom", "attack", "matrix"]
