"""Keeping a study on disk, so that it can resume."""

import json
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from advnoise import io
from advnoise._helpers.files import read_versioned, write_atomically
from advnoise.data.ranks import Ranks
from advnoise.evaluation.resuming import check_unchanged
from advnoise.universal.fitting import Epoch

STUDY_FORMAT = 2
STATE = "study.json"
TABLES, RESULTS, CURVES, NOISES = "tables.txt", "results.csv", "figure1.png", "figure2.png"


class Store:
    """The study's folder. Rank 0 alone touches it, and tells the others what it holds.

    Args:
        folder: It is checked at once, so that no work is done for results that cannot be kept.
        ranks: All of them make every call.
    """

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.folder, self._ranks = folder, ranks
        self._file = folder / STATE
        self._state: dict[str, Any] = self._ranks.on_rank_0(self._look)

    @property
    def started(self) -> bool:
        """Whether there is a noise to lose. Until there is, the settings may change."""
        return bool(self._state["finished"])

    @property
    def from_format_1(self) -> list[str]:
        """The networks whose noises were fitted under format 1."""
        return [name for name, entry in self._state["finished"].items() if entry["format"] == 1]

    def open(self, settings: dict[str, Any], format_1_images: Callable[[], str]) -> None:
        """Begin or resume with these settings, and bring an older format up to date."""
        settings = json.loads(json.dumps(settings))
        stored, expected = self._state["settings"], settings
        if self._state["format"] == 1:
            expected = {key: settings[key] for key in stored} | {"images": format_1_images()}
            for entry in self._state["finished"].values():
                entry["format"] = 1
        if self.started:
            check_unchanged(self.folder, "study", stored, expected)
        self._state |= {"format": STUDY_FORMAT, "settings": settings}
        self._ranks.on_rank_0(self._commit)

    def read(self, name: str) -> tuple[Tensor, list[Epoch]] | None:
        if (entry := self._state["finished"].get(name)) is None:
            return None
        noise = self._ranks.on_rank_0(lambda: io.load_noise(self.folder / entry["file"]).noise)
        history = [
            Epoch(start, epoch, objective, {int(k): rate for k, rate in error.items()})
            for start, epoch, objective, error in entry["history"]
        ]
        return noise, history

    def write(
        self, name: str, noise: Tensor, history: list[Epoch], eps: float
    ) -> tuple[Tensor, list[Epoch]]:
        finished = self._state["finished"]
        file = f"noise-{len(finished) + 1}-{re.sub(r'[^A-Za-z0-9.]+', '_', name)[:60]}.safetensors"
        finished[name] = {"file": file, "history": history, "format": STUDY_FORMAT}
        if self._ranks.rank == 0:
            io.save_noise(noise, self.folder / file, eps=eps, source=name)
            self._commit()
        return noise, history

    def _look(self) -> dict[str, Any]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise type(error)(
                f"Cannot write to {self.folder} ({error.strerror}). Choose another folder."
            ) from None
        if not self._file.exists():
            if any(not path.name.startswith(".") for path in self.folder.iterdir()):
                raise FileExistsError(
                    f"{self.folder} holds other files. Give the study a folder of its own."
                )
            return {"format": STUDY_FORMAT, "settings": {}, "finished": {}}
        for path in (self.folder / name for name in (TABLES, RESULTS, CURVES, NOISES)):
            if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
                raise PermissionError(f"Cannot write {path}. Move it away.")
        return read_versioned(self._file, "format", STUDY_FORMAT)

    def _commit(self) -> None:
        write_atomically(self._file, json.dumps(self._state, indent=1).encode())
