"""CUDA tensors. A socket cannot reach them, so each frame passes through a pinned buffer on the host."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..events.window import Window
from .memory import Geometry, Memory
from .plan import Indices, Runs


class StagedMemory(Memory):
    """Copies run on streams of our own, and have ended by the time that a call returns."""

    def __init__(self, name: str, geometry: Geometry, rows: Sequence[torch.Tensor]) -> None:
        super().__init__(name, geometry)
        self._rows = rows
        self._device = rows[0].device
        # `torch.cpu` has the same calls as `torch.cuda`, so all of this can also run without a GPU.
        self._backend: Any = getattr(torch, self._device.type)
        self._reads, self._writes = self._backend.Stream(self._device), self._backend.Stream(self._device)

    def mark(self) -> Any:
        return self._event_on(self._backend.current_stream(self._device))

    @contextmanager
    def reading(self, blocks: Indices, window: Window) -> Generator[Runs]:
        pinned = self._pinned(blocks, window)
        with self._working_on(self._reads):
            index, gathered = self._index(blocks), torch.empty_like(pinned, device=self._device)
            for tensor, out in zip(self._parts(window), gathered, strict=True):
                torch.index_select(tensor, 0, index, out=out)
            pinned.copy_(gathered, non_blocking=True)
        yield _one_run(pinned)

    @contextmanager
    def writing(self, blocks: Indices, window: Window, mark: Any = None) -> Generator[Runs]:
        pinned = self._pinned(blocks, window)
        yield _one_run(pinned)
        with self._working_on(self._writes):
            if mark is not None:  # kernels that were queued before the blocks were named may still use them
                mark.wait(self._writes)
            index, arrived = self._index(blocks), pinned.to(self._device, non_blocking=True)
            for tensor, part in zip(self._parts(window), arrived, strict=True):
                tensor.index_copy_(0, index, part)

    @contextmanager
    def _working_on(self, stream: Any) -> Generator[None]:
        # Engines make their caches in inference mode, and only in that mode may those be written.
        with torch.inference_mode(), self._backend.stream(stream):
            try:
                yield
            finally:
                self._event_on(stream).synchronize()

    def _event_on(self, stream: Any) -> Any:
        event = self._backend.Event()
        event.record(stream)
        return event

    def _pinned(self, blocks: Indices, window: Window) -> torch.Tensor:
        """Torch keeps freed pinned buffers, so this seldom allocates."""
        cut, tensors = self.geometry.cut(window), self._rows[self.geometry.tensors(window)]
        shape = (len(tensors), len(blocks), cut.rows, cut.stop - cut.start)
        with self._backend.stream(self._reads):  # selects our device, or pinning would start a context on device 0
            return torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=self._device.type == "cuda")

    def _parts(self, window: Window) -> list[torch.Tensor]:
        cut, tensors = self.geometry.cut(window), self._rows[self.geometry.tensors(window)]
        return [tensor.view(-1, cut.rows, cut.row_bytes)[:, :, cut.start : cut.stop] for tensor in tensors]

    def _index(self, blocks: Indices) -> torch.Tensor:
        return torch.as_tensor(blocks, device=self._device)


def _one_run(buffer: torch.Tensor) -> Runs:
    return np.array([[buffer.data_ptr(), buffer.numel()]], np.int64)
