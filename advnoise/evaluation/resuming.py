"""Keeping a walk on disk part by part, so that it can resume after any kind of end.

Each rank has a folder of its own, and holds its lock. Every file is written whole or not at all,
and a part that cannot be read all the same is done again.
"""

import base64
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from torch import Tensor

from advnoise._helpers.files import DamagedError, check_writable, read_versioned, remove_drafts
from advnoise.backends.backend import Backend
from advnoise.backends.facts import logit_error, logit_tolerance
from advnoise.data.loaders import Batch
from advnoise.data.ranks import Ranks
from advnoise.data.source import Source
from advnoise.evaluation import saving
from advnoise.evaluation.baseline import Baseline
from advnoise.evaluation.provenance import described
from advnoise.evaluation.report import Curve, Report, decoded, encoded
from advnoise.threat.labels import as_labels

REPORT, _STATE = "report.json", "run.json"
# A killed process's loader workers may keep its lock for the five seconds that they take to notice.
LOCK_SECONDS = 8
_ANSWERS = 16  # ours: the images whose logits tell a model from another


def check_unchanged(folder: Path, kind: str, stored: dict[str, Any], given: dict[str, Any]) -> None:
    if changed := [key for key, value in given.items() if stored.get(key) != value]:
        raise _refusal(folder, kind, " and ".join(changed))


class Done(NamedTuple):
    """A part's rows, and the state in which it left whatever the next part depends on."""

    reports: list[Report]
    seconds: float
    announced: int
    """The passes announced to the back end, which decide when it takes a faster route."""
    draws: list[str]
    """The states of the seeded generators."""

    @classmethod
    def of(
        cls,
        reports: list[Report],
        seconds: float,
        backend: Backend,
        generators: Sequence[torch.Generator],
    ) -> "Done":
        draws = [base64.b64encode(one.get_state().numpy().data).decode() for one in generators]
        return cls(reports, seconds, backend.announced, draws)

    def restore(
        self, backend: Backend, images: Tensor, generators: Sequence[torch.Generator]
    ) -> None:
        passes, rest = divmod(max(self.announced - backend.announced, 0), len(images))
        backend.expect(images, passes)
        backend.expect(images[:rest], int(rest > 0))
        for generator, state in zip(generators, self.draws, strict=True):
            generator.set_state(
                torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8)
            )


class Run(AbstractContextManager["Run"]):
    """A walk's folder, for the length of a ``with`` block. All ranks make every call but recall.

    Args:
        folder: It is checked on entry, so that no work is done for rows that cannot be kept.
        ranks: They need not share a disk.
        settings: Those of the caller that would change a row.
        alone: The caller writes files of its own there, so the folder must hold nothing else.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        ranks: Ranks,
        settings: dict[str, Any],
        alone: bool = False,
    ) -> None:
        self.folder, self._ranks = Path(os.path.abspath(folder)), ranks
        self._settings, self._alone = settings, alone
        self._own = self.folder / f"rank-{ranks.rank}"
        self._lock = FileLock(self._own / ".lock", LOCK_SECONDS)
        self._state: dict[str, Any] = {}

    @classmethod
    def at(
        cls, folder: str | os.PathLike[str] | None, ranks: Ranks, settings: dict[str, Any]
    ) -> AbstractContextManager["Run | None"]:
        return nullcontext() if folder is None else cls(folder, ranks, settings)

    def __enter__(self) -> "Run":
        self._ranks.attempt(self._check_folder)
        try:
            self._ranks.attempt(self._take_lock)
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def begin(
        self, settings: dict[str, Any], data: dict[str, str], now: str, source: Source
    ) -> str:
        """Begin or resume, and give the time at which the run began.

        Args:
            settings: The walk's, beside the caller's.
            data: What is known of the data before it is read. Each part is checked when it is.
            now: The time.
            source: It is given the order of the first sitting, which a shuffle would not repeat.
        """
        settings = described(self._settings | settings)
        self._state = {"settings": settings, "data": data, "started": now, "order": source.order}
        self._state |= {"answers": None, "parts": None}

        def resume() -> None:
            file = self._own / _STATE
            if not (begun and (file.exists() or self._has_parts())):
                return
            self._state = stored = read_versioned(file, saving.FORMAT_KEY, saving.REPORT_FORMAT)
            check_unchanged(self.folder, "run", stored["settings"], settings)
            if changed := [key for key, one in data.items() if stored["data"].get(key, one) != one]:
                raise _refusal(self.folder, "run", f"data ({', '.join(changed)})")

        # Until there is something to lose, the settings may change.
        begun = any(self._ranks.gather(self._has_parts() or bool(self._others())))
        self._ranks.attempt(resume)
        source.order = source.order and (self._state["order"] or source.order)
        remove_drafts(self._own)
        self._commit()
        return str(self._state["started"])

    def check_answers(self, first: Baseline) -> None:
        """No hash shows what lies behind a function, but the first batch's logits do."""
        if first.backend.randomised:
            return
        logits = first.logits[:_ANSWERS].double().cpu()
        if self._state["answers"] is None:
            self._state["answers"] = described(logits.tolist())
            self._commit()
            return
        stored = torch.from_numpy(np.array(self._state["answers"], object).astype(float))
        if logit_error(logits, stored) > logit_tolerance(first.backend.resolution(first.images)):
            raise _refusal(self.folder, "run", "answers to its first batch: other weights or data")

    def recall(self, number: int, batch: Batch, fingerprints: NDArray[Any]) -> Done | None:
        """This part, if it is stored with all its files. It must be of these very images."""
        if self._state["parts"] is not None and number >= self._state["parts"]:
            raise _refusal(self.folder, "run", "data, which ended sooner")
        if (done := self._read(self._part_file(number))) is None:
            return None
        stored = done.reports[0].per_image
        count = len(fingerprints)
        labels = [] if batch.labels is None else as_labels(batch.labels, count)[0].tolist()
        same = np.array_equal(stored["fingerprint"], fingerprints)
        if not (same and np.array_equal(stored.get("label", []), labels)):
            raise _refusal(self.folder, "run", "data (or with data that changes at each reading)")
        files = (path for name in saving.WRITTEN_FILES for path in set(stored.get(name, ())))
        return done if all(map(os.path.exists, files)) else None

    def store(self, number: int, done: Done) -> None:
        file = self._part_file(number)
        saving.write(file, done._asdict() | {"reports": [encoded(r, file) for r in done.reports]})

    def end(self, parts: int) -> None:
        """Note that the loader has ended, after this many parts."""
        if self._part_file(parts).exists():
            raise _refusal(self.folder, "run", "data, which went on for longer")
        if parts:
            self._state["parts"] = parts
            self._commit()

    def finish(self, result: Report | Curve) -> None:
        self._ranks.on_rank_0(lambda: result.save(self.folder / REPORT))

    def images_file(self, number: int) -> Path:
        return self._part_file(number).with_suffix(".safetensors")

    def _part_file(self, number: int) -> Path:
        return self._own / f"part-{number:06}.json"

    def _has_parts(self) -> bool:
        return any(self._own.glob("part-*.json"))

    def _others(self) -> list[Path]:
        """What the folder holds beside the ranks' own, or would lose."""
        held = self.folder.glob("*" if self._alone else REPORT)
        return [path for path in held if not path.match("rank-*")]

    def _check_folder(self) -> None:
        check_writable(self.folder, folder=True)
        if self._others() and not any(self.folder.glob(f"rank-*/{_STATE}")):
            raise FileExistsError(
                f"{self.folder} is not empty, and holds no run to resume. Choose a new folder, so "
                "that nothing is lost."
            )

    def _take_lock(self) -> None:
        self._own.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise BlockingIOError(
                f"Another process is at work in {self.folder}. Wait, or choose another folder."
            ) from None

    def _read(self, file: Path) -> Done | None:
        with suppress(FileNotFoundError, DamagedError, KeyError, TypeError):
            stored = read_versioned(file, saving.FORMAT_KEY, saving.REPORT_FORMAT)
            stored["reports"] = [decoded(one, file) for one in stored["reports"]]
            return Done(*(stored[name] for name in Done._fields))
        return None

    def _commit(self) -> None:
        saving.write(self._own / _STATE, self._state)


def _refusal(folder: Path, kind: str, changed: str) -> ValueError:
    return ValueError(
        f"{folder} holds a {kind} with other {changed}. Restore them to resume it, or choose "
        "another folder."
    )
