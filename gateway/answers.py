"""Passes an engine's answer on to the client. A streamed completion has its own class, in `completions.py`."""

import re
from collections.abc import Iterator
from typing import Any, Protocol

import msgspec

from .engine_client import Call, CallError
from .reply import Reply

MAX_EVENT_BYTES = 64 * 2**20
ABORTED = ("abort", "error", "server_interrupted")
"""The finish reasons of an answer that its engine has given up."""

_OUTPUT_TOKENS = re.compile(rb'"(?:completion|output)_tokens": ?(\d{1,12})')
_EVENT_NAME = re.compile(rb"^event: ?(\S+)", re.MULTILINE)
_BEFORE_OUTPUT = (b"response.created", b"response.in_progress", b"message_start", b"ping")
_LAST = (b"response.completed", b"response.incomplete", b"response.failed", b"message_stop", b"error")


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice] = []


class Source(Protocol):
    """The attempt that an answer comes from."""

    def heard(self) -> None:
        """Note that the engine has sent something."""

    def began(self) -> None:
        """Note that the request has left the engine's queue."""

    def produced(self) -> None:
        """Note that output is about to reach the client."""

    def finish(self, output_tokens: int | None) -> None:
        """Note that the answer is complete, and how many tokens this attempt has generated if that is known."""

    def error_for(self, status: int, body: bytes) -> Exception:
        """Return what an error of the engine means."""
        ...

    async def cached_tokens(self) -> int | None:
        """Return how many of the prompt's tokens the prefill engine had cached, or None if the answer's count holds."""

    def with_own_id(self, answer: bytes) -> bytes:
        """Return an answer or an event with the request's own id, if the engine was given another."""
        ...


class EventSplitter:
    """Cuts a stream of server-sent events at the blank lines between them."""

    __slots__ = ("_parts", "_size")

    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._size = 0

    def feed(self, data: bytes) -> list[bytes]:
        """Return the events that this data completes, without their blank lines. Raise `CallError` if it is empty."""
        if not data:
            raise CallError("its stream ended early")
        data = data.replace(b"\r", b"")
        if self._parts:
            self._size += len(data)
            if b"\n" not in data and self._size <= MAX_EVENT_BYTES:
                self._parts.append(data)
                return []
            data = b"".join([*self._parts, data])
        *events, rest = data.split(b"\n\n")
        self._parts, self._size = [rest] if rest else [], len(rest)
        if self._size > MAX_EVENT_BYTES:
            raise CallError(f"it sent an event of over {MAX_EVENT_BYTES:,} bytes")
        return events


async def pass_whole(call: Call, source: Source, reply: Reply) -> None:
    """Pass on an answer that is not streamed."""
    body = source.with_own_id(await call.read())
    if reply.http.path.endswith("/completions") and _is_aborted(body):
        raise CallError("it aborted the request")
    if b'"cached_tokens"' in body and (cached := await source.cached_tokens()) is not None:
        answer = decode_object(body)
        set_cached_tokens(answer.get("usage"), cached)
        body = msgspec.json.encode(answer)
    source.finish(_output_tokens(body[body.rfind(b'"usage"') :]))
    reply.give(200, body)


async def pass_named_events(call: Call, source: Source, reply: Reply) -> None:
    """Pass on a stream of `/v1/responses` or `/v1/messages`. Until it has output, it can still be tried again."""
    splitter, unsent = EventSplitter(), list[bytes]()
    while True:
        events = splitter.feed(await call.next_bytes())
        source.heard()
        names = list(_names_of(events))
        if b"error" in names and reply.response is None:
            raise source.error_for(500, b"")
        unsent += events
        if reply.response is None and all(name in _BEFORE_OUTPUT for name in names) and len(unsent) < 16:
            continue
        data, unsent = b"".join([event + b"\n\n" for event in unsent]), []
        source.produced()
        reply.output_tokens = _output_tokens(data) or reply.output_tokens
        if is_last := any(name in _LAST for name in names):
            source.finish(reply.output_tokens)
        await reply.send(data, is_last=is_last)
        if is_last:
            return await call.skip_rest()


def decode_object(data: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise CallError("it sent something other than a JSON object") from None


def set_cached_tokens(usage: Any, cached: int | None) -> None:
    """Correct a `usage` value's count of cached tokens, if it has one.

    Args:
        cached: What the prefill engine had cached, if there was one. A decode engine counts loaded KV as cached.
    """
    match usage:
        case {"prompt_tokens": int(prompt), "prompt_tokens_details": {"cached_tokens": int(own)}}:
            usage["prompt_tokens_details"]["cached_tokens"] = min(own if cached is None else cached, prompt)
        case _:
            pass


def _is_aborted(completion: bytes) -> bool:
    try:
        return any(
            choice.finish_reason in ABORTED for choice in msgspec.json.decode(completion, type=_Completion).choices
        )
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise CallError("it sent an answer that is not a completion") from None


def _names_of(events: list[bytes]) -> Iterator[bytes]:
    return (name[1] if (name := _EVENT_NAME.search(event)) else b"" for event in events)


def _output_tokens(data: bytes) -> int | None:
    return int(counts[-1]) if (counts := _OUTPUT_TOKENS.findall(data)) else None
