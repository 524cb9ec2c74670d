"""From the names that people give classes to the model's own indices."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache

from advnoise.data.class_names import ClassNames, plain_number
from advnoise.data.imagenet import IMAGENET_CLASSES, imagenet_indices, wordnet_id
from advnoise.models.pretrained import has_background

_GIVE_NAMES = "Give the names in output order (class_names=, or --classes)."


@dataclass(frozen=True)
class Classes:
    """What is known of a model's outputs.

    Attributes:
        names: One per output.
        count: The number of outputs.
        listed_ids: The WordNet ids that the data set lists, present or not.
    """

    names: Sequence[str] | None
    count: int | None
    listed_ids: Collection[str] = ()

    @property
    def are_imagenet(self) -> bool:
        """Whether they may be ImageNet's."""
        return self.count in (None, IMAGENET_CLASSES)

    def are_named_by(self, folders: Collection[str]) -> bool:
        """Whether these folders all bear a class's name or WordNet id."""
        table, ids = ClassNames(self.names or ()), self._wordnet_indices(folders)
        return all(table.matches(name) or wordnet_id(name) in ids for name in folders)

    def of_folders(self, folders: Collection[str]) -> dict[str, int]:
        """The model's index for each class folder."""
        # A model that has no names, and one output per folder, was trained on them in sorted order.
        if self.names is None and self.count == len(folders):
            if all(map(str.isdigit, folders)) and sorted(folders) != sorted(folders, key=int):
                raise ValueError(
                    "The folders' numbers and their sorted order (0, 1, 10, ...) disagree, and a "
                    f"model may follow either. {_GIVE_NAMES}"
                )
            return {name: index for index, name in enumerate(sorted(folders))}
        if self.names is None and not all(wordnet_id(n) or n.isdigit() for n in folders):
            raise ValueError(
                f"The {len(folders)} class folders cannot be matched to the outputs of a model "
                f"that has no class names. {_GIVE_NAMES}"
            )
        index_of = self.lookup(folders)
        return {name: index_of(name) for name in sorted(folders)}

    def lookup(self, labels: Collection[str]) -> Callable[[str], int]:
        """A function from each of a data set's labels (name, WordNet id or number) to its index."""
        spelt = {label: plain_number(label) for label in labels}
        table, ids = ClassNames(self.names or (), labels), self._wordnet_indices(labels)
        # Numbers are all names or all indices: a mixture would be shifted in part.
        numbers_are_names = any(
            table.matches(name) - {int(name)} for name in spelt.values() if name.isdecimal()
        )

        @cache
        def index_of(label: str) -> int:
            name, synset = label if table.matches(label) else spelt[label], wordnet_id(label)
            if synset in ids:
                return ids[synset]
            if table.matches(name):
                return table.index(name)
            if name.isdecimal() and numbers_are_names:
                raise ValueError(
                    f"No class is named {name!r}, but other labels are names of classes. If they "
                    "are indices, give them in a CSV column headed 'class_index'."
                )
            if name.isdecimal():
                return self.numbered(name)
            if synset and self.are_imagenet:
                raise ValueError(f"{synset} is not one of ImageNet's 1,000 classes.")
            if self.names is None:
                raise ValueError(f"The model has no class names to find {name!r} in. {_GIVE_NAMES}")
            return table.index(name)

        return index_of

    def numbered(self, label: str, first: int = 0) -> int:
        """The index for a number that counts the outputs from ``first``."""
        if not (number := plain_number(label)).isdecimal():
            raise ValueError(f"{label!r} is not a class index.")
        index = int(number) - first
        if index < 0:
            raise ValueError(
                f"Class {number} is out of range: NIPS 2017's TrueLabel counts from {first}. If "
                "these labels count from 0, head the column 'label'."
            )
        if self.count is not None and index >= self.count:
            hint = " If the labels count from 1, subtract 1." if int(number) == self.count else ""
            raise ValueError(
                f"Class {index} is out of range: the model has 0 to {self.count - 1}.{hint}"
            )
        return index

    def _wordnet_indices(self, labels: Collection[str]) -> dict[str, int]:
        own = [wordnet_id(str(name)) for name in self.names or ()]
        if own and all(own) and len(set(own)) == len(own):
            return {synset: index for index, synset in enumerate(own) if synset}
        # As with class folders, one output per id means sorted order: Tiny-ImageNet has 200.
        ids = {*self.listed_ids, *filter(None, map(wordnet_id, labels))}
        if self.names is None and len(ids) == self.count:
            return {synset: index for index, synset in enumerate(sorted(ids))}
        if has_background(self.names or ()):
            return {synset: index + 1 for synset, index in imagenet_indices().items()}
        return imagenet_indices() if self.are_imagenet else {}
