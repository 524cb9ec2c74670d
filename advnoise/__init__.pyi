from . import data, experiment, io, metrics, models, plot, training, transfer
from .attacks.auto_attack import AutoAttack
from .attacks.base import Attack, Custom, Result
from .attacks.black_box.cgba import CGBA
from .attacks.black_box.one_pixel import OnePixel
from .attacks.black_box.rays import RayS
from .attacks.black_box.sparse_rs import SparseRS
from .attacks.black_box.square import Square
from .attacks.compose import Cascade, Restarts
from .attacks.functional import (
    apgd,
    auto_attack,
    bim,
    carlini_wagner,
    cgba,
    deepfool,
    fab,
    fgsm,
    fmn,
    lbfgs,
    one_pixel,
    pgd,
    rays,
    sigma_zero,
    sparse_rs,
    square,
    targeted_bim,
    worst_case,
)
from .attacks.gradient.apgd import APGD
from .attacks.gradient.bim import BIM, FGSM, PGD
from .attacks.minimal.carlini_wagner import CarliniWagner
from .attacks.minimal.deepfool import DeepFool
from .attacks.minimal.fab import FAB
from .attacks.minimal.fmn import FMN
from .attacks.minimal.lbfgs import LBFGS
from .attacks.minimal.sigma_zero import SigmaZero
from .attacks.transforms import DiverseInputs, Momentum, Smoothing
from .attacks.worst_case import WorstCase
from .backends.network import NoGradientError
from .backends.options import speed
from .engine.diagnostics import AdvnoiseWarning
from .engine.search import Search
from .evaluation.comparison import Comparison, compare
from .evaluation.evaluate import evaluate
from .evaluation.report import Curve, Report
from .export import attack_folder
from .threat.noise import apply_noise
from .universal.augmentations import ResizeCropRotate
from .universal.deepfool import DeepFoolNoise
from .universal.fitting import Fit, FitInterrupted
from .universal.gradient import UniversalNoise, universal_noise

__version__: str

__all__ = [
    "APGD",
    "BIM",
    "CGBA",
    "FAB",
    "FGSM",
    "FMN",
    "LBFGS",
    "PGD",
    "AdvnoiseWarning",
    "Attack",
    "AutoAttack",
    "CarliniWagner",
    "Cascade",
    "Comparison",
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
    "RayS",
    "Report",
    "ResizeCropRotate",
    "Restarts",
    "Result",
    "Search",
    "SigmaZero",
    "Smoothing",
    "SparseRS",
    "Square",
    "UniversalNoise",
    "WorstCase",
    "apgd",
    "apply_noise",
    "attack_folder",
    "auto_attack",
    "bim",
    "carlini_wagner",
    "cgba",
    "compare",
    "data",
    "deepfool",
    "evaluate",
    "experiment",
    "fab",
    "fgsm",
    "fmn",
    "io",
    "lbfgs",
    "metrics",
    "models",
    "one_pixel",
    "pgd",
    "plot",
    "rays",
    "sigma_zero",
    "sparse_rs",
    "speed",
    "square",
    "targeted_bim",
    "training",
    "transfer",
    "universal_noise",
    "worst_case",
]
