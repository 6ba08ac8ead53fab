"""Transfer plans: the bytes that a window covers, as the fewest runs of contiguous memory. Nothing here does I/O."""

from array import array
from collections.abc import Sequence
from math import prod
from typing import TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Runs: TypeAlias = "array[int]"
"""Each run's address and then its length, as 64-bit integers. This is the layout of a C array of `iovec`."""

_FEW_PIECES = 32
"""Up to this many pieces, a Python loop is faster than NumPy."""


class ByteSlice(Struct, frozen=True, gc=False):
    """A part of one tensor's block: pieces of `length` bytes, of which the first is at `start`."""

    start: int
    length: int
    axes: tuple[tuple[int, int], ...] = ()
    """The count and the stride of each axis along which the piece repeats, the outermost first."""

    @property
    def pieces(self) -> int:
        return prod([count for count, _ in self.axes]) if self.axes else 1

    @property
    def size(self) -> int:
        return self.pieces * self.length


def slice_of(start: int, item_bytes: int, shape: Sequence[int], strides: Sequence[int]) -> ByteSlice:
    """Return the slice that covers an array of this shape and these strides, with as few axes as possible."""
    length, axes = item_bytes, list[tuple[int, int]]()
    for count, stride in zip(reversed(shape), reversed(strides), strict=True):
        if count == 1:
            continue
        if not axes and stride == length:
            length *= count
        elif axes and stride == prod(axes[-1]):
            axes[-1] = (axes[-1][0] * count, axes[-1][1])
        else:
            axes.append((count, stride))
    return ByteSlice(start, length, tuple(reversed(axes)))


def plan_runs(
    tensors: Sequence[tuple[int, int]], blocks: Sequence[int], byte_slice: ByteSlice, second_axis: tuple[int, int]
) -> Runs:
    """Return the runs that cover `byte_slice` of the blocks, ordered by tensor and then by block.

    Each tensor is given as its address and the stride of its first axis. `second_axis` is `Geometry.second_axis`.
    """
    (per_row, step), start = second_axis, byte_slice.start
    if len(tensors) * len(blocks) * byte_slice.pieces <= _FEW_PIECES:
        pieces = [base + start + b // per_row * stride + b % per_row * step for base, stride in tensors for b in blocks]
        for count, stride in byte_slice.axes:
            pieces = [piece + index * stride for piece in pieces for index in range(count)]
        return _merge_few(pieces, byte_slice.length)
    bases, strides = np.array(tensors, np.int64).T[..., None]
    rows, columns = np.divmod(np.fromiter(blocks, np.int64, len(blocks)), per_row)
    starts = bases + strides * rows + (start + step * columns)
    for count, stride in byte_slice.axes:
        starts = starts[..., None] + stride * np.arange(count)
    return _merge_many(starts.ravel(), byte_slice.length)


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
