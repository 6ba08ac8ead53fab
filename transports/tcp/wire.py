"""The data connection's format.

Each end first proves that it has the key. Then the writer sends frames, each a header and that many
bytes, and the reader answers each frame with one byte. While a slow frame is arriving, the reader says so
now and then, since buffers on the way hide that from the writer.
"""

import hmac
import secrets
import socket
import struct
from collections.abc import Sequence
from math import prod

from msgspec import Struct
from msgspec.structs import astuple, replace

from ...events.window import Window
from ..memory import MAX_BLOCK_BYTES
from ..plugin import WriteOrder

MAGIC = b"KVR2"
GRANT = struct.Struct("!H16s")
"""The port, and a token that nobody can guess or mint twice. The host is the peer's own."""
HEADER = struct.Struct("!16s9Q")
LANDED, REFUSED, ARRIVING = b"\x01", b"\x00", b"\x02"

FRAME_BYTES = 32 * 2**20
"""Large, since each frame takes a few turns at the GIL. Only one block of one layer may be larger."""
HANDSHAKE_S = 10
_MAX_FRAME_ROWS = 2**18
_NONCE_BYTES, _PROOF_BYTES = 16, 32


class Header(Struct, frozen=True, gc=False):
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


def frames(order: WriteOrder) -> list[Frame]:
    geometry, source, count = order.memory.geometry, order.source, len(order.blocks)
    token, cut, layers = GRANT.unpack(order.grant)[1], geometry.cut(source), source.end_layer - source.first_layer
    cell_bytes = cut.size * geometry.tensors_per_layer
    rows = prod(geometry.block_shape[: max(1, source.axis, order.target.axis) - 1])  # on whichever side is cut
    cells = max(1, min(FRAME_BYTES // cell_bytes, _MAX_FRAME_ROWS // rows))
    if count * layers <= cells:
        header = Header(token, order.pool, order.offset, count, count * layers * cell_bytes, order.target)
        return [(header, order.blocks, source)]
    block_step, layer_step = min(count, cells), max(1, cells // count)
    result: list[Frame] = []
    for layer in range(0, layers, layer_step):
        end = min(layers, layer + layer_step)
        here, there = _narrowed(source, layer, end), _narrowed(order.target, layer, end)
        for first in range(0, count, block_step):
            blocks = order.blocks[first : first + block_step]
            size = len(blocks) * (end - layer) * cell_bytes
            result.append((Header(token, order.pool, order.offset + first, len(blocks), size, there), blocks, here))
    return result


def _narrowed(window: Window, first: int, end: int) -> Window:
    return replace(window, first_layer=window.first_layer + first, end_layer=window.first_layer + end)


def greet_reader(connection: socket.socket, key: bytes) -> None:
    hello = MAGIC + secrets.token_bytes(_NONCE_BYTES)
    connection.sendall(hello)
    said = hello + _receive(connection, _NONCE_BYTES)
    connection.sendall(_proof(key, b"writer", said))
    if not hmac.compare_digest(_receive(connection, _PROOF_BYTES), _proof(key, b"reader", said)):
        raise ConnectionError("it does not have our secret")


def greet_writer(connection: socket.socket, key: bytes) -> None:
    """The writer proves itself first, so a stranger gets nothing to test guesses against."""
    hello, nonce = _receive(connection, len(MAGIC) + _NONCE_BYTES), secrets.token_bytes(_NONCE_BYTES)
    if not hello.startswith(MAGIC):
        raise ConnectionError("it does not speak our protocol")
    connection.sendall(nonce)
    if not hmac.compare_digest(_receive(connection, _PROOF_BYTES), _proof(key, b"writer", hello + nonce)):
        raise ConnectionError("it does not have our secret")
    connection.sendall(_proof(key, b"reader", hello + nonce))


def _proof(key: bytes, role: bytes, said: bytes) -> bytes:
    return hmac.digest(key, role + said, "sha256")


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError("it hung up in the handshake")
        data += more
    return data
