"""The speed choices that are the user's to make."""

from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple

import torch

from advnoise._helpers.settings import check_choice

Precision = torch.dtype | Literal["auto"] | None


class Options(NamedTuple):
    fuse: bool = True
    precision: Precision = "auto"
    graphs: bool = True
    compile: bool = False


current: ContextVar[Options] = ContextVar("advnoise_speed", default=Options())  # noqa: B039


@contextmanager
def speed(
    *,
    fuse: bool = True,
    precision: Precision = "auto",
    graphs: bool | None = None,
    compile: bool | None = None,
) -> Generator[None, None, None]:
    """Choose how the calls in a ``with`` block run the model.

    Every route but the plain one is checked against it on your model and images, and is given up
    if they differ. ``speed(fuse=False)`` is the plain route: your model's own code alone.

    Args:
        fuse: Fold BatchNorm, residuals and ReLU into the convolutions, use channels-last, and split
            batches to suit the CPU's cache. ``False`` also turns off the automatic choices below.
        precision: The dtype of gradient passes: ``torch.bfloat16``, ``torch.float16``, or ``None``
            for the model's own. By default, bfloat16 where the hardware has it. The perturbation,
            every success and the last steps of an evaluation keep the model's precision.
        graphs: Replay steps as CUDA graphs, where they can be recorded. By default, as ``fuse``.
        compile: Take gradients through ``torch.compile``, in place of fusing and graphs.

    Example:
        >>> with advnoise.speed(precision=None):
        ...     adversarial = advnoise.bim(model, images, labels, eps=4 / 255)
    """
    check_choice(
        "precision", precision, ("auto", None, torch.bfloat16, torch.float16, torch.float32)
    )
    if precision == torch.float32 or (precision == "auto" and (compile or not fuse)):
        precision = None
    graphs = (fuse if graphs is None else graphs) and not compile
    token = current.set(Options(fuse, precision, graphs, bool(compile)))
    try:
        yield
    finally:
        current.reset(token)
