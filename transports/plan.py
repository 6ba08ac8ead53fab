"""Transfer plans: which bytes a window covers, as few runs as can be. Pure and vectorised."""

from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..events.window import Window

Indices = NDArray[np.int64]
Runs = NDArray[np.int64]
"""One row for each run: its address and its length. That is also how C lays out an array of `iovec`."""


class Cut(NamedTuple):
    """One tensor's block as `rows` rows of `row_bytes` each. Of every row, the bytes `start:stop` are taken."""

    rows: int
    row_bytes: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.rows * (self.stop - self.start)


def cut_of(block_shape: tuple[int, ...], block_bytes: int, window: Window) -> Cut:
    if not window.axis:
        return Cut(1, block_bytes, 0, block_bytes)
    if not (0 < window.axis <= len(block_shape) and 0 <= window.start < window.stop <= block_shape[window.axis - 1]):
        raise ValueError(f"{window} lies outside blocks of shape {block_shape}")
    rows = prod(block_shape[: window.axis - 1])
    step = block_bytes // rows // block_shape[window.axis - 1]
    return Cut(rows, block_bytes // rows, window.start * step, window.stop * step)


def plan(bases: Indices, strides: Indices, blocks: Indices, cut: Cut) -> Runs:
    """Tensor by tensor, then block by block. `bases` and `strides` are columns, with a row for each tensor."""
    addresses = bases + strides * blocks
    if cut.size < cut.rows * cut.row_bytes:
        addresses = addresses[..., None] + np.arange(cut.start, cut.rows * cut.row_bytes, cut.row_bytes)
        return merged(addresses.ravel(), cut.stop - cut.start)
    return merged(addresses.ravel(), cut.size)


def merged(addresses: Indices, length: int) -> Runs:
    """Pieces of one length, with each that begins where the last ended joined to it."""
    begins_run = np.ones(len(addresses) + 1, np.bool_)
    np.not_equal(addresses[1:], addresses[:-1] + length, out=begins_run[1:-1])
    edges = begins_run.nonzero()[0]
    runs = np.empty((len(edges) - 1, 2), np.int64)
    runs[:, 0] = addresses[edges[:-1]]
    runs[:, 1] = (edges[1:] - edges[:-1]) * length
    return runs
