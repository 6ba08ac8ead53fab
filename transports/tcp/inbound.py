"""The receiving half of the TCP transport. Each connection has a thread that reads straight into granted blocks."""

import logging
import secrets
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..address import Site, join_address
from ..plugin import EVENT_POLL_S, LATE_FRAME, Listener, Target
from .sockets import VectoredIO, configure, shut_down
from .wire import ARRIVING, GRANT, HANDSHAKE_S, HEADER, LANDED, REFUSED, Header, handshake_as_reader, receive

MAX_CONNECTIONS = 5 * 4096
"""Enough for 4,096 writers that have the default number of connections each."""
MAX_HANDSHAKES = 256
"""The most handshakes at once. Past this the oldest is closed, so that silent connections cannot keep peers out."""
_SCRATCH_BYTES = 2**18
_ARRIVING_EVERY_S = 0.04

_logger = logging.getLogger("kvratchet")


@dataclass(slots=True)
class _Grant:
    """The blocks that frames with one token may fill."""

    ticket: int
    token: bytes
    targets: Sequence[Target]
    ready_events: list[Any]
    """For each target, the CUDA event after which its blocks may be overwritten, or None."""
    readers: int = 0
    """How many threads are reading a frame into these blocks."""
    revoked: bool = False

    def fits(self, header: Header) -> bool:
        """Return whether the frame lies inside the grant and has the right size."""
        try:
            memory, blocks = self.targets[header.pool]
            size = header.blocks * memory.geometry.bytes_per_block(header.window)
        except (IndexError, ValueError):
            return False
        return header.offset + header.blocks <= len(blocks) and header.size == size


class _ArrivalNotice:
    """A callback that sends `ARRIVING` to the writer, at a limited rate, while a frame is being received."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sent_at = time.monotonic()

    def __call__(self) -> None:
        if (now := time.monotonic()) - self._sent_at >= _ARRIVING_EVERY_S:
            self._sent_at = now
            # Never block here, or a writer that does not read would delay revoking the blocks.
            with suppress(BlockingIOError):
                self._connection.send(ARRIVING, socket.MSG_DONTWAIT)


class Inbound:
    """Accepts data connections, and copies their frames into granted blocks."""

    def __init__(self, site: Site, listener: Listener) -> None:
        self._site = site
        self._server: socket.socket | None = None
        self._listener = listener
        self._lock = threading.Lock()
        self._by_token: dict[bytes, _Grant] = {}
        self._by_ticket: dict[int, _Grant] = {}
        self._readers: dict[socket.socket, threading.Thread] = {}
        self._handshaking: dict[socket.socket, None] = {}
        self._closing = False

    def listen(self) -> None:
        """Open the data port if it is not open. This waits for the first pool, so a node without pools has no port."""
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
        """End a grant, and report it fenced as soon as no thread is reading into its blocks."""
        with self._lock:
            grant = self._by_ticket.get(ticket)
            if grant is not None:
                grant.revoked = True
                self._by_token.pop(grant.token, None)
                if grant.readers:
                    return  # The last reader to finish reports the fence.
                del self._by_ticket[ticket]
        self._listener.fenced(ticket)

    def close(self) -> None:
        self._closing = True
        if self._server is None:
            return
        shut_down(self._server)
        self._acceptor.join()
        self._server.close()
        with self._lock:
            readers = list(self._readers.values())
            for connection in self._readers:
                shut_down(connection)
        for reader in readers:
            reader.join()

    def _accept(self, server: socket.socket) -> None:
        while not self._closing:
            try:
                connection, _ = server.accept()
            except OSError:
                time.sleep(0 if self._closing else 0.05)  # The process is probably out of descriptors.
                continue
            if not self._admit(connection):
                connection.close()
                self._listener.dropped("too many data connections")

    def _admit(self, connection: socket.socket) -> bool:
        """Start a thread for a new connection. Return False if there are too many connections or threads."""
        reader = threading.Thread(target=self._serve, args=[connection], name="kvratchet-tcp-read", daemon=True)
        with self._lock:
            if len(self._handshaking) >= MAX_HANDSHAKES:
                oldest = next(iter(self._handshaking))
                del self._handshaking[oldest]
                shut_down(oldest)
            if len(self._readers) >= MAX_CONNECTIONS:
                return False
            self._readers[connection], self._handshaking[connection] = reader, None
        try:
            reader.start()
        except RuntimeError:  # The system cannot start another thread.
            with self._lock:
                del self._readers[connection], self._handshaking[connection]
            return False
        return True

    def _serve(self, connection: socket.socket) -> None:
        try:
            if self._handshake(connection):
                configure(connection, socket.SO_RCVTIMEO)
                while not self._closing:
                    self._read_frame(connection)
        except OSError:
            pass  # The writer sees the broken connection too, and fails its rooms.
        except Exception:
            _logger.exception("a frame could not be put in its blocks")
        finally:
            with self._lock:
                del self._readers[connection]
                connection.close()

    def _handshake(self, connection: socket.socket) -> bool:
        """Return whether the writer proved that it has the key."""
        try:
            connection.settimeout(HANDSHAKE_S)
            handshake_as_reader(connection, self._site.key)
        except OSError:
            self._listener.dropped("a data connection failed its handshake")
            return False
        finally:
            with self._lock:
                self._handshaking.pop(connection, None)
        return True

    def _read_frame(self, connection: socket.socket) -> None:
        """Read one frame and answer it. Bytes that may not land are read and discarded."""
        try:
            header = Header.unpack(receive(connection, HEADER.size, "a header"))
        except ValueError:
            self._listener.dropped("a bad data frame")
            raise ConnectionError from None
        unread, landed, arriving = header.size, False, _ArrivalNotice(connection)
        if grant := self._acquire_grant(header):
            try:
                unread, landed = self._fill(connection, grant, header, arriving)
            finally:
                self._release_grant(grant)
        for skipped in range(0, unread, _SCRATCH_BYTES):
            receive(connection, min(_SCRATCH_BYTES, unread - skipped), "a frame")
            arriving()
        connection.sendall(LANDED if landed else REFUSED)

    def _fill(
        self, connection: socket.socket, grant: _Grant, header: Header, arriving: _ArrivalNotice
    ) -> tuple[int, bool]:
        """Read a frame into its blocks, stopping early if the grant is revoked.

        Return how many bytes are left unread, and whether the frame has landed.
        """

        def stop() -> bool:
            return grant.revoked or self._closing

        (memory, granted), event = grant.targets[header.pool], grant.ready_events[header.pool]
        blocks = granted[header.offset : header.offset + header.blocks]
        view = memory.prepare(blocks, header.window)
        frame_io = VectoredIO(connection.fileno(), view, header.size)
        frame_io.receive(stop, arriving)
        # GPU kernels that were queued before the grant may still be using the blocks.
        while not (event is None or stop() or memory.is_event_done(event)):
            time.sleep(EVENT_POLL_S)
        if stop():
            return frame_io.left, False
        memory.scatter(view, blocks, header.window)
        return 0, True

    def _acquire_grant(self, header: Header) -> _Grant | None:
        """Return the frame's grant, and count this thread as its reader. Return None if the frame is refused."""
        with self._lock:
            grant = self._by_token.get(header.token)
            if grant is not None and grant.fits(header):
                grant.readers += 1
                return grant
        self._listener.dropped(LATE_FRAME if grant is None else "a bad data frame")
        return None

    def _release_grant(self, grant: _Grant) -> None:
        with self._lock:
            grant.readers -= 1
        if grant.revoked:
            self.revoke(grant.ticket)


def _listen(site: Site) -> socket.socket:
    family = socket.AF_INET6 if ":" in site.ip else socket.AF_INET
    try:
        # New connections wait in the backlog for as long as this process holds the GIL.
        return socket.create_server(
            (site.ip, site.data_port), family=family, backlog=MAX_CONNECTIONS, dualstack_ipv6=site.ip == "::"
        )
    except OSError as error:
        address = join_address(site.ip, site.data_port)
        raise OSError(error.errno, f"data_port: cannot listen on {address}: {error.strerror}") from None
