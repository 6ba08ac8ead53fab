"""Makes HTTP calls to engines, on connections that it keeps for reuse.

It uses httptools' parser directly. Each request makes two or three calls, and with aiohttp's client those took a third
of the gateway's processor time.
"""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from types import TracebackType
from typing import cast

import httptools

from ..events import KvratchetError
from .options import Address

MAX_ANSWER_BYTES = 256 * 2**20
"""The limit on an answer that is not streamed."""
_MAX_HEADER_BYTES, _MAX_UNREAD_BYTES = 2**16, 2**17
_CONNECT_S, _END_S = 5, 0.1
_KEEP_ALIVE_S = 2
"""It is below vLLM's 5 s, so that an engine does not close a connection just as it is used again."""


class CallError(KvratchetError):
    """A call to an engine has broken off. The message never quotes the engine, since it is logged."""


class _Connection(asyncio.Protocol):
    """One connection, and the answer that is arriving on it. The parser calls the methods that begin with `on_`."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.status, self.headers, self.is_complete = 0, dict[bytes, bytes](), True
        self.is_reusable, self.idle_since = True, 0.0
        self._parser = httptools.HttpResponseParser(self)  # pyright: ignore[reportArgumentType]
        self._parts: list[bytes] = []
        self._unread_bytes = 0
        self._error: str | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def ask(self, request: bytes) -> None:
        """Send a request, and wait for the status of its answer."""
        self.status, self.headers, self.is_complete, self._unread_bytes = 0, {}, False, 0
        self._parts.clear()
        if self._error is None:
            self.transport.write(request)
        while not self.status:
            await self._wait()

    async def next_bytes(self) -> bytes:
        while not (self._parts or self.is_complete):
            await self._wait()
        if self._unread_bytes > _MAX_UNREAD_BYTES and not self.transport.is_closing():
            self.transport.resume_reading()
        data, self._parts, self._unread_bytes = b"".join(self._parts), [], 0
        return data

    def is_spent(self) -> bool:
        """Return whether all of the answer has arrived and been read."""
        return self.is_complete and not self._parts

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.is_complete:
            return self._break("it sent more than its answer")
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self._break("its answer is not HTTP")
        self._unread_bytes += len(data) if self._parts or not self.status else 0
        if not self.status and self._unread_bytes > _MAX_HEADER_BYTES:
            self._break("its headers are too long")
        elif self._unread_bytes > _MAX_UNREAD_BYTES:
            self.transport.pause_reading()
        return self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        ends_with_connection = b"content-length" not in self.headers and b"transfer-encoding" not in self.headers
        self.is_complete |= bool(self.status) and ends_with_connection and exc is None and self._error is None
        self._break("it closed the connection")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        self._parts.append(data)

    def on_message_complete(self) -> None:
        self.is_complete, self.is_reusable = True, self._parser.should_keep_alive()

    def _break(self, why: str) -> None:
        self._error, self.is_reusable = self._error or why, False
        self.transport.abort()
        self._wake()

    def _wait(self) -> asyncio.Future[None]:
        if self._error is not None:
            raise CallError(self._error)
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class Call:
    """One request to an engine. `async with` sends it and waits for the status, and hangs up unless it has ended."""

    status: int
    is_stream: bool
    retry_after: str | None

    def __init__(self, address: Address, idle: deque[_Connection], request: bytes) -> None:
        self._address, self._idle, self._request = address, idle, request

    async def __aenter__(self) -> "Call":
        connection = self._connection = self._take_idle() or await self._connect()
        try:
            await connection.ask(self._request)
        except BaseException:
            connection.transport.abort()
            raise
        self._request, self.status, headers = b"", connection.status, connection.headers
        self.is_stream = headers.get(b"content-type", b"").startswith(b"text/event-stream")
        self.retry_after = headers.get(b"retry-after", b"").decode("latin-1") or None
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if (connection := self._connection).is_reusable and connection.is_spent():
            connection.idle_since = time.monotonic()
            self._idle.append(connection)
        else:
            connection.transport.abort()

    async def next_bytes(self) -> bytes:
        """Return the part of the body that has arrived, waiting if there is none, or nothing once it has ended."""
        return await self._connection.next_bytes()

    async def skip_rest(self) -> None:
        """Wait briefly for the end of a stream that has had its last event, so that its connection can be reused."""
        if not self._connection.is_spent():
            with suppress(CallError, TimeoutError):
                async with asyncio.timeout(_END_S):
                    await self.read()

    async def read(self) -> bytes:
        parts, size = list[bytes](), 0
        while part := await self._connection.next_bytes():
            parts.append(part)
            if (size := size + len(part)) > MAX_ANSWER_BYTES:
                raise CallError(f"its answer is over {MAX_ANSWER_BYTES:,} bytes")
        return b"".join(parts)

    def _take_idle(self) -> _Connection | None:
        idle, too_old = self._idle, time.monotonic() - _KEEP_ALIVE_S
        while idle and idle[0].idle_since < too_old:
            idle.popleft().transport.abort()
        while idle:
            if (connection := idle.pop()).is_reusable:
                return connection
        return None

    async def _connect(self) -> _Connection:
        try:
            async with asyncio.timeout(_CONNECT_S):
                return (await asyncio.get_running_loop().create_connection(_Connection, *self._address))[1]
        except (OSError, UnicodeError) as error:
            raise CallError(getattr(error, "strerror", None) or type(error).__name__) from None


class EngineClient:
    """The connections to all engines. It sets no limit on their number or on time, since its callers do."""

    def __init__(self, api_key: str | None) -> None:
        self._common = "Content-Type: application/json\r\n" + (
            f"Authorization: Bearer {api_key}\r\n" if api_key else ""
        )
        self._idle = defaultdict[Address, deque[_Connection]](deque)

    def call(self, address: Address, path: str, body: bytes | None, headers: Mapping[str, str]) -> Call:
        """Return a POST of the body, or a GET if that is None. The path and the headers must be printable ASCII."""
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        method, length = ("GET", "") if body is None else ("POST", f"Content-Length: {len(body)}\r\n")
        head = f"{method} {path} HTTP/1.1\r\nHost: {address}\r\n{self._common}{lines}{length}\r\n"
        return Call(address, self._idle[address], head.encode() + (body or b""))

    def close(self, address: Address) -> None:
        """Close the idle connections to an engine."""
        for connection in self._idle.pop(address, ()):
            connection.transport.abort()
