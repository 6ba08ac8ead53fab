"""Reads the `blocks` and `start` arguments of a room's calls, which are given once for each of its pools."""

from collections.abc import Iterable
from typing import Any, TypeVar, cast

from ...fsm.room.protocol import BlockRange
from ...fsm.room.status import Status
from ..handles import block_indices, check_int
from .allocation import check_current
from .pool import Pool
from .room_impl import Indices, RoomImpl

T = TypeVar("T")

Blocks = Iterable[int] | Iterable[range] | dict[Pool, Any]
Starts = int | dict[Pool, int]


def read_blocks(room: RoomImpl, blocks: Blocks) -> list[tuple[tuple[int, ...], tuple[int, ...] | None]]:
    """Return, for each of the room's pools, its blocks and the lengths of any ranges that they were given as."""
    by_pool = list(zip(_by_pool(room, cast(Any, blocks), "blocks", ()), room.pools, strict=True))
    for some, pool in () if room.status is Status.FAILED else by_pool:
        check_current(some, pool.history)
    return [block_indices(some, pool.name, pool.blocks) for some, pool in by_pool]


def read_destination(
    room: RoomImpl, blocks: Blocks, start: Starts, partial: bool
) -> tuple[Indices, tuple[BlockRange, ...]]:
    """Return a receiver's blocks, and the part of the request that they are for. Raises if they cannot be written."""
    read = read_blocks(room, blocks)
    ranges: list[BlockRange] = []
    starts = [0] * len(read) if start == 0 else _by_pool(room, start, "start", 0)
    for (indices, rows), first in zip(read, starts, strict=True):
        if len(set(indices)) < len(indices):
            raise ValueError("a destination block is named twice, so one source block would overwrite another")
        if rows is not None and first:
            raise ValueError("start= does not go with row ranges: have the sender leave out those that you have")
        ranges.append(BlockRange(check_int(first, "start"), len(indices), rows, not partial))
    all_indices = tuple([indices for indices, _ in read])
    room.check_blocks(all_indices)
    return all_indices, tuple(ranges)


def _by_pool(room: RoomImpl, given: T | dict[Pool, T], what: str, missing: T) -> list[T]:
    pools = room.pool_handles
    if not isinstance(given, dict):
        if len(pools) > 1:
            raise TypeError(f"room {room.key} has several pools, so give {what} as {{pool: ...}}")
        return [given]
    by_pool = cast(dict[Pool, T], given)
    for pool in by_pool:
        if pool not in pools:
            raise ValueError(f"{what} names {pool!r}, and the pools of room {room.key} are {list(pools)}")
    return [by_pool.get(pool, missing) for pool in pools]
