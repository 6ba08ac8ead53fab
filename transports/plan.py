"""Transfer plans: the bytes that a window covers, as the fewest runs of contiguous memory. Nothing here does I/O."""

from array import array
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Runs: TypeAlias = "array[int]"
"""Each run's address and then its length, as 64-bit integers. This is the layout of a C array of `iovec`."""

_FEW_PIECES = 32
"""Up to this many pieces, a Python loop is faster than NumPy."""


class ByteSlice(Struct, frozen=True, gc=False):
    """A part of one tensor's block: the bytes `start:stop` of each of its `rows` rows of `row_bytes` bytes."""

    rows: int
    row_bytes: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.rows * (self.stop - self.start)


def plan_runs(tensors: Sequence[tuple[int, int]], blocks: Sequence[int], byte_slice: ByteSlice) -> Runs:
    """Return the runs that cover `byte_slice` of the blocks, ordered by tensor and then by block.

    Each tensor is given as its address and the stride between its blocks.
    """
    length, rows = (
        byte_slice.stop - byte_slice.start,
        range(byte_slice.start, byte_slice.rows * byte_slice.row_bytes, byte_slice.row_bytes),
    )
    if len(tensors) * len(blocks) * byte_slice.rows <= _FEW_PIECES:
        pieces = [base + stride * block + row for base, stride in tensors for block in blocks for row in rows]
        return _merge_few(pieces, length)
    bases, strides = np.array(tensors, np.int64).T[..., None]
    starts = bases + strides * np.fromiter(blocks, np.int64, len(blocks))
    return _merge_many((starts[..., None] + np.arange(rows.start, rows.stop, rows.step)).ravel(), length)


def _merge_few(addresses: list[int], length: int) -> Runs:
    """Merge adjacent pieces of `length` bytes each into runs."""
    runs = array("q")
    for address in addresses:
        if runs and runs[-2] + runs[-1] == address:
            runs[-1] += length
        else:
            runs.extend((address, length))
    return runs


def _merge_many(addresses: NDArray[np.int64], length: int) -> Runs:
    """Merge pieces as `_merge_few` does, with NumPy."""
    begins_run = np.ones(len(addresses) + 1, np.bool_)
    np.not_equal(addresses[1:], addresses[:-1] + length, out=begins_run[1:-1])
    edges = begins_run.nonzero()[0]
    return array("q", np.column_stack((addresses[edges[:-1]], np.diff(edges) * length)).tobytes())
