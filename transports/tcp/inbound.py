"""The receiving half: one thread for each connection, reading straight into granted blocks."""

import logging
import secrets
import select
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..address import Site, join_address
from ..plugin import EVENT_POLL_S, LATE_FRAME, Listener, Target
from .sockets import Pump, configure, hang_up
from .wire import ARRIVING, GRANT, HANDSHAKE_S, HEADER, LANDED, REFUSED, Header, greet_writer

MAX_CONNECTIONS = 4096
MAX_HANDSHAKES = 256
"""Past this the oldest is cut off, so that strangers who say nothing cannot keep peers out."""
SILENCE_S = 120
"""How long a connection may be silent while it fills no room. A writer closes its own well before."""
_SCRATCH_BYTES = 2**18
_TELL_ARRIVING_S = 0.04
_WAIT_ALL = int(socket.MSG_WAITALL)

_logger = logging.getLogger("kvratchet")


@dataclass(slots=True)
class _Grant:
    ticket: int
    token: bytes
    targets: Sequence[Target]
    marks: list[Any]
    readers: int = 0
    revoked: bool = False

    def fits(self, header: Header) -> bool:
        try:
            memory, blocks = self.targets[header.pool]
            size = header.blocks * memory.geometry.bytes_per_block(header.window)
        except (IndexError, ValueError):
            return False
        return header.offset + header.blocks <= len(blocks) and header.size == size


class _ArrivalNotice:
    """Tells the writer, at intervals, that the bytes of its frame are arriving."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._told_at = time.monotonic()

    def __call__(self) -> None:
        if (now := time.monotonic()) - self._told_at >= _TELL_ARRIVING_S:
            self._told_at = now
            # Never block here, or a writer that does not read would delay revoking the blocks.
            with suppress(BlockingIOError):
                self._connection.send(ARRIVING, socket.MSG_DONTWAIT)


class Inbound:
    def __init__(self, site: Site, listener: Listener) -> None:
        self._site = site
        self._server: socket.socket | None = None
        self._listener = listener
        self._lock = threading.Lock()
        self._by_token: dict[bytes, _Grant] = {}
        self._by_ticket: dict[int, _Grant] = {}
        self._readers: dict[socket.socket, threading.Thread] = {}
        self._greeting: dict[socket.socket, None] = {}
        self._closing = False

    def listen(self) -> None:
        """Only from the first pool on, so that a node without any has no data port."""
        if self._server is None:
            self._server = server = _listen(self._site)
            self._port: int = server.getsockname()[1]
            self._acceptor = threading.Thread(
                target=self._accept, args=[server], name="kvratchet-tcp-accept", daemon=True
            )
            self._acceptor.start()

    def grant(self, ticket: int, targets: Sequence[Target]) -> bytes:
        grant = _Grant(ticket, secrets.token_bytes(16), targets, [memory.record_event() for memory, _ in targets])
        with self._lock:
            self._by_token[grant.token] = self._by_ticket[ticket] = grant
        return GRANT.pack(self._port, grant.token)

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
        if self._server is None:
            return
        hang_up(self._server)
        self._acceptor.join()
        self._server.close()
        with self._lock:
            readers = list(self._readers.values())
            for connection in self._readers:
                hang_up(connection)
        for reader in readers:
            reader.join()

    def _accept(self, server: socket.socket) -> None:
        while not self._closing:
            try:
                connection, _ = server.accept()
            except OSError:
                time.sleep(0 if self._closing else 0.05)  # out of descriptors, most likely
                continue
            if not self._admit(connection):
                connection.close()
                self._listener.dropped("too many data connections")

    def _admit(self, connection: socket.socket) -> bool:
        reader = threading.Thread(target=self._serve, args=[connection], name="kvratchet-tcp-read", daemon=True)
        with self._lock:
            if len(self._greeting) >= MAX_HANDSHAKES:
                oldest = next(iter(self._greeting))
                del self._greeting[oldest]
                hang_up(oldest)
            if len(self._readers) >= MAX_CONNECTIONS:
                return False
            self._readers[connection], self._greeting[connection] = reader, None
        try:
            reader.start()
        except RuntimeError:  # the system has no more threads for us
            with self._lock:
                del self._readers[connection], self._greeting[connection]
            return False
        return True

    def _serve(self, connection: socket.socket) -> None:
        try:
            if self._greet(connection):
                configure(connection, socket.SO_RCVTIMEO)
                while not self._closing:
                    self._read_frame(connection)
        except OSError:
            pass  # the writer sees the same break, and fails its rooms
        except Exception:
            _logger.exception("a frame could not be put in its blocks")
        finally:
            with self._lock:
                del self._readers[connection]
                connection.close()

    def _greet(self, connection: socket.socket) -> bool:
        try:
            connection.settimeout(HANDSHAKE_S)
            greet_writer(connection, self._site.key)
        except OSError:
            self._listener.dropped("a data connection failed its handshake")
            return False
        finally:
            with self._lock:
                self._greeting.pop(connection, None)
        return True

    def _read_frame(self, connection: socket.socket) -> None:
        try:
            header = Header.unpack(_receive(connection, HEADER.size))
        except ValueError:
            self._listener.dropped("a bad data frame")
            raise ConnectionError from None
        unread, landed, arriving = header.size, False, _ArrivalNotice(connection)
        if grant := self._enter(header):
            try:
                unread, landed = self._fill(connection, grant, header, arriving)
            finally:
                self._leave(grant)
        for skipped in range(0, unread, _SCRATCH_BYTES):
            _receive(connection, min(_SCRATCH_BYTES, unread - skipped))
            arriving()
        connection.sendall(LANDED if landed else REFUSED)

    def _fill(
        self, connection: socket.socket, grant: _Grant, header: Header, arriving: _ArrivalNotice
    ) -> tuple[int, bool]:
        """Stops if the grant is revoked. Returns how many bytes are unread, and whether all have landed."""

        def stop() -> bool:
            return grant.revoked or self._closing

        (memory, granted), mark = grant.targets[header.pool], grant.marks[header.pool]
        blocks = granted[header.offset : header.offset + header.blocks]
        loan = memory.prepare(blocks, header.window)
        pump = Pump(connection.fileno(), loan, header.size)
        pump.receive(stop, arriving)
        # Kernels that were queued before the blocks were named may still use them.
        while not (mark is None or stop() or memory.is_event_done(mark)):
            time.sleep(EVENT_POLL_S)
        if stop():
            return pump.left, False
        memory.scatter(loan, blocks, header.window)
        return 0, True

    def _enter(self, header: Header) -> _Grant | None:
        with self._lock:
            grant = self._by_token.get(header.token)
            if grant is not None and grant.fits(header):
                grant.readers += 1
                return grant
        self._listener.dropped(LATE_FRAME if grant is None else "a bad data frame")
        return None

    def _leave(self, grant: _Grant) -> None:
        with self._lock:
            grant.readers -= 1
        if grant.revoked:
            self.revoke(grant.ticket)


def _listen(site: Site) -> socket.socket:
    family = socket.AF_INET6 if ":" in site.ip else socket.AF_INET
    try:
        return socket.create_server((site.ip, site.data_port), family=family, dualstack_ipv6=site.ip == "::")
    except OSError as error:
        address = join_address(site.ip, site.data_port)
        raise OSError(error.errno, f"data_port: cannot listen on {address}: {error.strerror}") from None


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        try:
            more = connection.recv(size - len(data), _WAIT_ALL)
        except BlockingIOError:  # rather than wake every 50 ms while idle
            readable = select.poll()
            readable.register(connection, select.POLLIN)
            if readable.poll(SILENCE_S * 1000):
                continue
            raise TimeoutError from None
        if not more:
            raise ConnectionError
        data += more
    return data
