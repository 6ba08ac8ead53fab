"""CUDA tensors. A socket cannot reach them, so each frame passes through a pinned buffer on the host."""

from array import array
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..events.window import Window
from .memory import Bytes, Geometry, Loan, Memory


class CudaMemory(Memory):
    """Copies run on side streams, and have ended by the time that a call returns."""

    def __init__(self, name: str, geometry: Geometry, rows: Sequence[torch.Tensor]) -> None:
        super().__init__(name, geometry)
        self._rows = rows
        self._device = rows[0].device
        self._is_cuda = self._device.type == "cuda"
        # `torch.cpu` has the same calls as `torch.cuda`, so all of this can also run without a GPU.
        self._backend: Any = getattr(torch, self._device.type)
        self._reads, self._writes = self._backend.Stream(self._device), self._backend.Stream(self._device)
        self._engine_streams: set[Any] = set()

    def record_event(self) -> Any:
        self._engine_streams.add(stream := self._backend.current_stream(self._device))
        return self._event_on(stream)

    def note_stream(self) -> None:
        self._engine_streams.add(self._backend.current_stream(self._device))

    def record_events_on_noted_streams(self) -> list[Any]:
        self._select_device()
        return [self._event_on(stream) for stream in list(self._engine_streams)]

    def is_event_done(self, event: Any) -> bool:
        self._select_device()
        return event.query()

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def tensors(self) -> list[tuple[int, int]]:
        return [(tensor.data_ptr(), tensor.stride(0)) for tensor in self._rows]

    def gather(self, blocks: Sequence[int], window: Window) -> Loan:
        runs, pinned = self.prepare(blocks, window)
        with self._working_on(self._reads):
            index, gathered = self._index(blocks), torch.empty_like(pinned, device=self._device)
            for tensor, out in zip(self._parts(window), gathered, strict=True):
                torch.index_select(tensor, 0, index, out=out)
            pinned.copy_(gathered, non_blocking=True)
        return runs, pinned

    def prepare(self, blocks: Sequence[int], window: Window) -> Loan:
        """Torch keeps freed pinned buffers, so this seldom allocates."""
        cut, tensors = self.geometry.cut(window), self._rows[self.geometry.tensors(window)]
        shape = (len(tensors), len(blocks), cut.rows, cut.stop - cut.start)
        self._select_device()
        pinned = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=self._is_cuda)
        return array("q", (pinned.data_ptr(), pinned.numel())), pinned

    def scatter(self, loan: Loan, blocks: Sequence[int], window: Window) -> None:
        with self._working_on(self._writes):
            index, arrived = self._index(blocks), loan[1].to(self._device, non_blocking=True)
            for tensor, part in zip(self._parts(window), arrived, strict=True):
                tensor.index_copy_(0, index, part)

    def _arrays(self, loan: Loan, blocks: Sequence[int]) -> Sequence[Sequence[Bytes]]:
        return [list(block) for block in loan[1].numpy().reshape(len(self._rows), len(blocks), -1).swapaxes(0, 1)]

    @contextmanager
    def _working_on(self, stream: Any) -> Generator[None]:
        # Engines make their caches in inference mode, and only in that mode may those be written.
        with torch.inference_mode(), self._backend.stream(stream):
            try:
                yield
            finally:
                self._event_on(stream).synchronize()

    def _select_device(self) -> None:
        """A new thread starts on device 0, and would make a context there."""
        self._backend.set_device(self._device)

    def _event_on(self, stream: Any) -> Any:
        event = self._backend.Event(blocking=True) if self._is_cuda else self._backend.Event()  # or a wait would spin
        event.record(stream)
        return event

    def _parts(self, window: Window) -> list[torch.Tensor]:
        cut, tensors = self.geometry.cut(window), self._rows[self.geometry.tensors(window)]
        return [tensor.view(-1, cut.rows, cut.row_bytes)[:, :, cut.start : cut.stop] for tensor in tensors]

    def _index(self, blocks: Sequence[int]) -> torch.Tensor:
        return torch.tensor(blocks, dtype=torch.int64, device=self._device)
