"""Adversarial attacks, universal noise and robustness figures for PyTorch image classifiers."""

import lazy_loader

# The public names are in __init__.pyi. They load on first use, so `advnoise --help` needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.1.0"
