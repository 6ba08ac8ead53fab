"""Pools of CUDA tensors. A socket cannot reach GPU memory, so bytes pass through a pinned buffer on the host."""

from array import array
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..events.window import Window
from .memory import BufferView, Bytes, Geometry, Memory


class CudaMemory(Memory):
    """A pool on a GPU. Its copies run on streams of its own, and have finished when a call returns."""

    def __init__(self, name: str, geometry: Geometry, rows: Sequence[torch.Tensor]) -> None:
        super().__init__(name, geometry)
        self._rows = rows
        self._device = rows[0].device
        self._is_cuda = self._device.type == "cuda"
        self.gpu = self._device.index if self._is_cuda else None
        # `torch.cpu` has the same calls as `torch.cuda`, so all of this can also run without a GPU.
        self._backend: Any = getattr(torch, self._device.type)
        self._read_stream, self._write_stream = self._backend.Stream(self._device), self._backend.Stream(self._device)
        self._engine_streams: set[Any] = set()

    def record_event(self) -> Any:
        self._engine_streams.add(stream := self._backend.current_stream(self._device))
        return self._record_event_on(stream)

    def note_stream(self) -> None:
        self._engine_streams.add(self._backend.current_stream(self._device))

    def record_events_on_noted_streams(self) -> list[Any]:
        self._select_device()
        return [self._record_event_on(stream) for stream in list(self._engine_streams)]

    def is_event_done(self, event: Any) -> bool:
        self._select_device()
        return event.query()

    def tensors(self) -> list[tuple[int, int]]:
        return [(tensor.data_ptr(), tensor.stride(0)) for tensor in self._rows]

    def gather(self, blocks: Sequence[int], window: Window) -> BufferView:
        runs, pinned = self.prepare(blocks, window)
        with self._on_stream(self._read_stream):
            index, gathered = self._index(blocks), torch.empty_like(pinned, device=self._device)
            for tensor, out in zip(self._window_views(window), gathered, strict=True):
                out.copy_(tensor[index])
            pinned.copy_(gathered, non_blocking=True)
        return runs, pinned

    def prepare(self, blocks: Sequence[int], window: Window) -> BufferView:
        """Return a pinned buffer for those bytes. Torch caches freed pinned buffers, so this seldom allocates."""
        byte_slice, tensors = self.geometry.byte_slice(window), self._rows[self.geometry.tensor_slice(window)]
        shape = (len(tensors), len(blocks), *[count for count, _ in byte_slice.axes], byte_slice.length)
        self._select_device()
        pinned = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=self._is_cuda)
        return array("q", (pinned.data_ptr(), pinned.numel())), pinned

    def scatter(self, view: BufferView, blocks: Sequence[int], window: Window) -> None:
        with self._on_stream(self._write_stream):
            index, arrived = self._index(blocks), view[1].to(self._device, non_blocking=True)
            for tensor, part in zip(self._window_views(window), arrived, strict=True):
                tensor[index] = part

    def _block_arrays(self, view: BufferView, blocks: Sequence[int]) -> Sequence[Sequence[Bytes]]:
        return [list(block) for block in view[1].numpy().reshape(len(self._rows), len(blocks), -1).swapaxes(0, 1)]

    @contextmanager
    def _on_stream(self, stream: Any) -> Generator[None]:
        """Queue the work of the `with` block on the stream, and wait for it at the end."""
        # Engines create their caches in inference mode, and such tensors can be written only in that mode.
        with torch.inference_mode(), self._backend.stream(stream):
            try:
                yield
            finally:
                self._record_event_on(stream).synchronize()

    def _select_device(self) -> None:
        """Select the pool's device. A new thread starts on device 0, and would create a context there."""
        self._backend.set_device(self._device)

    def _record_event_on(self, stream: Any) -> Any:
        # Without `blocking`, a wait for the event would spin.
        event = self._backend.Event(blocking=True) if self._is_cuda else self._backend.Event()
        event.record(stream)
        return event

    def _window_views(self, window: Window) -> list[torch.Tensor]:
        """Return a view of the window's bytes in each tensor that it covers. The first two axes count the blocks."""
        geometry, byte_slice = self.geometry, self.geometry.byte_slice(window)
        counts, strides = zip(geometry.second_axis, *byte_slice.axes, (byte_slice.length, 1), strict=True)
        return [
            tensor.as_strided(
                (len(tensor), *counts), (tensor.stride(0), *strides), int(tensor.storage_offset()) + byte_slice.start
            )
            for tensor in self._rows[geometry.tensor_slice(window)]
        ]

    def _index(self, blocks: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        numbers, per_row = torch.tensor(blocks, dtype=torch.int64, device=self._device), self.geometry.second_axis[0]
        return numbers // per_row, numbers % per_row
