"""Registered memory, as a transport sees it: numbered blocks, in layers of one or more tensors."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..events.window import Window
from .plan import ByteSlice, Runs, plan_runs, slice_of

BufferView = tuple[Runs, Any]
"""Runs of host memory, and the object that must stay referenced for as long as they are used."""
Bytes = NDArray[np.uint8]

MAX_BLOCK_BYTES = 2**30
"""The largest size of one block in one layer."""


@dataclass(frozen=True)
class SizeOnlyPool:
    """A stand-in for a pool's tensors in a simulation. Its blocks have a size but hold no bytes."""

    blocks: int
    """The number of blocks."""
    block_bytes: int
    """The size of each block."""


class Geometry(NamedTuple):
    """The shape of a pool. All of its tensors have the same dtype and shape."""

    blocks: int
    layers: int
    tensors_per_layer: int
    dtype: str
    block_shape: tuple[int, ...]
    block_bytes: int
    """The size of one block in one tensor."""
    strides: tuple[int, ...] | None = None
    """The strides of a block's axes in bytes, or None if a block is contiguous."""
    second_axis: tuple[int, int] = (1, 0)
    """If two axes count the blocks, the length and the stride of the second."""

    @property
    def is_plain(self) -> bool:
        """Whether each block is one contiguous row of each tensor."""
        return self.strides is None and self.second_axis[0] == 1

    @property
    def whole_block_bytes(self) -> int:
        """The size of one block, summed over all tensors."""
        return self.layers * self.tensors_per_layer * self.block_bytes

    def byte_slice(self, window: Window) -> ByteSlice:
        """Return the bytes that the window covers in a tensor's block.

        Raise `ValueError` if it lies outside the pool.
        """
        if not 0 <= window.first_layer < window.end_layer <= self.layers:
            raise ValueError(f"{window} lies outside {self.layers} layers")
        shape, size = self.block_shape, self.block_bytes
        if not window.axis and self.strides is None:
            return ByteSlice(0, size)
        item_bytes, axis = size // prod(shape), window.axis - 1
        strides = self.strides or [item_bytes * prod(shape[index + 1 :]) for index in range(len(shape))]
        if not window.axis:
            return slice_of(0, item_bytes, shape, strides)
        if not (0 <= axis < len(shape) and 0 <= window.start < window.stop <= shape[axis]):
            raise ValueError(f"{window} lies outside blocks of shape {shape}")
        narrowed = (*shape[:axis], window.stop - window.start, *shape[axis + 1 :])
        return slice_of(window.start * strides[axis], item_bytes, narrowed, strides)

    def runs(self, tensors: Sequence[tuple[int, int]], blocks: Sequence[int], window: Window) -> Runs:
        """Return the runs of memory that cover `window` of the blocks. `tensors` is as from `Memory.tensors`."""
        return plan_runs(tensors[self.tensor_slice(window)], blocks, self.byte_slice(window), self.second_axis)

    def extent(self, stride: int) -> int:
        """Return the bytes from a tensor's start to its end, given the stride of its first axis."""
        whole = self.byte_slice(Window(0, self.layers))
        axes = ((self.blocks // self.second_axis[0], stride), self.second_axis, *whole.axes)
        return whole.length + sum((count - 1) * step for count, step in axes)

    def tensor_slice(self, window: Window) -> slice:
        """Return the slice of the pool's tensors that the window's layers cover."""
        return slice(window.first_layer * self.tensors_per_layer, window.end_layer * self.tensors_per_layer)

    def bytes_per_block(self, window: Window) -> int:
        """Return how many bytes of each block the window covers, summed over its tensors."""
        return (window.end_layer - window.first_layer) * self.tensors_per_layer * self.byte_slice(window).size


class Memory:
    """A registered pool, as a transport sees it.

    A plugin gets one in `Transport.register` and in each `Target`. It may pin the pool's `regions`, and leaves reading
    and writing to helpers such as `land_write` and `plan_write`.

    Subclasses hold the bytes. An instance of this class itself has none, and works only in a simulation.
    """

    gpu: int | None = None
    """The index of the CUDA device that the pool is on, or None for a pool on the host."""

    def __init__(self, name: str, geometry: Geometry) -> None:
        self.name = name
        self.geometry = geometry

    def record_event(self) -> Any:
        """Return an event that completes with the GPU work that the caller has queued so far. None on the host."""
        return None

    def is_event_done(self, event: Any) -> bool:
        """Return whether the event has completed, without waiting. It is not called on the engine's own thread."""
        return event.query()

    def note_stream(self) -> None:
        """Remember the caller's current CUDA stream as one on which the engine uses this pool."""

    def record_events_on_noted_streams(self) -> list[Any]:
        """Return an event for each of the engine's streams, which completes with the work queued there so far."""
        return []

    def tensors(self) -> list[tuple[int, int]]:
        """Return each tensor's address, and the stride of its first axis in bytes."""
        raise ValueError(f"pool {self.name!r} has no memory, so it works only in a simulation")

    def regions(self) -> list[tuple[int, int]]:
        """List the ranges of memory that hold the pool's tensors, for a plugin to pin.

        Returns:
            The address and length of each range, in ascending order. They do not overlap each other, but may overlap
            those of another pool. A pool of which this pipeline stage has no layers has none.

        Raises:
            ValueError: The pool has no memory, or its tensors have moved since it was registered.
        """
        spans: list[tuple[int, int]] = []
        for start, stride in sorted(self.tensors()):
            end = start + self.geometry.extent(stride)
            if spans and start < spans[-1][1]:
                spans[-1] = spans[-1][0], max(end, spans[-1][1])
            else:
                spans.append((start, end))
        return [(start, end - start) for start, end in spans]

    def gather(self, blocks: Sequence[int], window: Window) -> BufferView:
        """Return host memory from which `window` of the blocks can be read."""
        return self.geometry.runs(self.tensors(), blocks, window), self

    def prepare(self, blocks: Sequence[int], window: Window) -> BufferView:
        """Return host memory to fill with the bytes for `window` of the blocks. Pass it to `scatter` afterwards."""
        return self.gather(blocks, window)

    def scatter(self, view: BufferView, blocks: Sequence[int], window: Window) -> None:
        """Move the bytes of a view from `prepare` into the blocks. They are in place when this returns."""

    def read(self, blocks: Sequence[int]) -> Iterable[Sequence[Bytes]]:
        """Return the bytes of each block, as one array for each tensor."""
        return self._block_arrays(self.gather(blocks, Window(0, self.geometry.layers)), blocks)

    @contextmanager
    def writing(self, blocks: Sequence[int]) -> Generator[Iterable[Sequence[Bytes]]]:
        """Yield arrays to fill, laid out as by `read`. Their bytes are in the blocks when the `with` block ends."""
        whole = Window(0, self.geometry.layers)
        view = self.prepare(blocks, whole)
        yield self._block_arrays(view, blocks)
        self.scatter(view, blocks, whole)

    def _block_arrays(self, view: BufferView, blocks: Sequence[int]) -> Iterable[Sequence[Bytes]]:
        """Return a view of whole blocks as arrays, by block and then by tensor."""
        raise NotImplementedError


class HostMemory(Memory):
    """A pool in host memory, which is read and written in place."""

    def __init__(self, name: str, geometry: Geometry, rows: Sequence[Any]) -> None:
        super().__init__(name, geometry)
        self.rows: list[Bytes] = [np.asarray(tensor) for tensor in rows]
        """Each tensor as an array of bytes. If the geometry `is_plain`, it has one row for each block."""
        self._tensors = [(tensor.ctypes.data, tensor.strides[0]) for tensor in self.rows]
        # Torch can move a tensor's storage and free the old memory even while views exist, so `tensors` checks.
        self._address_getters = [getattr(tensor, "data_ptr", None) for tensor in rows]

    def tensors(self) -> list[tuple[int, int]]:
        for get_address, (address, _) in zip(self._address_getters, self._tensors, strict=True):
            if get_address is not None and get_address() != address:
                raise ValueError(f"pool {self.name!r} has moved in memory, as by share_memory_(); register it anew")
        return self._tensors

    def _block_arrays(self, view: BufferView, blocks: Sequence[int]) -> Iterable[Sequence[Bytes]]:
        return ([tensor[block] for tensor in self.rows] for block in blocks)
