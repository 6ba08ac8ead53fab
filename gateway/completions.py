"""Passes a streamed completion or chat on to the client, and joins the parts of one that was resumed.

Engines are asked for token ids, which a continuation needs, or else for a count of tokens in each event. Those are cut
out again, and the rest of the event is passed on as it came. Only the events of a continuation, and those with usage to
correct, are rewritten.
"""

import re
from typing import Any

import msgspec
from msgspec import Raw

from .answers import ABORTED, EventSplitter, Source, decode_object, set_cached_tokens
from .bodies import Body
from .dialects import Continuation, Dialect, EngineRequest
from .engine_client import Call, CallError
from .reply import Reply
from .transcript import Transcript

_DONE = b"data: [DONE]\n\n"
_NOTHING = Raw()
_TOKEN_IDS = re.compile(rb'(?<=token_ids":) ?\[[\d, ]*\]')
"""Within a JSON string a quote has a backslash before it, so this never matches text."""
_USAGE = re.compile(rb', ?"usage": ?\{[^{}]*(?:\{[^{}]*\}[^{}]*)*\}')
_MAX_HELD_EVENTS = 100_000


class _Delta(msgspec.Struct):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Raw] | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: Raw = _NOTHING
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    prompt_token_ids: Raw = _NOTHING
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class CompletionStream:
    """One client's stream, over all the attempts that serve it."""

    def __init__(self, body: Body, reply: Reply, *, is_chat: bool) -> None:
        self.transcript = Transcript(body, is_chat=is_chat)
        self._reply, self._is_chat = reply, is_chat
        self._hides_ids, self._hides_counts = not body.uses("return_token_ids"), False
        self._has_one_choice = not body.uses("n") or body.get("n") == 1
        self._body = body
        self._first_event = b""
        self._has_text = self._has_usage = False
        self._resumed_at: int | None = None
        """How many tokens the client had when the stream was last resumed."""
        self._held_text = ""
        self._continuation: Continuation | None = None

    async def request_for(self, dialect: Dialect, request: EngineRequest) -> EngineRequest:
        """Return the request for the next attempt, whose engine has this dialect, given the client's."""
        if self._reply.response is None:  # An earlier attempt may have had tokens that were never passed on.
            self.transcript, self._reply.output_tokens = Transcript(self._body, is_chat=self._is_chat), 0
        self.transcript.expect(dialect)
        if self._continuation is not None:
            request = await dialect.continued(request, self._continuation)
        if dialect.streams_token_ids(request.path):
            # With token ids, vLLM would leave the echo out.
            more, self._hides_counts = {} if self._body.uses("echo") else {"return_token_ids": True}, False
        else:
            options = self._stream_options()
            self._hides_counts = self._has_one_choice and not options.get("continuous_usage_stats")
            more = {"stream_options": options | {"continuous_usage_stats": True}} if self._hides_counts else {}
        return request._replace(fields={**request.fields, **more})

    def resume(self, continuation: Continuation) -> None:
        """Expect the following attempts to answer this continuation."""
        self._resumed_at = self._reply.output_tokens = len(self.transcript.tokens)
        self._continuation = continuation
        self._held_text += continuation.held_text

    async def relay(self, call: Call, source: Source) -> None:
        """Pass on one attempt's events, until the stream has ended.

        Raises:
            CallError: The engine has broken off.
            HttpError, EngineError: It has sent an error.
        """
        splitter, reply, unsent = EventSplitter(), self._reply, list[bytes]()
        has_output = reply.response is not None
        cached: int | None = None
        while True:
            events = splitter.feed(await call.next_bytes())
            source.heard()
            if events and b'"cached_tokens"' in b"".join(events[-2:]):
                cached = await source.cached_tokens()
            is_done, error = False, None
            try:
                for event in events:
                    data = event.partition(b"data:")[2].strip()
                    if is_done := data == b"[DONE]":
                        break
                    if data:
                        unsent.append(self._take(source.with_own_id(data), source, cached))
            except Exception as raised:
                error = raised
            # Until a chat has text it can start again. Its first tokens may be a marker that only its parser knows.
            has_tokens = self._has_text if self._is_chat else reply.output_tokens > 0
            has_output = has_output or is_done or has_tokens or self.transcript.has_ended
            if events and error is None:
                source.began()
            if has_output and (unsent or is_done):
                self._first_event = self._first_event or next(iter(unsent), b"")
                source.produced()
                if is_done:
                    source.finish(reply.output_tokens - (self._resumed_at or 0))
                data, unsent = b"".join([b"data: %s\n\n" % each for each in unsent]), []
                await reply.send(data + _DONE if is_done else data, is_last=is_done)
            if error is not None:
                raise error
            if is_done:
                return await call.skip_rest()
            if len(unsent) > _MAX_HELD_EVENTS:
                raise CallError("it sends events without tokens")

    def lacks_only_its_end(self) -> bool:
        """Return whether the client has the whole answer, so that `end` can write the events that follow it."""
        if not (self.transcript.has_ended and self._has_one_choice and self._reply.response is not None):
            return False
        is_counted = self._has_usage or self.transcript.has_every_id or not self._stream_options().get("include_usage")
        return is_counted and (self._is_chat or self._body.prompt_count == 1)

    async def end(self, source: Source) -> None:
        """Send the usage, if it is wanted and still missing, and the last event."""
        event = msgspec.json.encode(self._identity() | {"choices": (), "usage": self._usage()})
        source.finish(self._reply.output_tokens - (self._resumed_at or 0))
        is_wanted = self._stream_options().get("include_usage") and not self._has_usage
        await self._reply.send(b"data: %s\n\n%s" % (event, _DONE) if is_wanted else _DONE, is_last=True)

    def _take(self, data: bytes, source: Source, cached: int | None) -> bytes:
        """Note what an event has, and return it as the client is to get it."""
        try:
            chunk = _decode_chunk(data)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise CallError("it sent an event that is not a completion") from None
        if chunk.error is not None:
            raise source.error_for(_status_of(chunk.error), data)
        for choice in chunk.choices:
            if choice.finish_reason in ABORTED:
                raise CallError("it aborted the request")
        prompt = chunk.prompt_token_ids
        for choice in chunk.choices:
            self._note(choice, chunk.usage if self._has_one_choice else None)
            prompt = choice.prompt_token_ids or prompt
        if prompt and self._resumed_at is None and bytes(prompt) != b"null":
            self.transcript.prompt = bytes(prompt)
        if chunk.usage and not chunk.choices:
            self._has_usage = True
            self._reply.output_tokens = (self._resumed_at or 0) + (chunk.usage.completion_tokens or 0)
        elif chunk.usage and self._hides_counts:
            data = _USAGE.sub(b"", data)
        if self._resumed_at is not None or (chunk.usage and cached is not None):
            data = self._rewritten(decode_object(data), cached)
        return _TOKEN_IDS.sub(b"null", data) if self._hides_ids else data

    def _note(self, choice: _Choice, usage: _Usage | None) -> None:
        text, delta, transcript = choice.text, choice.delta, self.transcript
        has_more_than_text = delta is not None and bool(delta.reasoning or delta.reasoning_content or delta.tool_calls)
        if delta is not None:
            text = delta.content
        if text or has_more_than_text:
            self._has_text = True
        if choice.finish_reason:
            transcript.has_ended = True
        if choice.token_ids is not None:
            try:
                transcript.add(choice.token_ids, text or "")
            except OverflowError:
                raise CallError("it sent a number that is not a token id") from None
            self._reply.output_tokens += len(choice.token_ids)
        elif usage and usage.prompt_tokens and usage.completion_tokens and self._is_chat:
            total = (self._resumed_at or 0) + usage.completion_tokens
            prompt_tokens = usage.prompt_tokens - (self._resumed_at or 0)
            transcript.add_counted(total - self._reply.output_tokens, text or "", prompt_tokens)
            self._reply.output_tokens = total
        elif text or has_more_than_text:
            transcript.is_exact = False
            self._reply.output_tokens += 1
        if has_more_than_text:
            transcript.is_exact = False

    def _rewritten(self, event: dict[str, Any], cached: int | None) -> bytes:
        """Return an event with its usage corrected. That of a continuation also gets the form of the first events."""
        usage = event.get("usage")
        if self._resumed_at is not None:
            event |= self._identity()
            for choice in event.get("choices", ()):
                delta = {name: value for name, value in choice.get("delta", {}).items() if name != "role"}
                text, self._held_text = self._held_text + (choice.pop("text", None) or delta.get("content") or ""), ""
                choice.pop("prompt_token_ids", None)
                choice |= (
                    {"delta": delta | {"content": text}} if self._is_chat else {"text": text, "prompt_token_ids": None}
                )
            if usage:
                usage |= self._usage()
        set_cached_tokens(usage, cached)
        return msgspec.json.encode(event)

    def _stream_options(self) -> dict[str, Any]:
        return self._body.get("stream_options", dict[str, Any]) or {}

    def _usage(self) -> dict[str, int]:
        prompt, output = self.transcript.prompt_tokens(), self._reply.output_tokens
        return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}

    def _identity(self) -> dict[str, Any]:
        first = decode_object(self._first_event)
        return {name: first[name] for name in ("id", "object", "created", "model") if name in first}


def _status_of(error: Any) -> int:
    match error:
        case {"code": int(status)}:
            return status
        case _:
            return 500
