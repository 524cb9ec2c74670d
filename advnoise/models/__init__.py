"""Networks by name, and modules that wrap networks. All of them take images in [0, 1]."""

from advnoise.models.loading import PAPER_NETWORKS, input_shape, load
from advnoise.models.pretrained import imagenet_class_names
from advnoise.models.resizing import Resizing
from advnoise.models.restriction import Restricted
from advnoise.models.straight_through import StraightThrough
from advnoise.models.wrappers import Ensemble, Preprocessed

__all__ = [
    "PAPER_NETWORKS",
    "Ensemble",
    "Preprocessed",
    "Resizing",
    "Restricted",
    "StraightThrough",
    "imagenet_class_names",
    "input_shape",
    "load",
]
