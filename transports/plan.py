"""Transfer plans: which bytes a window covers, as few runs as can be. Pure and vectorised."""

from array import array
from collections.abc import Sequence
from math import prod
from typing import TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ..events.window import Window

Runs: TypeAlias = "array[int]"
"""Each run's address and then its length, as 64-bit numbers. That is how C lays out an array of `iovec`."""

_FEW_PIECES = 32
"""Up to here, a loop is done before NumPy has begun."""


class ByteSlice(Struct, frozen=True, gc=False):
    """One tensor's block as `rows` rows of `row_bytes` each. Of every row, the bytes `start:stop` are taken."""

    rows: int
    row_bytes: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.rows * (self.stop - self.start)


def cut_of(block_shape: tuple[int, ...], block_bytes: int, window: Window) -> ByteSlice:
    if not window.axis:
        return ByteSlice(1, block_bytes, 0, block_bytes)
    if not (0 < window.axis <= len(block_shape) and 0 <= window.start < window.stop <= block_shape[window.axis - 1]):
        raise ValueError(f"{window} lies outside blocks of shape {block_shape}")
    rows = prod(block_shape[: window.axis - 1])
    step = block_bytes // rows // block_shape[window.axis - 1]
    return ByteSlice(rows, block_bytes // rows, window.start * step, window.stop * step)


def plan(tensors: Sequence[tuple[int, int]], blocks: Sequence[int], cut: ByteSlice) -> Runs:
    """Tensor by tensor, then block by block. Each tensor is an address, and the distance between its blocks."""
    length, rows = cut.stop - cut.start, range(cut.start, cut.rows * cut.row_bytes, cut.row_bytes)
    if len(tensors) * len(blocks) * cut.rows <= _FEW_PIECES:
        pieces = [base + stride * block + row for base, stride in tensors for block in blocks for row in rows]
        return _merge_few(pieces, length)
    bases, strides = np.array(tensors, np.int64).T[..., None]
    starts = bases + strides * np.fromiter(blocks, np.int64, len(blocks))
    return _merge_many((starts[..., None] + np.arange(rows.start, rows.stop, rows.step)).ravel(), length)


def _merge_few(addresses: list[int], length: int) -> Runs:
    runs = array("q")
    for address in addresses:
        if runs and runs[-2] + runs[-1] == address:
            runs[-1] += length
        else:
            runs.extend((address, length))
    return runs


def _merge_many(addresses: NDArray[np.int64], length: int) -> Runs:
    begins_run = np.ones(len(addresses) + 1, np.bool_)
    np.not_equal(addresses[1:], addresses[:-1] + length, out=begins_run[1:-1])
    edges = begins_run.nonzero()[0]
    return array("q", np.column_stack((addresses[edges[:-1]], np.diff(edges) * length)).tobytes())
