"""Networks by name, and modules that wrap networks."""

from advnoise.models.loading import PAPER_NETWORKS, load
from advnoise.models.normalization import declare_normalization, normalization_of
from advnoise.models.pretrained import imagenet_class_names
from advnoise.models.resizing import Resizing
from advnoise.models.restriction import Restricted
from advnoise.models.straight_through import StraightThrough
from advnoise.models.wrappers import Ensemble, Preprocessed, input_shape

__all__ = [
    "PAPER_NETWORKS",
    "Ensemble",
    "Preprocessed",
    "Resizing",
    "Restricted",
    "StraightThrough",
    "declare_normalization",
    "imagenet_class_names",
    "input_shape",
    "load",
    "normalization_of",
]
