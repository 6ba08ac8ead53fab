"""The receiving half: one thread for each connection, reading straight into granted blocks."""

import secrets
import select
import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ..plugin import Listener
from ..pool import Pool
from .wire import GRANT, HEADER, LANDED, MAGIC, REFUSED, SCRATCH_BYTES, configure, hang_up, pump, pump_scratch

MAX_CONNECTIONS = 4096


@dataclass(slots=True)
class _Grant:
    ticket: int
    token: bytes
    pool: Pool
    blocks: Sequence[int]
    readers: int = 0
    revoked: bool = False


class Inbound:
    def __init__(self, server: socket.socket, listener: Listener) -> None:
        self._server = server
        ip, self._port = server.getsockname()
        self._ip = socket.inet_aton(ip)
        self._listener = listener
        self._lock = threading.Lock()
        self._by_token: dict[bytes, _Grant] = {}
        self._by_ticket: dict[int, _Grant] = {}
        self._readers: dict[socket.socket, threading.Thread] = {}
        self._closing = False
        self._acceptor = threading.Thread(target=self._accept, name="kvratchet-tcp-accept", daemon=True)
        self._acceptor.start()

    def grant(self, ticket: int, pool: Pool, blocks: Sequence[int]) -> bytes:
        grant = _Grant(ticket, secrets.token_bytes(16), pool, blocks)
        with self._lock:
            self._by_token[grant.token] = self._by_ticket[ticket] = grant
        return GRANT.pack(self._ip, self._port, grant.token)

    def revoke(self, ticket: int) -> None:
        with self._lock:
            grant = self._by_ticket.get(ticket)
            if grant is not None:
                grant.revoked = True
                self._by_token.pop(grant.token, None)
                if grant.readers:
                    return  # the last one to leave reports the fence
                del self._by_ticket[ticket]
        self._listener.fenced(ticket)

    def close(self) -> None:
        self._closing = True
        hang_up(self._server)
        self._acceptor.join()
        self._server.close()
        with self._lock:
            readers = list(self._readers.values())
            for connection in self._readers:
                hang_up(connection)
        for reader in readers:
            reader.join()

    def _accept(self) -> None:
        while not self._closing:
            try:
                connection, _ = self._server.accept()
            except OSError:
                time.sleep(0 if self._closing else 0.05)  # out of descriptors, most likely
                continue
            with self._lock:
                if len(self._readers) >= MAX_CONNECTIONS:
                    connection.close()
                    continue
                reader = threading.Thread(target=self._read, args=[connection], name="kvratchet-tcp-read", daemon=True)
                self._readers[connection] = reader
            reader.start()

    def _read(self, connection: socket.socket) -> None:
        def move(views: Sequence[memoryview]) -> int:
            return connection.recvmsg_into(views, 0, socket.MSG_WAITALL)[0]

        def closing() -> bool:
            return self._closing

        header, scratch = memoryview(bytearray(HEADER.size)), memoryview(bytearray(SCRATCH_BYTES))
        readable = select.poll()
        readable.register(connection, select.POLLIN)
        try:
            configure(connection, socket.SO_RCVTIMEO)
            while readable.poll() and not pump(move, [header], closing):
                magic, token, offset, count, size = HEADER.unpack(header)
                if magic != MAGIC:
                    return
                grant = self._enter(token, offset, count, size)
                unread = size
                if grant is not None:
                    try:
                        views = grant.pool.views(grant.blocks[offset : offset + count])
                        unread = pump(move, views, lambda grant=grant: grant.revoked or self._closing)
                    finally:
                        self._leave(grant)
                pump_scratch(move, scratch, unread, closing)
                connection.sendall(LANDED if grant is not None and not unread else REFUSED)
        except OSError:
            pass  # the writer sees the same break, and fails its rooms
        finally:
            with self._lock:
                del self._readers[connection]
                connection.close()

    def _enter(self, token: bytes, offset: int, count: int, size: int) -> _Grant | None:
        with self._lock:
            grant = self._by_token.get(token)
            if grant is None or offset + count > len(grant.blocks) or size != count * grant.pool.block_bytes:
                return None
            grant.readers += 1
            return grant

    def _leave(self, grant: _Grant) -> None:
        with self._lock:
            grant.readers -= 1
        if grant.revoked:
            self.revoke(grant.ticket)
