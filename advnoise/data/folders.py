"""A folder of images as a data set whose labels are the model's own indices."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from advnoise._helpers.freezing import frozen
from advnoise._helpers.state import entry_point
from advnoise.data import layouts
from advnoise.data.class_names import in_output_order
from advnoise.data.classes import Classes
from advnoise.data.imagenet import scored_classes
from advnoise.data.images import read_image, shared_bits
from advnoise.data.label_files import read_labels
from advnoise.models import input_shape, outputs
from advnoise.models.exported import static_batch_size
from advnoise.models.normalization import check_takes_files
from advnoise.models.resizing import resizing_of


class ImageFolder(Dataset[Tensor | tuple[Tensor, int]]):
    """The images under a folder, as ``(image, label)`` or, if they have no labels, bare images.

    Labels come from a label file if there is one, and otherwise from class folders. A class is
    given by its name, its WordNet id or its index, and only some classes need be present.

    Args:
        root: The folder, or one image. If it holds splits, as ImageNet's does, ``val`` is read.
        model: Gives the image size and its resizing, the channels and the classes.
        labels: A CSV or text file of file names and labels. By default, one that lies in
            ``root``, or beside it and is named after it.
        size: As for :func:`read_image`. By default the model's, or else the images' own.
        class_names: The names of the model's outputs in order, if it does not know them. A dict
            between names and indices will do too.
        bits: As for :func:`read_image`. By default, one depth that holds all the images.

    Attributes:
        paths: The image files, sorted.
        labels: Their classes, or None.
        scored_classes: For ImageNet-A and -R, the classes to give to
            :class:`~advnoise.models.Restricted`. Otherwise None.

    Example:
        >>> dataset = advnoise.data.ImageFolder(photos, class_names=["dog", "bird", "cat"])
        >>> [path.parent.name for path in dataset.paths], dataset.labels
        (['cat', 'dog'], [2, 0])
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        model: nn.Module | None = None,
        *,
        labels: str | os.PathLike[str] | None = None,
        size: int | Sequence[int] | None = None,
        class_names: Sequence[str] | Mapping[int, str] | Mapping[str, int] | None = None,
        bits: int | None = None,
    ) -> None:
        check_takes_files(model)
        given = Path(root)
        if not given.exists():
            raise FileNotFoundError(f"There is no folder or image at {given}.")
        self.single = given.is_file()
        self.root = given.parent if self.single else layouts.split(given)
        self.paths = [given] if self.single else layouts.image_files(self.root)
        if not self.paths:
            raise ValueError(f"There are no images in {self.root}.")
        self.channels, own_size = (3, None) if model is None else input_shape(model, size)
        self.size = size or own_size
        self.resizing = resizing_of(model) if self.size else None
        self._stated_bits = bits
        self._shape = self._read(0).shape

        names = getattr(model, "class_names", None) if class_names is None else class_names
        self.class_names = None if names is None else in_output_order(names) or None
        count = len(self.class_names) if self.class_names else self._count_classes(model)
        if self.class_names:
            self._check_count(model, len(self.class_names))
        classes = Classes(self.class_names, count, layouts.listed_wordnet_ids(self.root))
        table = Path(labels) if labels else None
        if table is None and not self.single:
            table = layouts.label_file(self.root, self.paths)
        self.labels = (
            read_labels(table, self.root, self.paths, classes)
            if table
            else layouts.folder_labels(self.root, self.paths, classes)
        )
        self.scored_classes = (
            scored_classes(self.root, self.labels) if self.labels and classes.are_imagenet else None
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor | tuple[Tensor, int]:
        image = self._read(index)
        if self.size is None and image.shape != self._shape:
            raise ValueError(
                f"{self.paths[index]} and {self.paths[0]} differ in size. Give the size that the "
                "model takes (size=, or --size)."
            )
        return image if self.labels is None else (image, self.labels[index])

    @cached_property
    def bits(self) -> int | None:
        """Found when the first deep image is read, because it opens every file."""
        return self._stated_bits or shared_bits(self.paths)

    def _read(self, index: int) -> Tensor:
        path = self.paths[index]
        return read_image(
            path, self.size, self.channels, bits=lambda: self.bits, resizing=self.resizing
        )

    def _check_count(self, model: nn.Module | None, names: int) -> None:
        """One name too many at the top of a list would shift every label."""
        count = None
        with suppress(RuntimeError, AssertionError):  # it may take one batch size only
            count = self._count_classes(model)
        if count not in (None, max(names, 2)):
            raise ValueError(
                f"There are {names} class names, but the model has {count} classes. Give one name "
                "for each, with no heading and no 'background' that the model lacks."
            )

    @entry_point
    def _count_classes(self, model: nn.Module | None) -> int | None:
        if model is None:
            return None
        with frozen(model) as (network, _):
            weights = (weight for weight in network.parameters() if weight.is_floating_point())
            count = static_batch_size(network) or 2
            black = next(weights, torch.empty(0)).new_zeros(count, *self._shape)
            return max(outputs.scores(network(black), len(black)).shape[1], 2)
