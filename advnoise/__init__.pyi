# Jedi takes a name in a stub for public only if it is written `X as X`.
from . import data as data, experiment as experiment, io as io, metrics as metrics, models as models, plot as plot, training as training, transfer as transfer
from .attacks.auto_attack import AutoAttack as AutoAttack
from .attacks.base import Attack as Attack, Custom as Custom, Result as Result
from .attacks.black_box.cgba import CGBA as CGBA
from .attacks.black_box.one_pixel import OnePixel as OnePixel
from .attacks.black_box.rays import RayS as RayS
from .attacks.black_box.sparse_rs import SparseRS as SparseRS
from .attacks.black_box.square import Square as Square
from .attacks.compose import Cascade as Cascade, Restarts as Restarts
from .attacks.functional import apgd as apgd, auto_attack as auto_attack, bim as bim, carlini_wagner as carlini_wagner, cgba as cgba, deepfool as deepfool, fab as fab, fgsm as fgsm, fmn as fmn, lbfgs as lbfgs, one_pixel as one_pixel, pgd as pgd, rays as rays, sigma_zero as sigma_zero, sparse_rs as sparse_rs, square as square, targeted_bim as targeted_bim, worst_case as worst_case
from .attacks.gradient.apgd import APGD as APGD
from .attacks.gradient.bim import BIM as BIM, FGSM as FGSM, PGD as PGD
from .attacks.minimal.carlini_wagner import CarliniWagner as CarliniWagner
from .attacks.minimal.deepfool import DeepFool as DeepFool
from .attacks.minimal.fab import FAB as FAB
from .attacks.minimal.fmn import FMN as FMN
from .attacks.minimal.lbfgs import LBFGS as LBFGS
from .attacks.minimal.sigma_zero import SigmaZero as SigmaZero
from .attacks.transforms import DiverseInputs as DiverseInputs, Momentum as Momentum, Smoothing as Smoothing
from .attacks.worst_case import WorstCase as WorstCase
from .backends.network import NoGradientError as NoGradientError
from .backends.options import speed as speed
from .engine.diagnostics import AdvnoiseWarning as AdvnoiseWarning
from .engine.search import Search as Search
from .evaluation.comparison import Comparison as Comparison, compare as compare
from .evaluation.evaluate import evaluate as evaluate
from .evaluation.report import Curve as Curve, Report as Report
from .export import attack_folder as attack_folder
from .threat.noise import apply_noise as apply_noise
from .threat.patch import Patch as Patch, Placement as Placement, apply_patch as apply_patch
from .universal.augmentations import ResizeCropRotate as ResizeCropRotate
from .universal.deepfool import DeepFoolNoise as DeepFoolNoise
from .universal.fitting import Fit as Fit, FitInterrupted as FitInterrupted
from .universal.gradient import UniversalNoise as UniversalNoise, universal_noise as universal_noise
from .universal.patch import UniversalPatch as UniversalPatch, universal_patch as universal_patch

__version__: str
