"""Helpers for one-sided plugins, whose sender writes straight to the receiver's addresses."""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..events.codec import UNREADABLE, encode
from .copying import blocks_within
from .memory import Geometry
from .plugin import Target, WriteOrder

MAX_PIECE_BYTES = 2**18
"""The largest piece of a write. A posted piece cannot be recalled, so small ones let a cancelled write end soon."""


class _TargetDescription(msgspec.Struct, array_like=True):
    """One pool of a grant: its geometry, each tensor's address and block stride, and the granted blocks."""

    geometry: Geometry
    tensors: list[tuple[int, int]]
    blocks: Sequence[int]


def describe_targets(targets: Sequence[Target]) -> bytes:
    """Describe where a grant's blocks are in the receiver's memory.

    Args:
        targets: The grant's blocks, as given to `Transport.grant`.

    Returns:
        Bytes to include in the grant, for the sender to pass to `plan_write`.
    """
    return encode([_TargetDescription(memory.geometry, memory.tensors(), blocks) for memory, blocks in targets])


def plan_write(order: WriteOrder, described: bytes) -> NDArray[np.int64]:
    """Split a write into pieces that are contiguous on both the sender and the receiver.

    Args:
        order: The write, as given to `Transport.write`.
        described: What `describe_targets` returned on the receiver.

    Returns:
        An array with a row for each piece: its source address, its target address and its length. A piece has at most
        256 KiB, and lies within one tensor on each side.

    Raises:
        ValueError: `described` is malformed, or the write does not fit its grant.
    """
    try:
        pools = msgspec.msgpack.decode(described, type=list[_TargetDescription])
    except UNREADABLE as error:
        raise ValueError(f"this is not a description of targets: {error}") from None
    source_geometry, count = order.memory.geometry, len(order.blocks)
    size = count * source_geometry.bytes_per_block(order.source)
    blocks = blocks_within([(p.geometry, p.blocks) for p in pools], order.pool, order.offset, count, order.target, size)
    target_geometry, source_slice = pools[order.pool].geometry, source_geometry.byte_slice(order.source)
    sides = [
        np.array(runs).reshape(-1, 2).T
        for runs in (
            source_geometry.runs(order.memory.tensors(), order.blocks, order.source),
            target_geometry.runs(pools[order.pool].tensors, blocks, order.target),
        )
    ]
    # Both sides' runs cover the same stream of bytes. A piece begins at each run of either side, at each
    # tensor, and at each multiple of the largest size.
    begins = [np.cumsum(lengths) - lengths for _, lengths in sides]
    regular = [np.arange(0, size, step) for step in (count * source_slice.size, MAX_PIECE_BYTES)]
    edges = np.unique(np.concatenate([*begins, *regular]))
    addresses = [
        (starts - begin)[np.searchsorted(begin, edges, "right") - 1] + edges
        for (starts, _), begin in zip(sides, begins, strict=True)
    ]
    return np.column_stack([*addresses, np.diff(edges, append=size)])
