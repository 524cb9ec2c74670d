"""Capturing a function and replaying it. Only a GPU can run this file's lines."""

import warnings
from collections.abc import Callable, Generator
from contextlib import contextmanager

import torch


class Recorder:
    """Records CUDA graphs on one stream, into one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._first: torch.cuda.CUDAGraph | None = None

    def memory(self) -> tuple[int, int]:
        """The free and the total bytes of the device."""
        return torch.cuda.mem_get_info(self._device)

    @contextmanager
    def aside(self) -> Generator[None, None, None]:
        """Work on the capture's stream, where libraries must have set themselves up beforehand."""
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            main.wait_stream(self._stream)

    @contextmanager
    def noting_waits(self) -> Generator[list[str], None, None]:
        """After the block, the list holds each wait for the device, also from inside a kernel."""
        waits: list[str] = []
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode(before)
        waits += [
            str(one.message) for one in caught if "called a synchronizing" in str(one.message)
        ]

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Give a function that repeats this one's kernels, on the same addresses."""
        graph, pool = torch.cuda.CUDAGraph(), None if self._first is None else self._first.pool()
        with self.aside():
            # Per thread, because a DataLoader's pinning thread goes on calling CUDA.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                function()
            finally:
                graph.capture_end()
        self._first = self._first or graph
        return graph.replay


RECORDERS: dict[str, Callable[[torch.device], Recorder]] = {"cuda": Recorder}
"""By the type of device. The tests add a twin for the CPU."""
