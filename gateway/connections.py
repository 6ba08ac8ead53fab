"""Bounds what clients hold: connections, the time for which they may stall, and the bytes of their bodies."""

import asyncio
import resource
import time
from collections.abc import Generator
from contextlib import contextmanager

from aiohttp import web

from .bodies import MAX_BODY_BYTES
from .errors import HttpError

IDLE_S = 75
"""How long a connection may go without a request. It is above the 60 s of most load balancers."""
UPLOAD_S, NOT_READING_S = 120, 60
MAX_OPEN_BYTES = 2 * 2**30
"""The limit on all open bodies, of which large ones get only half. It is also the limit on all unread answers."""
_LARGE_BYTES = 2**20
_SPARE_DESCRIPTORS, _MAX_CONNECTIONS = 256, 100_000

_Connection = web.RequestHandler


class Connections:
    """Reads bodies within the limits, and drops the connections of clients that stall."""

    def __init__(self) -> None:
        _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
        descriptors = min(descriptors % 2**63, 3 * _MAX_CONNECTIONS + _SPARE_DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        self.limit = max(16, (descriptors - _SPARE_DESCRIPTORS) // 3)
        """The most connections. Each may need two more descriptors, for its engines."""
        self._open_bytes = 0
        self._bytes_of: dict[_Connection, int] = {}
        self._served: set[_Connection] = set()
        """The connections whose request has arrived in full, and is being served."""
        self._idle_since: dict[_Connection, float] = {}
        self._unsent: dict[_Connection, tuple[int, float]] = {}
        """For each connection with bytes that its client has yet to take, their number and when it last fell."""

    @contextmanager
    def serving(self, http: web.BaseRequest) -> Generator[None]:
        self._idle_since[connection := http.protocol] = time.monotonic() + UPLOAD_S - IDLE_S
        try:
            yield
        finally:
            self._served.discard(connection)
            self._idle_since.pop(connection, None)
            self._open_bytes -= self._bytes_of.pop(connection, 0)

    async def read_body(self, http: web.BaseRequest) -> bytes:
        """Return a request's body. Call it within `serving`."""
        too_large = HttpError(413, f"a request may have up to {MAX_BODY_BYTES:,} bytes")
        if (http.content_length or 0) > MAX_BODY_BYTES:
            raise too_large
        if http.headers.get("Expect", "").lower() == "100-continue" and http.transport is not None:
            http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        parts, size, connection = list[bytes](), 0, http.protocol
        while not http.content.at_eof():
            parts.append(part := await http.content.readany())
            size = self._bytes_of[connection] = size + len(part)
            self._open_bytes += len(part)
            if size > MAX_BODY_BYTES:
                raise too_large
            if self._open_bytes > MAX_OPEN_BYTES // (2 if size > _LARGE_BYTES else 1):
                raise HttpError(429, "the gateway holds too many large requests")
        if len(self._served) >= self.limit - self.limit // 16:
            raise HttpError(429, "the gateway has too many open requests")
        self._served.add(connection)
        return b"".join(parts)

    def sweep(self, connections: list[_Connection], now: float) -> None:
        """Drop the connections that have stalled, and the longest idle ones if there are too many."""
        idle_since: dict[_Connection, float] = {}
        unsent: dict[_Connection, tuple[int, float]] = {}
        for connection in connections:
            if (transport := connection.transport) is None:
                continue
            if size := transport.get_write_buffer_size():
                before, since = self._unsent.get(connection, (0, now))
                unsent[connection] = size, since if size >= before else now
                if now - unsent[connection][1] > NOT_READING_S:
                    transport.abort()
            elif connection not in self._served:
                idle_since[connection] = self._idle_since.get(connection, now)
        if sum(size for size, _ in unsent.values()) > MAX_OPEN_BYTES:
            _abort(max(unsent, key=unsent.__getitem__).transport)
        self._idle_since, self._unsent, excess = idle_since, unsent, len(connections) - self.limit
        oldest = sorted(idle_since, key=idle_since.__getitem__)[:excess] if excess > 0 else []
        for connection in [*oldest, *(each for each, since in idle_since.items() if now - since > IDLE_S)]:
            _abort(connection.transport)


def _abort(transport: asyncio.Transport | None) -> None:
    if transport is not None:
        transport.abort()
