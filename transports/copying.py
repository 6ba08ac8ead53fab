"""For plugins whose receiver copies: a write as one string of bytes."""

import ctypes
import io
from collections.abc import Sequence
from typing import Annotated

import msgspec

from ..events.codec import UNREADABLE, encode
from ..events.window import Window
from .memory import Geometry, Memory
from .plugin import Target, WriteOrder

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Frame(msgspec.Struct, array_like=True):
    pool: _Count
    offset: _Count
    blocks: _Count
    window: Window
    contents: bytes


def pack_write(order: WriteOrder) -> bytes:
    """Its bytes, and where in the grant they go. The source blocks are not read again."""
    return encode(_Frame(order.pool, order.offset, len(order.blocks), order.target, read_bytes(order)))


def land_write(targets: Sequence[Target], packed: bytes) -> None:
    """Puts what `pack_write` made into a grant's blocks. Raises `ValueError`, and writes nothing, unless it fits."""
    try:
        frame = msgspec.msgpack.decode(packed, type=_Frame)
    except UNREADABLE as error:
        raise ValueError(f"this is not a packed write: {error}") from None
    grant = [(memory.geometry, blocks) for memory, blocks in targets]
    blocks = blocks_within(grant, frame.pool, frame.offset, frame.blocks, frame.window, len(frame.contents))
    land_bytes(targets[frame.pool][0], blocks, frame.window, frame.contents)


def blocks_within(
    grant: Sequence[tuple[Geometry, Sequence[int]]], pool: int, offset: int, count: int, window: Window, size: int
) -> Sequence[int]:
    """Those that a write of `size` bytes fills. Raises `ValueError` unless it fills them exactly."""
    if not (0 <= pool < len(grant) and 0 <= offset < offset + count <= len(grant[pool][1])):
        raise ValueError("the write lies outside its grant")
    geometry, blocks = grant[pool]
    if size != count * geometry.bytes_per_block(window):
        raise ValueError("the write has another size than its place in the grant")
    return blocks[offset : offset + count]


def read_bytes(order: WriteOrder) -> bytes:
    runs, _keeps_them_valid = order.memory.gather(order.blocks, order.source)
    return b"".join(map(ctypes.string_at, runs[::2], runs[1::2]))


def land_bytes(memory: Memory, blocks: Sequence[int], window: Window, contents: bytes) -> None:
    loan, source = memory.prepare(blocks, window), io.BytesIO(contents)
    for address, length in zip(loan[0][::2], loan[0][1::2], strict=True):
        source.readinto((ctypes.c_char * length).from_address(address))
    memory.scatter(loan, blocks, window)
