"""Registered memory, as a transport sees it: numbered blocks, in layers of one or more tensors."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..events.window import Window
from .plan import ByteSlice, Runs, cut_of, plan

Loan = tuple[Runs, Any]
"""Runs of memory, and what keeps them valid."""
Bytes = NDArray[np.uint8]

MAX_BLOCK_BYTES = 2**30
"""In one layer."""


@dataclass(frozen=True)
class SizeOnlyPool:
    """Stands in for tensors in a simulation: blocks that have a size and no bytes."""

    blocks: int
    block_bytes: int


class Geometry(NamedTuple):
    blocks: int
    layers: int
    tensors_per_layer: int
    dtype: str
    block_shape: tuple[int, ...]
    block_bytes: int
    """In one tensor."""

    @property
    def whole_block_bytes(self) -> int:
        return self.layers * self.tensors_per_layer * self.block_bytes

    def cut(self, window: Window) -> ByteSlice:
        """Raises `ValueError` if the window lies outside the blocks."""
        if not 0 <= window.first_layer < window.end_layer <= self.layers:
            raise ValueError(f"{window} lies outside {self.layers} layers")
        return cut_of(self.block_shape, self.block_bytes, window)

    def tensors(self, window: Window) -> slice:
        return slice(window.first_layer * self.tensors_per_layer, window.end_layer * self.tensors_per_layer)

    def bytes_per_block(self, window: Window) -> int:
        return (window.end_layer - window.first_layer) * self.tensors_per_layer * self.cut(window).size


class Memory:
    """On its own it has no bytes, which only a simulation accepts."""

    def __init__(self, name: str, geometry: Geometry) -> None:
        self.name = name
        self.geometry = geometry

    def record_event(self) -> Any:
        """An event that completes when the work that the caller has queued so far does. None if it has no queue."""
        return None

    def is_event_done(self, event: Any) -> bool:
        """Never waits, and is not called on the engine's own thread."""
        return event.query()

    def synchronize(self) -> None:
        """Waits for the work that the caller has queued so far."""

    def note_stream(self) -> None:
        """Remembers the caller's current stream as one on which the engine uses this memory."""

    def record_events_on_noted_streams(self) -> list[Any]:
        """For each of the engine's streams, an event that completes when the work queued on it so far does."""
        return []

    def tensors(self) -> list[tuple[int, int]]:
        """Each one's address, and the distance between its blocks."""
        raise ValueError(f"pool {self.name!r} has no memory, so it works only in a simulation")

    def regions(self) -> list[tuple[int, int]]:
        """The address and length of each stretch of memory that its tensors lie in: rising, and apart."""
        last, spans = self.geometry.blocks - 1, list[tuple[int, int]]()
        for start, stride in sorted(self.tensors()):
            end = start + last * stride + self.geometry.block_bytes
            if spans and start < spans[-1][1]:
                spans[-1] = spans[-1][0], max(end, spans[-1][1])
            else:
                spans.append((start, end))
        return [(start, end - start) for start, end in spans]

    def gather(self, blocks: Sequence[int], window: Window) -> Loan:
        """Where those bytes can be read by the host."""
        return plan(self.tensors()[self.geometry.tensors(window)], blocks, self.geometry.cut(window)), self

    def prepare(self, blocks: Sequence[int], window: Window) -> Loan:
        """Where to put those bytes, before `scatter`."""
        return self.gather(blocks, window)

    def scatter(self, loan: Loan, blocks: Sequence[int], window: Window) -> None:
        """Once this returns, they have landed."""

    def read(self, blocks: Sequence[int]) -> Iterable[Sequence[Bytes]]:
        """For each block, its bytes in each tensor."""
        return self._arrays(self.gather(blocks, Window(0, self.geometry.layers)), blocks)

    @contextmanager
    def writing(self, blocks: Sequence[int]) -> Generator[Iterable[Sequence[Bytes]]]:
        """As `read`, to be filled. They have landed when the `with` block ends."""
        whole = Window(0, self.geometry.layers)
        loan = self.prepare(blocks, whole)
        yield self._arrays(loan, blocks)
        self.scatter(loan, blocks, whole)

    def _arrays(self, loan: Loan, blocks: Sequence[int]) -> Iterable[Sequence[Bytes]]:
        raise NotImplementedError


class HostMemory(Memory):
    """Read and written in place."""

    def __init__(self, name: str, geometry: Geometry, rows: Sequence[Any]) -> None:
        super().__init__(name, geometry)
        self.rows: list[Bytes] = [np.asarray(tensor) for tensor in rows]
        """For each tensor, a row of bytes for each block."""
        self._tensors = [(tensor.ctypes.data, tensor.strides[0]) for tensor in self.rows]
        # Torch can move a tensor's storage and free the old one, whatever views there are of it.
        self._addresses_now = [getattr(tensor, "data_ptr", None) for tensor in rows]

    def tensors(self) -> list[tuple[int, int]]:
        for address_now, (address, _) in zip(self._addresses_now, self._tensors, strict=True):
            if address_now is not None and address_now() != address:
                raise ValueError(f"pool {self.name!r} has moved in memory, as by share_memory_(); register it anew")
        return self._tensors

    def _arrays(self, loan: Loan, blocks: Sequence[int]) -> Iterable[Sequence[Bytes]]:
        return ([tensor[block] for tensor in self.rows] for block in blocks)
