"""The data connection's format, and moving a list of buffers through a socket.

The writer sends frames: a header, then that many bytes. The reader answers each frame with one byte.
"""

import os
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress

MAGIC = b"KVR1"
HEADER = struct.Struct("!4s16sQQQ")
"""Magic, the grant's token, the offset and the number of blocks, and the bytes that follow."""
GRANT = struct.Struct("!4sH16s")
"""IPv4 address, port, and a token that nobody can guess or mint twice."""
LANDED, REFUSED = b"\x01", b"\x00"

FRAME_BYTES = 8 * 2**20
SCRATCH_BYTES = 2**18

_MAX_BUFFERS = os.sysconf("SC_IOV_MAX")
_PATIENCE = struct.pack("ll", 0, 50_000)


def configure(connection: socket.socket, timed_direction: int) -> None:
    """Blocking calls, which stay out of Python for long, but return every 50 ms to see if they should stop."""
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.SOL_SOCKET, timed_direction, _PATIENCE)


def hang_up(connection: socket.socket) -> None:
    """Wakes any thread that is blocked on it, which `close` would not."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def pump(move: Callable[[Sequence[memoryview]], int], views: list[memoryview], stop: Callable[[], bool]) -> int:
    """Calls `move` until all of `views` is through or `stop()` holds. Returns the bytes that are left."""
    index = 0
    while index < len(views) and not stop():
        batch = views[index : index + _MAX_BUFFERS]
        try:
            moved = move(batch)
        except BlockingIOError:
            continue
        if moved == 0:
            raise ConnectionError("the peer closed the connection")
        if moved == sum(map(len, batch)):
            index += len(batch)
            continue
        while moved >= len(views[index]):
            moved -= len(views[index])
            index += 1
        views[index] = views[index][moved:]
    return sum(map(len, views[index:]))


def pump_scratch(
    move: Callable[[Sequence[memoryview]], int], scratch: memoryview, count: int, stop: Callable[[], bool]
) -> None:
    """Moves the rest of an abandoned frame through `scratch`, so that the connection serves other rooms."""
    while count and not stop():
        piece = scratch[:count]
        count -= len(piece)
        pump(move, [piece], stop)
