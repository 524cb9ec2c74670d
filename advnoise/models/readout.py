"""What a model's scores are: logits, probabilities, sigmoids or labels, and any masked classes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from advnoise._helpers.state import rewinding
from advnoise._helpers.torch_private import holds_data
from advnoise.threat.pixels import on_device, widened

Kind = Literal["logits", "softmax", "sigmoid", "labels"]

# People mask a class with -inf, -1e9 or -1e4, and may divide that by a temperature. It shows as one
# value under this ceiling that comes again in every row or, if it was added, as a wide gap.
_MASKED_BELOW, _MASKED_GAP = -100, 20
_MASKED_SLACK = 0.9  # one row cannot show that the value moves, as it does behind a log-softmax
_WILD_IMAGES, _WILDNESS = 32, 4
# Labels do not tell how many classes there are. They get at least this many columns.
_LEAST_LABEL_COLUMNS = 1024

_SQUASHING = ("Sigmoid", "Softmax")
_LINEAR = ("Addmm", "Mm", "Mv", "Addmv", "Bmm", "Linear", "Convolution", "Mkldnn", "Accumulate")
_REARRANGING = (
    *("View", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "ToCopy", "UnsafeView"),
    *("Index", "Clone", "Alias", "Mean", "Stack", "Cat", "Rsub", "Split", "Unbind"),
    *("Permute", "Transpose", "Expand", "TBackward"),
)
_KEEP_PROBABILITIES = (*_REARRANGING, "Clamp", "Max", "Min", "Amax", "Amin")
_KEEP_LOGITS = (*_REARRANGING, "Add", "Sub", "Neg", "Mul", "Div", "Sum", "NativeBatchNorm")

AMBIGUOUS_COLUMN = (
    "The model returns one column within [0, 1], which could be a logit or a probability. Let it "
    "return two columns: torch.cat([1 - p, p], 1) for a probability, or torch.cat([0 * z, z], 1) "
    "for a logit."
)
LABELS_AS_FLOATS = (
    "The model returns one column of whole numbers as floats, which could be labels or a logit. "
    "Let it return labels as integers, for RayS and CGBA, or a logit as torch.cat([0 * z, z], 1)."
)
_LOG_COLUMN = (
    "The model returns one column that is never above 0, which could be a logit or the log of a "
    "probability. Let it return two columns: torch.cat([1 - v.exp(), v.exp()], 1) for a log, or "
    "torch.cat([0 * z, z], 1) for a logit."
)


@dataclass(frozen=True)
class Readout:
    """How one model's scores become logits."""

    classes: int
    """How many compete, masked ones aside."""
    kind: Kind = "logits"
    masked: tuple[bool, ...] = ()
    """Which classes are masked for every image, if any class is masked."""
    floor: float | None = None
    """A logit at or under this is masked."""

    @classmethod
    def of(cls, values: Tensor) -> "Readout | None":
        """Judge by one batch of scores. None if they lie within [0, 1] for no reason that shows."""
        width = max(values.shape[1], 2)
        if not holds_data(values):
            return cls(width)
        if _MASKED_BELOW < values.detach().min().item() < 0:
            return cls(width)
        _refuse_float_labels(values)
        rows = widened(values.detach()[~values.isnan().any(1)])
        if not len(rows) or rows.min() < 0 or rows.max() > 1:
            return cls._of_logits(rows) if len(rows) and rows.shape[1] > 1 else cls(width)
        tolerance = max(1e-4, 4 * torch.finfo(values.dtype).eps)
        if rows.shape[1] > 1 and ((rows.sum(1) - 1).abs() < tolerance).all():
            return cls._of_shares(rows, "softmax")
        if _comes_from(values.grad_fn, _is_squashing, _KEEP_PROBABILITIES):
            return cls._of_shares(rows, "sigmoid")
        return cls(width) if _comes_from(values.grad_fn, _is_linear, _KEEP_LOGITS) else None

    @classmethod
    def find(cls, values: Tensor, forward: Callable[[Tensor], Tensor], images: Tensor) -> "Readout":
        """Judge by ``values = forward(images)`` or, if they leave it open, by more passes."""
        _refuse_a_log_probability(values, forward, images)
        if readout := cls.of(values):
            return readout
        with rewinding(images.device), torch.inference_mode(False):
            images = images.detach().clone()
            with suppress(RuntimeError), torch.enable_grad():  # it may have no gradient
                readout = cls.of(forward(images.clone().requires_grad_()))
            # A logit soon leaves [0, 1] on wild images, and a probability never does.
            for _ in range(0, 0 if readout else _WILD_IMAGES, len(images)):
                wild = forward(_WILDNESS * images.abs().max() * torch.randn_like(images))
                _refuse_float_labels(wild)
                if ((wild < 0) | (wild > 1)).any():
                    return cls(max(values.shape[1], 2))
        if readout is None and values.shape[1] == 1:
            raise ValueError(AMBIGUOUS_COLUMN)
        return readout or cls._of_shares(values.detach(), "sigmoid")  # their order stays the same

    @classmethod
    def of_labels(cls, labels: Tensor, classes: int | None) -> "Readout":
        """For a model that gives only labels, with its number of classes if that is known."""
        return cls(
            classes or max(2 << int(labels.max()).bit_length(), _LEAST_LABEL_COLUMNS), "labels"
        )

    @classmethod
    def _of_logits(cls, rows: Tensor) -> "Readout":
        rows = rows.unique(dim=0)  # copies of one image repeat every logit, masked or not
        floor = rows.min()
        low, depth = rows == floor, rows.amax(1, keepdim=True) - rows
        if not (floor < _MASKED_BELOW and low.any(1).all() and (low.sum() > 1 or floor.isinf())):
            low = rows < 10 * _MASKED_BELOW
            near, far = depth.where(~low, 0).max(), depth.where(low, torch.inf).min()
            if not (low.any() and far > _MASKED_GAP * near):
                return cls(rows.shape[1])
            floor = rows.where(low, -torch.inf).max() / 2
        elif len(rows) == 1:
            floor = floor * _MASKED_SLACK
        live = (~low).sum(1)
        if live.min() < 2:
            return cls(rows.shape[1])
        return cls(int(live.max()), "logits", (*low.all(0).tolist(),), float(floor))

    @classmethod
    def _of_shares(cls, rows: Tensor, kind: Kind) -> "Readout":
        masked = (rows == 0).all(0)
        live = int((~masked).sum())
        if live < 2 or live == len(masked):
            return cls(max(len(masked), 2), kind)
        return cls(live, kind, (*masked.tolist(),))

    def logits(self, values: Tensor) -> Tensor:
        """At least two columns of logits, in at least float32. Masked classes are at -inf."""
        if values.is_floating_point() == (self.kind == "labels"):
            raise TypeError("The model returns scores in one pass, and labels in another.")
        if self.kind == "labels":
            return self._one_hot(values.long())
        values, kind = widened(values), self.kind
        if values.shape[1] == 1:
            other = torch.zeros_like(values) if kind == "logits" else 1 - values
            values, kind = (
                torch.cat([other, values], 1),
                "logits" if kind == "logits" else "softmax",
            )
        if kind == "logits":
            return (
                values
                if self.floor is None
                else values.masked_fill(values <= self.floor, -torch.inf)
            )
        tiny = torch.finfo(values.dtype).tiny
        logits = values.clamp_min(tiny).log()
        logits = logits - (1 - values).clamp_min(tiny).log() if kind == "sigmoid" else logits
        if not self.masked:
            return logits
        masked = on_device(self.masked, torch.bool, values.device)
        return logits.masked_fill(masked & (values == 0), -torch.inf)

    def _one_hot(self, labels: Tensor) -> Tensor:
        lowest, highest = map(int, labels.aminmax())
        if lowest < 0:
            raise ValueError(f"The model gave the label {lowest}. Number its classes from 0.")
        if highest >= self.classes:
            raise ValueError(
                f"The model gave the label {highest}, but was taken to have at most {self.classes} "
                "classes. Give it an attribute class_names, with one name for each class."
            )
        columns = labels.new_zeros(len(labels), self.classes, dtype=torch.float32)
        return columns.scatter_(1, labels, 1)


def _refuse_float_labels(values: Tensor) -> None:
    if values.shape[1] == 1 and values.grad_fn is None:
        whole = (values == values.round()) & (values >= 0) & values.isfinite()
        if whole.all() and values.max() > 1:
            raise ValueError(LABELS_AS_FLOATS)


def _refuse_a_log_probability(
    values: Tensor, forward: Callable[[Tensor], Tensor], images: Tensor
) -> None:
    """Read as a logit, a log-sigmoid would put every image into class 0 for good."""

    def is_logit(column: Tensor) -> bool:
        return bool((column > 0).any()) or _comes_from(column.grad_fn, _is_linear, _KEEP_LOGITS)

    if values.shape[1] > 1 or not holds_data(values) or not (values < 0).any() or is_logit(values):
        return
    with rewinding(images.device), torch.inference_mode(False):
        images = images.detach().clone()
        with suppress(RuntimeError), torch.enable_grad():  # it may have no gradient
            if is_logit(forward(images.clone().requires_grad_())):
                return
        for _ in range(0, _WILD_IMAGES, len(images)):
            if is_logit(forward(_WILDNESS * images.abs().max() * torch.randn_like(images))):
                return
    raise ValueError(_LOG_COLUMN)


def _name(node: Any) -> str:
    return "" if node is None else str(node.name()).rpartition("::")[2]


def _inputs(node: Any) -> list[Any]:
    return [earlier for earlier, _ in node.next_functions if earlier is not None]


def _is_squashing(node: Any) -> bool:
    return _name(node).startswith(_SQUASHING)


def _is_linear(node: Any) -> bool:
    """A product of probabilities may be their weighted mean, so it proves nothing."""
    return _name(node).startswith(_LINEAR) and not any(
        _comes_from(earlier, _is_squashing, _KEEP_PROBABILITIES) for earlier in _inputs(node)
    )


def _comes_from(last: Any, is_source: Callable[[Any], bool], through: tuple[str, ...]) -> bool:
    """Whether every way back through autograd's record reaches a source, by these operations."""
    waiting, seen = [last], set()
    while waiting:
        node = waiting.pop()
        if node in seen or is_source(node):
            continue
        if not _name(node).startswith(through) or _name(node).startswith(_LINEAR):
            return False
        seen.add(node)
        waiting += _inputs(node)
    return True
