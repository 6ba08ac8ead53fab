"""The gateway's answer to one client, and the facts about it that go into the access log."""

import secrets
import time

from aiohttp import web

from .errors import HttpError

_MAX_ID_CHARACTERS = 256
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
"""Without the last of these, nginx holds events back."""


class Reply:
    """An answer that is either given whole, or streamed. `response` is set as soon as it has begun."""

    def __init__(self, http: web.BaseRequest) -> None:
        self.http = http
        self.own_id = secrets.token_hex(16)
        """The request's id at the coordinator. Clients may repeat theirs."""
        given = http.headers.get("X-Request-Id", "")
        self.id = given if 0 < len(given) <= _MAX_ID_CHARACTERS and is_plain_text(given) else self.own_id
        """The id that the client and the engines get."""
        self.began_at = time.monotonic()
        self.response: web.StreamResponse | None = None
        self.is_complete = False
        self.is_writing = False
        """Whether it waits for the client to read."""
        self.error: HttpError | None = None
        self.model = ""
        self.workers: list[str] = []
        """The workers of the latest attempt."""
        self.attempts = self.resumptions = self.prompt_tokens = self.output_tokens = 0
        self.first_token_at: float | None = None

    def give(self, status: int, body: bytes, content_type: str = "application/json") -> None:
        headers = {"Content-Type": content_type, "X-Request-Id": self.id}
        self.response, self.is_complete = web.Response(status=status, body=body, headers=headers), True

    async def send(self, events: bytes, *, is_last: bool = False) -> None:
        """Send server-sent events. Raise `ConnectionError` if the client has left."""
        if (response := self.response) is None:
            response = self.response = web.StreamResponse(headers={**_STREAM_HEADERS, "X-Request-Id": self.id})
            await response.prepare(self.http)
        self.is_writing, self.is_complete = True, is_last
        try:
            await (response.write_eof(events) if is_last else response.write(events))
        finally:
            self.is_writing = False

    async def fail(self, error: HttpError) -> None:
        """End with an error: as the response, or as the last event of a stream that has begun."""
        self.error = error
        if self.response is None:
            self.give(error.status, error.body)
            if self.response is not None and error.retry_after and is_plain_text(error.retry_after):
                self.response.headers["Retry-After"] = error.retry_after
        elif self.http.path.endswith("/completions"):
            await self.send(b"data: %s\n\ndata: [DONE]\n\n" % _on_one_line(error.body), is_last=True)
        else:  # These routes name their events.
            await self.send(b'event: error\ndata: {"type":"error",%s\n\n' % _on_one_line(error.body)[1:], is_last=True)


def is_plain_text(text: str) -> bool:
    """Return whether text can be copied from one header to another as it is."""
    return text.isascii() and text.isprintable()


def _on_one_line(json: bytes) -> bytes:
    return b" ".join(json.strip().splitlines())
