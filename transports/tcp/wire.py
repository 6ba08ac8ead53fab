"""The protocol of a TCP data connection.

Each end first proves that it has the key. Then the writer sends frames, each a header followed by its bytes, and the
reader answers each frame with `LANDED` or `REFUSED`. While a slow frame is arriving, the reader sends `ARRIVING` at
intervals, because buffers along the path hide that progress from the writer.
"""

import hmac
import secrets
import select
import socket
import struct
from collections.abc import Sequence
from math import ceil, prod

from msgspec import Struct
from msgspec.structs import astuple, replace

from ...events.window import Window
from ..memory import MAX_BLOCK_BYTES
from ..plugin import WriteOrder

MAGIC = b"KVR2"
GRANT = struct.Struct("!H16s")
"""A grant: the receiver's data port, and a random token. The host comes from the receiver's peer id."""
HEADER = struct.Struct("!16s9Q")
LANDED, REFUSED, ARRIVING = b"\x01", b"\x00", b"\x02"

FRAME_BYTES = 8 * 2**20
"""The largest frame, unless one block of one layer is larger.

It is big because each frame takes the GIL a few times.
"""
_MIN_FRAME_BYTES = 2 * 2**20
"""A write is not split into smaller frames than this, since they would cost more time than they save."""
HANDSHAKE_S = 10
SILENCE_S = 120
"""How long a connection may be silent while it fills no room. A writer closes an idle connection well before that."""
_MAX_FRAME_ROWS = 2**18
_NONCE_BYTES, _PROOF_BYTES = 16, 32
_WAIT_ALL = int(socket.MSG_WAITALL)


class Header(Struct, frozen=True, gc=False):
    """The header of a frame: the grant's token, and where in the grant the `size` bytes go. `blocks` is a count."""

    token: bytes
    pool: int
    offset: int
    blocks: int
    size: int
    window: Window

    def pack(self) -> bytes:
        return HEADER.pack(self.token, self.pool, self.offset, self.blocks, self.size, *astuple(self.window))

    @staticmethod
    def unpack(data: bytes) -> "Header":
        token, pool, offset, blocks, size, *window = HEADER.unpack(data)
        if not 0 < size <= MAX_BLOCK_BYTES:
            raise ValueError(f"a frame of {size:,} bytes")
        return Header(token, pool, offset, blocks, size, Window(*window))


Frame = tuple[Header, Sequence[int], Window]
"""A header, and the blocks and the window that its bytes come from."""


def split_into_frames(order: WriteOrder, wanted: int = 1) -> list[Frame]:
    """Split a write, by layers and then by blocks, into frames that keep to the limits on bytes and rows.

    Make at least `wanted` frames, unless they would be small. A cell is one block of one layer, and is never split.
    """
    geometry, source, count = order.memory.geometry, order.source, len(order.blocks)
    token = GRANT.unpack(order.grant)[1]
    byte_slice, layers = geometry.byte_slice(source), source.end_layer - source.first_layer
    cell_bytes = byte_slice.size * geometry.tensors_per_layer
    # Count the rows on whichever side slices its blocks more finely.
    rows = max(byte_slice.pieces, prod(geometry.block_shape[: max(1, order.target.axis) - 1]))
    share = max(_MIN_FRAME_BYTES // cell_bytes, ceil(count * layers / wanted))
    cells = max(1, min(share, FRAME_BYTES // cell_bytes, _MAX_FRAME_ROWS // rows))
    if count * layers <= cells:
        header = Header(token, order.pool, order.offset, count, count * layers * cell_bytes, order.target)
        return [(header, order.blocks, source)]
    block_step, layer_step = min(count, cells), max(1, cells // count)
    result: list[Frame] = []
    for layer in range(0, layers, layer_step):
        end = min(layers, layer + layer_step)
        source_window, target_window = _narrowed(source, layer, end), _narrowed(order.target, layer, end)
        for first in range(0, count, block_step):
            blocks = order.blocks[first : first + block_step]
            size = len(blocks) * (end - layer) * cell_bytes
            header = Header(token, order.pool, order.offset + first, len(blocks), size, target_window)
            result.append((header, blocks, source_window))
    return result


def _narrowed(window: Window, first: int, end: int) -> Window:
    """Return the layers `first:end` of the window, counted from its first layer."""
    return replace(window, first_layer=window.first_layer + first, end_layer=window.first_layer + end)


def handshake_as_writer(connection: socket.socket, key: bytes) -> None:
    """Authenticate a connection that we made. Raise `ConnectionError` if the reader lacks the key."""
    hello = MAGIC + secrets.token_bytes(_NONCE_BYTES)
    connection.sendall(hello)
    transcript = hello + receive(connection, _NONCE_BYTES)
    connection.sendall(_proof(key, b"writer", transcript))
    if not hmac.compare_digest(receive(connection, _PROOF_BYTES), _proof(key, b"reader", transcript)):
        raise ConnectionError("it does not have our secret")


def handshake_as_reader(connection: socket.socket, key: bytes) -> None:
    """Authenticate a connection that we accepted. Raise `ConnectionError` if the writer lacks the key.

    The writer gives its proof first, so that an attacker who connects gets nothing to test guesses against.
    """
    hello, nonce = receive(connection, len(MAGIC) + _NONCE_BYTES), secrets.token_bytes(_NONCE_BYTES)
    if not hello.startswith(MAGIC):
        raise ConnectionError("it does not speak our protocol")
    connection.sendall(nonce)
    if not hmac.compare_digest(receive(connection, _PROOF_BYTES), _proof(key, b"writer", hello + nonce)):
        raise ConnectionError("it does not have our secret")
    connection.sendall(_proof(key, b"reader", hello + nonce))


def _proof(key: bytes, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(key, role + transcript, "sha256")


def receive(connection: socket.socket, size: int, part: str = "the handshake") -> bytes:
    """Read exactly `size` bytes. Raise `OSError` if the connection closes, or is silent for `SILENCE_S`."""
    data = b""
    while len(data) < size:
        try:
            more = connection.recv(size - len(data), _WAIT_ALL)
        except BlockingIOError:  # Wait in `poll`, so that an idle connection does not wake every 50 ms.
            readable = select.poll()
            readable.register(connection, select.POLLIN)
            if readable.poll(SILENCE_S * 1000):
                continue
            raise TimeoutError from None
        if not more:
            raise ConnectionError(f"it hung up in {part}")
        data += more
    return data
