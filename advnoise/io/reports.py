"""Loading reports, curves and matrices."""

import base64
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch

from advnoise._helpers.files import DamagedError, read_versioned
from advnoise.evaluation.report import Curve, Report, decoded
from advnoise.evaluation.resuming import REPORT
from advnoise.evaluation.saving import FORMAT_KEY, REPORT_FORMAT
from advnoise.threat.patch import Patch
from advnoise.transfer.matrices import Matrix


def load_report(path: str | PathLike[str]) -> Report | Curve | Matrix:
    """Read what ``save`` wrote: a report, a curve or a transfer matrix. No code in it can run.

    Args:
        path: The file, or the ``out`` folder of a finished run.

    Example:
        >>> report = advnoise.evaluate(model, loader, advnoise.FGSM(eps=0.01))
        >>> report.save(folder / "report.json")
        >>> advnoise.io.load_report(folder / "report.json") == report
        True
    """
    file = Path(path, REPORT) if Path(path).is_dir() else Path(path)
    stored = read_versioned(file, FORMAT_KEY, REPORT_FORMAT)
    try:
        result = _READERS[stored["kind"]](stored, file)
        result.summary()  # so that a missing column shows now
    except (LookupError, TypeError, ValueError, AttributeError, safetensors.SafetensorError):
        raise DamagedError(file) from None
    return result


def _report(stored: dict[str, Any], file: Path) -> Report | Curve | Matrix:
    return decoded(stored["report"], file)


def _curve(stored: dict[str, Any], file: Path) -> Report | Curve | Matrix:
    reports = (decoded(one, file) for one in stored["reports"])
    return Curve({float(report.provenance["eps"]): report for report in reports})


def _matrix(stored: dict[str, Any], file: Path) -> Report | Curve | Matrix:
    sources, targets = stored["sources"], stored["targets"]
    *rows, control = (
        {name: decoded(one, file) for name, one in zip(targets, row, strict=True)}
        for row in stored["reports"]
    )
    packed = safetensors.torch.load(base64.b64decode(stored["noises"])) if stored["noises"] else {}
    noises = {
        sources[row]: Patch.of(packed[str(row)], settings) if settings else packed[str(row)]
        for row, settings in enumerate(stored["patches"])
    }
    return Matrix(dict(zip(sources, rows, strict=True)), control, noises)


_READERS = {"report": _report, "curve": _curve, "matrix": _matrix}
