"""Helpers for plugins whose receiver copies: a write is packed into one byte string, and unpacked into blocks."""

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


class _PackedWrite(msgspec.Struct, array_like=True):
    """A write's bytes, and their position in the grant. `blocks` is a count."""

    pool: _Count
    offset: _Count
    blocks: _Count
    window: Window
    contents: bytes


def pack_write(order: WriteOrder) -> bytes:
    """Copy a write's bytes, and their position in the grant, into one byte string.

    It also works on CUDA pools. Once it returns, the write's source blocks are no longer needed.

    Args:
        order: The write, as given to `Transport.write`.

    Returns:
        The bytes to pass to `land_write` on the receiver.
    """
    return encode(_PackedWrite(order.pool, order.offset, len(order.blocks), order.target, read_bytes(order)))


def land_write(targets: Sequence[Target], packed: bytes) -> None:
    """Copy a packed write into a grant's blocks.

    It also works on CUDA pools. The bytes are in place when it returns.

    Args:
        targets: The grant's blocks, as given to `Transport.grant`.
        packed: What `pack_write` returned on the sender.

    Raises:
        ValueError: `packed` is malformed, or does not fit the grant. Nothing has been written.
    """
    try:
        write = msgspec.msgpack.decode(packed, type=_PackedWrite)
    except UNREADABLE as error:
        raise ValueError(f"this is not a packed write: {error}") from None
    grant = [(memory.geometry, blocks) for memory, blocks in targets]
    blocks = blocks_within(grant, write.pool, write.offset, write.blocks, write.window, len(write.contents))
    land_bytes(targets[write.pool][0], blocks, write.window, write.contents)


def blocks_within(
    grant: Sequence[tuple[Geometry, Sequence[int]]], pool: int, offset: int, count: int, window: Window, size: int
) -> Sequence[int]:
    """Return the granted blocks that a write of `size` bytes fills.

    Raise `ValueError` unless the write lies inside the grant and fills `window` of those blocks exactly.
    """
    if not (0 <= pool < len(grant) and 0 <= offset < offset + count <= len(grant[pool][1])):
        raise ValueError("the write lies outside its grant")
    geometry, blocks = grant[pool]
    if size != count * geometry.bytes_per_block(window):
        raise ValueError("the write has another size than its place in the grant")
    return blocks[offset : offset + count]


def read_bytes(order: WriteOrder) -> bytes:
    """Return a copy of the write's source bytes."""
    runs, _owner = order.memory.gather(order.blocks, order.source)
    return b"".join(map(ctypes.string_at, runs[::2], runs[1::2]))


def land_bytes(memory: Memory, blocks: Sequence[int], window: Window, contents: bytes) -> None:
    """Copy `contents` into `window` of the blocks. The caller has checked that the sizes match."""
    view, source = memory.prepare(blocks, window), io.BytesIO(contents)
    for address, length in zip(view[0][::2], view[0][1::2], strict=True):
        source.readinto((ctypes.c_char * length).from_address(address))
    memory.scatter(view, blocks, window)
