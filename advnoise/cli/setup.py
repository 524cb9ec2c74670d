"""From parsed options to the library's objects."""

import os
import sys
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

import advnoise
from advnoise.auditing.gate import Gate
from advnoise.cli.options import Method, class_or_name, per_channel
from advnoise.data.ranks import rank
from advnoise.models.builders import names_function
from advnoise.models.loading import names_clip
from advnoise.tables import Tabular

_GATE_FAILED = 3  # an error is 1, and a wrong use of the command 2


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    batch_size: int
    as_json: bool

    @property
    def workers(self) -> int:
        """On a CPU, workers would only take cores from the model."""
        return 0 if self.device.type == "cpu" else min(8, os.cpu_count() or 1)

    @property
    def writes(self) -> bool:
        """Rank 0 alone prints and saves, so other nodes need not have the place."""
        return rank() == 0

    def model(
        self,
        name: str,
        weights: Path | None = None,
        classes: Path | None = None,
        mean: list[str] | None = None,
        std: list[str] | None = None,
        prompt: list[str] | None = None,
        size: int | None = None,
    ) -> nn.Module:
        sys.path.insert(0, "")  # as with python -m, the user's module may lie in the current folder
        # Any other network keeps its own size, and --size is only that of the files.
        fine_tuned = weights is not None and not names_function(name) and not names_clip(name)
        return advnoise.models.load(
            name,
            weights=weights,
            class_names=classes,
            mean=per_channel(mean),
            std=per_channel(std),
            size=size if fine_tuned else None,
            prompt=prompt or None,
            device=self.device,
        )

    def models(
        self,
        names: list[str],
        weights: list[Path],
        classes: Path | None,
        mean: list[str] | None,
        std: list[str] | None,
        prompt: list[str] | None,
        size: int | None,
    ) -> dict[str, nn.Module]:
        """Several networks, each with those of the options that apply to it."""
        files = _checkpoints(names, weights)
        own = [i for i, name in enumerate(names) if i in files or names_function(name)]
        means, stds = _shared_out("mean", mean, own), _shared_out("std", std, own)
        clips = [name for name in names if prompt and names_clip(name)]
        if not clips:
            refuse("without a CLIP model", prompt=prompt or None)
        networks = {}
        for i, name in enumerate(names):
            texts = prompt if name in clips else None
            network = self.model(
                name, files.get(i), classes, means.get(i), stds.get(i), texts, size
            )
            networks[f"{name} ({files[i]})" if i in files else name] = network
        return networks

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
        self.tell(f"Only the data set's {len(classes)} classes compete, as is usual for it.")
        return advnoise.models.Restricted(model, classes)

    def show(self, result: Tabular) -> None:
        if self.writes:
            print(result.to_json() if self.as_json else result)

    def tell(self, note: object) -> None:
        """On standard error, so that the output stays JSON."""
        if self.writes:
            print(note, file=sys.stderr)

    def enforce(self, gate: Gate | None) -> None:
        """Say how ``--fail-under`` came out, and exit if it failed."""
        if gate is not None and self.writes:  # torchrun ends all ranks once one has failed
            self.tell(gate)
            if gate.outcome != "passed":
                sys.exit(_GATE_FAILED)


@contextmanager
def runtime(device: str | None, batch_size: int, as_json: bool) -> Generator[Runtime, None, None]:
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
    name = method.name if method else "PGD"
    build = getattr(advnoise if hasattr(advnoise, name) else advnoise.transfer, name)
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


def _checkpoints(names: list[str], weights: list[Path]) -> dict[int, Path]:
    """The file of each model that has one, by its place."""
    functions = [i for i, name in enumerate(names) if names_function(name)]
    places = functions if len(weights) == len(functions) else range(len(names))
    if weights and len(weights) != len(places):
        raise ValueError(
            f"Give --weights once for each of the {len(names)} models, with - for one that keeps "
            f"its own, or once for each of the {len(functions)} functions among them."
        )
    return {i: path for i, path in zip(places, weights, strict=False) if str(path) != "-"}


def _shared_out(option: str, values: list[str] | None, own: list[int]) -> dict[int, list[str]]:
    """An option's value for each of the user's own models."""
    if not values:
        return {}
    if not own:
        refuse("without a function or --weights", **{option: values})
    if len(values) not in (1, len(own)):
        raise ValueError(f"Give --{option} once, or once for each of your own {len(own)} models.")
    return {i: [value] for i, value in zip(own, cycle(values))}
