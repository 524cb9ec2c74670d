"""The ways to run a model that may be faster than its own code, and how each earns trust."""

from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from advnoise._helpers import torch_private
from advnoise.backends import checks
from advnoise.backends.facts import resolution
from advnoise.backends.fusion import Fusion
from advnoise.backends.graphs import Graphs
from advnoise.backends.network import Forward, Network, Probe, plain

UNLIMITED = 1 << 62
# A check costs a plain pass of two images, so this many passes apart it costs about 1 %.
_PASSES_BETWEEN_CHECKS = 128


class Route:
    """The model's own code, under autocast if there is a ``precision``. Subclasses do more."""

    kind = "plain"

    def __init__(self, precision: torch.dtype | None = None) -> None:
        self.precision = precision
        self.name = self.kind + (f", {precision}".replace("torch.", "") if precision else "")
        self._passes_left: dict[tuple[Hashable, int], int] = {}

    def __call__(self, model: Forward, images: Tensor) -> Any:
        device, precision = images.device.type, self.precision
        with torch.autocast(device, precision, cache_enabled=False) if precision else nullcontext():
            return self.run(model, images)

    def run(self, model: Forward, images: Tensor) -> Any:
        return plain(model, images)

    def chunk_size(self, images: Tensor) -> int:
        """How many images it runs best with."""
        return UNLIMITED

    def path(self) -> Hashable:
        """A value that tells apart the ways that the last pass could take through the model."""
        return None

    def refresh(self, graphs: Graphs) -> None:
        """The weights may have changed: prepare them anew, in place, and check again."""
        self._passes_left = dict.fromkeys(self._passes_left, 0)

    def check(
        self,
        case: Hashable,
        network: Network,
        images: Tensor,
        probe: Probe,
        slope: Tensor | None,
        twin: "Route | None",
    ) -> None:
        """Compare a pass with plain autograd, if its ``case`` is new at this size, or due again.

        Args:
            slope: The gradient that the pass started from at the logits, if it ran backward.
            twin: This route at the model's own precision.

        Raises:
            UnsureError: If they differ by more than rounding explains.
        """
        key = case, len(images)
        if self._passes_left.get(key):
            self._passes_left[key] -= 1
            return
        dtype = network.dtype(images)
        own = resolution(dtype, images.device)
        used = max(own, torch.finfo(self.precision).eps) if self.precision else own
        expected = checks.last_two(network, images, slope)
        checks.compare(probe, expected, used)
        # Coarse rounding leaves room for a real fault, which shows clearly at full precision.
        coarse = used > torch.finfo(dtype).eps and dtype == torch.float32
        new = all(case != seen for seen, _ in self._passes_left)
        if coarse and twin and slope is not None and new:
            strict = own == torch.finfo(dtype).eps
            checks.compare_strictly(network, images, slope, twin, expected if strict else None)
        self._passes_left[key] = _PASSES_BETWEEN_CHECKS


class Fused(Route):
    kind = "fused"

    def __init__(self, stored: list[Tensor], precision: torch.dtype | None = None) -> None:
        super().__init__(precision)
        self._fusion = Fusion(stored, precision)

    def run(self, model: Forward, images: Tensor) -> Any:
        return self._fusion.run(model, images)

    def chunk_size(self, images: Tensor) -> int:
        return self._fusion.chunk_size(images) if images.is_cpu else UNLIMITED

    def path(self) -> Hashable:
        return self._fusion.path

    def refresh(self, graphs: Graphs) -> None:
        super().refresh(graphs)
        self._fusion.refresh(graphs)


class Compiled(Route):
    """One compilation serves every batch size."""

    kind = "compiled"
    _model: Any = None

    def run(self, model: Forward, images: Tensor) -> Any:
        if not (images.requires_grad and isinstance(model, nn.Module)):
            return plain(model, images)
        mode = "reduce-overhead" if images.is_cuda else None
        self._model = self._model or [torch.compile(model, mode=mode)]
        layout = torch.channels_last if images.ndim == 4 else torch.contiguous_format
        copy = images.clone(memory_format=layout)
        torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
        torch_private.mark_batch_dynamic(copy)
        return torch_private.map_only(Tensor, Tensor.clone, self._model[0](copy))
