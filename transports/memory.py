"""Registered memory, as a transport sees it: numbered blocks, in layers of one or more tensors."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..events.window import Window
from .plan import Cut, Indices, Runs, cut_of, plan

MAX_BLOCK_BYTES = 2**30
"""In one layer."""


@dataclass(frozen=True)
class Unbacked:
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

    def cut(self, window: Window) -> Cut:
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

    def mark(self) -> Any:
        """An event that completes when the work that the caller has queued so far does. None if it has no queue."""
        return None

    @contextmanager
    def reading(self, blocks: Indices, window: Window) -> Generator[Runs]:
        """Where those bytes can be read, until the `with` block ends."""
        yield self._runs(blocks, window)

    @contextmanager
    def writing(self, blocks: Indices, window: Window, mark: Any = None) -> Generator[Runs]:
        """Where to put those bytes. They have landed once the `with` block ends without an exception."""
        yield self._runs(blocks, window)

    def _runs(self, blocks: Indices, window: Window) -> Runs:
        raise ValueError(f"pool {self.name!r} has no memory, so it works only in a simulation")


class HostMemory(Memory):
    """Read and written in place."""

    def __init__(self, name: str, geometry: Geometry, rows: Sequence[NDArray[np.uint8]]) -> None:
        super().__init__(name, geometry)
        self.rows = rows
        """For each tensor, a row of bytes for each block. They also keep the addresses below valid."""
        self._bases = np.array([[tensor.ctypes.data] for tensor in rows], np.int64)
        self._strides = np.array([[tensor.strides[0]] for tensor in rows], np.int64)

    def _runs(self, blocks: Indices, window: Window) -> Runs:
        tensors = self.geometry.tensors(window)
        return plan(self._bases[tensors], self._strides[tensors], blocks, self.geometry.cut(window))
