"""From parsed options to the library's objects."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

import advnoise
from advnoise.cli.options import Method, class_or_name
from advnoise.data.class_names import read_class_names
from advnoise.data.ranks import rank
from advnoise.models.loading import names_function
from advnoise.tables import Tabular


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    batch_size: int
    as_json: bool

    @property
    def workers(self) -> int:
        """On a CPU, workers would only take cores from the model."""
        return 0 if self.device.type == "cpu" else min(8, os.cpu_count() or 1)

    def model(
        self, name: str, weights: Path | None = None, classes: Path | None = None
    ) -> nn.Module:
        sys.path.insert(0, "")  # as with python -m, the user's module may lie in the current folder
        model = advnoise.models.load(name, weights=weights, device=self.device)
        if classes is not None:
            vars(model)["class_names"] = read_class_names(classes)
        return model

    def models(
        self, names: list[str], weights: list[Path], classes: Path | None
    ) -> dict[str, nn.Module]:
        own = [index for index, name in enumerate(names) if names_function(name)]
        if weights and len(weights) != len(own):
            raise ValueError(
                f"Give --weights once for each of the {len(own)} module:function models."
            )
        files = dict(zip(own, weights, strict=False))
        return {
            f"{name} ({files[i]})" if i in files else name: self.model(name, files.get(i), classes)
            for i, name in enumerate(names)
        }

    def save(
        self,
        noise: Tensor,
        path: Path,
        recipe: advnoise.UniversalNoise,
        source: str,
        announce: bool = True,
    ) -> None:
        if rank() == 0:
            facts: dict[str, Any] = {"eps": recipe.radius, "norm": recipe.norm, "source": source}
            advnoise.io.save_noise(noise, path, **facts)
            if announce:
                print(json.dumps({"file": str(path)} | facts) if self.as_json else f"Saved {path}")

    def loader(
        self, root: Path, model: nn.Module, labels: Path | None, size: int | None
    ) -> DataLoader[Any]:
        images = advnoise.data.ImageFolder(root, model, labels=labels, size=size)
        return DataLoader(images, self.batch_size, num_workers=self.workers)

    def restricted(self, model: nn.Module, images: Any) -> nn.Module:
        """The model as the usual protocol of a folder, or of its loader, scores it."""
        classes = getattr(images, "dataset", images).scored_classes if images else None
        if classes is None:
            return model
        if rank() == 0:
            note = f"Only the data set's {len(classes)} classes compete, as is usual for it."
            print(note, file=sys.stderr)
        return advnoise.models.Restricted(model, classes)

    def show(self, result: Tabular) -> None:
        if rank() == 0:
            print(result.to_json() if self.as_json else result)


@contextmanager
def runtime(device: str | None, batch_size: int, as_json: bool) -> Iterator[Runtime]:
    """Pick the device and, under torchrun, join the other ranks."""
    chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    launched = dist.is_available() and dist.is_torchelastic_launched()
    if launched:
        if chosen.type == "cuda":
            torch.cuda.set_device(chosen := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        dist.init_process_group("nccl" if chosen.type == "cuda" else "gloo")
    yield Runtime(chosen, batch_size, as_json)
    if launched:
        dist.destroy_process_group()


def given(**settings: Any) -> dict[str, Any]:
    """The options that the user gave, as the library's settings."""
    settings["target"] = class_or_name(settings.get("target"))
    return {name: value for name, value in settings.items() if value is not None}


def attack(method: Method | None, **options: Any) -> advnoise.Attack:
    build = getattr(advnoise, method.name if method else "PGD")
    settings, known = given(**options), {field.name: field for field in fields(build)}
    if foreign := sorted(settings.keys() - known.keys()):
        raise ValueError(f"{build.__name__} has no --{foreign[0].replace('_', '-')}. Leave it out.")
    if "eps" not in settings and not isinstance(known["eps"].default, float):
        raise ValueError(f"{build.__name__} needs a bound, such as --eps 8/255.")
    return build(**settings)  # type: ignore[no-any-return]


def noise(path: Path) -> Tensor:
    """A saved noise, in the units of [0, 1] images."""
    saved = advnoise.io.load_noise(path)
    return saved.noise / (saved.bounds[1] - saved.bounds[0])


def refuse(reason: str, **options: Any) -> None:
    """An option that would be ignored is an error."""
    if unused := given(**options):
        raise ValueError(f"--{next(iter(unused)).replace('_', '-')} has no effect {reason}.")


def check_new(path: Path) -> None:
    if path.exists():
        raise FileExistsError(f"{path} exists already. Choose another --out.")
