"""Makes HTTP calls to engines."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from types import TracebackType

import aiohttp
from aiohttp.http import HttpProcessingError

from ..events import KvratchetError
from .options import Address

MAX_ANSWER_BYTES = 256 * 2**20
"""The limit on an answer that is not streamed."""
_BROKEN = (aiohttp.ClientError, HttpProcessingError, OSError, UnicodeError)
_CONNECT_S, _END_S = 5, 0.1
_KEEP_ALIVE_S = 2
"""It is below vLLM's 5 s, so that an engine does not close a connection just as it is used again."""


class CallError(KvratchetError):
    """A call to an engine has broken off. The message names only the kind of error, since it is logged."""


class Call:
    """One request to an engine. `async with` sends it and waits for the status, and closes it unless it has ended."""

    status: int
    is_stream: bool
    retry_after: str | None

    def __init__(
        self, session: aiohttp.ClientSession, url: str, body: bytes | None, headers: Mapping[str, str]
    ) -> None:
        method = "GET" if body is None else "POST"
        self._request = session.request(method, url, data=body, headers=headers, allow_redirects=False)

    async def __aenter__(self) -> "Call":
        try:
            response = self._response = await self._request
        except _BROKEN as error:
            raise CallError(type(error).__name__) from None
        self.status, self.retry_after = response.status, response.headers.get("Retry-After")
        self.is_stream = response.headers.get("Content-Type", "").startswith("text/event-stream")
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._response.release()

    async def next_bytes(self) -> bytes:
        """Return the part of the body that has arrived, waiting if there is none, or nothing once it has ended."""
        try:
            return await self._response.content.readany()
        except _BROKEN as error:
            raise CallError(type(error).__name__) from None

    async def skip_rest(self) -> None:
        """Wait briefly for the end of a stream that has had its last event, so that its connection can be reused."""
        if not self._response.content.is_eof():
            with suppress(CallError, TimeoutError):
                await asyncio.wait_for(self.read(), _END_S)

    async def read(self) -> bytes:
        parts, size = list[bytes](), 0
        while part := await self.next_bytes():
            parts.append(part)
            if (size := size + len(part)) > MAX_ANSWER_BYTES:
                raise CallError(f"its answer is over {MAX_ANSWER_BYTES:,} bytes")
        return b"".join(parts)


class EngineClient:
    """The connections to all engines. It sets no limit on their number or on time, since its callers do."""

    def __init__(self, api_key: str | None) -> None:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=headers,
            skip_auto_headers=["Accept-Encoding"],
        )

    def call(self, address: Address, path: str, body: bytes | None, headers: Mapping[str, str]) -> Call:
        """Return a POST of the body, or a GET if that is None."""
        return Call(self._session, f"http://{address}{path}", body, headers)

    async def close(self) -> None:
        await self._session.close()
