"""Pieces for your own training loop. Attacks run in eval mode, and the update in yours."""

from advnoise.training.layers import AddNoise, AddPatch, UniversalLayer
from advnoise.training.losses import adversarial_loss, fast_fgsm, trades_loss

__all__ = ["AddNoise", "AddPatch", "UniversalLayer", "adversarial_loss", "fast_fgsm", "trades_loss"]
