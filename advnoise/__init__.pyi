from . import data, experiment, io, metrics, models, plot, training, transfer
from .attacks.apgd import APGD
from .attacks.base import Attack, Custom, Result
from .attacks.compose import Cascade, Restarts
from .attacks.deepfool import DeepFool
from .attacks.fmn import FMN
from .attacks.functional import (
    apgd,
    bim,
    deepfool,
    fgsm,
    fmn,
    lbfgs,
    one_pixel,
    pgd,
    square,
    targeted_bim,
    worst_case,
)
from .attacks.gradient import BIM, FGSM, PGD
from .attacks.lbfgs import LBFGS
from .attacks.one_pixel import OnePixel
from .attacks.square import Square
from .attacks.transforms import DiverseInputs, Momentum, Smoothing
from .attacks.worst_case import WorstCase
from .core.classifier import NoGradientError
from .core.diagnostics import AdvnoiseWarning
from .core.fast.options import speed
from .core.search import Search
from .evaluation import evaluate
from .export import attack_folder
from .noise import apply_noise
from .report import Curve, Report
from .universal.augmentations import ResizeCropRotate
from .universal.base import Fit, FitInterrupted
from .universal.deepfool import DeepFoolNoise
from .universal.gradient import UniversalNoise, universal_noise

__version__: str

__all__ = [
    "APGD",
    "BIM",
    "FGSM",
    "FMN",
    "LBFGS",
    "PGD",
    "AdvnoiseWarning",
    "Attack",
    "Cascade",
    "Curve",
    "Custom",
    "DeepFool",
    "DeepFoolNoise",
    "DiverseInputs",
    "Fit",
    "FitInterrupted",
    "Momentum",
    "NoGradientError",
    "OnePixel",
    "Report",
    "ResizeCropRotate",
    "Restarts",
    "Result",
    "Search",
    "Smoothing",
    "Square",
    "UniversalNoise",
    "WorstCase",
    "apgd",
    "apply_noise",
    "attack_folder",
    "bim",
    "data",
    "deepfool",
    "evaluate",
    "experiment",
    "fgsm",
    "fmn",
    "io",
    "lbfgs",
    "metrics",
    "models",
    "one_pixel",
    "pgd",
    "plot",
    "speed",
    "square",
    "targeted_bim",
    "training",
    "transfer",
    "universal_noise",
    "worst_case",
]
