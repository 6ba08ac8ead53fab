"""For plugins whose sender writes straight to the receiver's addresses."""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..events.codec import UNREADABLE, encode
from .copying import blocks_within
from .memory import Geometry
from .plan import plan
from .plugin import Target, WriteOrder

MAX_PIECE_BYTES = 2**18
"""A posted piece cannot be taken back, so small ones let a cancelled write end soon."""


class _Described(msgspec.Struct, array_like=True):
    geometry: Geometry
    tensors: list[tuple[int, int]]
    blocks: Sequence[int]


def describe_targets(targets: Sequence[Target]) -> bytes:
    """Where a grant's blocks are, for the sender's `plan_write`."""
    return encode([_Described(memory.geometry, memory.tensors(), blocks) for memory, blocks in targets])


def plan_write(order: WriteOrder, described: bytes) -> NDArray[np.int64]:
    """A row for each piece: its source address, its target address and its length. It lies in one tensor on each side.

    Raises `ValueError` unless the write fits its grant.
    """
    try:
        pools = msgspec.msgpack.decode(described, type=list[_Described])
    except UNREADABLE as error:
        raise ValueError(f"this is not a description of targets: {error}") from None
    ours, count = order.memory.geometry, len(order.blocks)
    size = count * ours.bytes_per_block(order.source)
    blocks = blocks_within([(p.geometry, p.blocks) for p in pools], order.pool, order.offset, count, order.target, size)
    theirs, cut = pools[order.pool].geometry, ours.cut(order.source)
    sides = [
        np.array(runs).reshape(-1, 2).T
        for runs in (
            plan(order.memory.tensors()[ours.tensors(order.source)], order.blocks, cut),
            plan(pools[order.pool].tensors[theirs.tensors(order.target)], blocks, theirs.cut(order.target)),
        )
    ]
    # Both sides list the same stream of bytes. A piece begins wherever a run of either does, or a tensor.
    begins = [np.cumsum(lengths) - lengths for _, lengths in sides]
    regular = [np.arange(0, size, step) for step in (count * cut.size, MAX_PIECE_BYTES)]
    edges = np.unique(np.concatenate([*begins, *regular]))
    addresses = [
        (starts - begin)[np.searchsorted(begin, edges, "right") - 1] + edges
        for (starts, _), begin in zip(sides, begins, strict=True)
    ]
    return np.column_stack([*addresses, np.diff(edges, append=size)])
