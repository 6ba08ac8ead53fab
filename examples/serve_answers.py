"""The backend of `serve.py`: the coordinator assigns a request, and its tokens are fetched from its decode worker."""

import json
import time
from contextlib import aclosing
from typing import Annotated

import aiohttp
import msgspec
from aiohttp import web
from serve_http import BadRequest, url_of
from tokenizers.decoders import DecodeStream

MAX_TOKENS = 1024
"""The limit on a prompt's length, and also on an answer's."""


class Options(msgspec.Struct, kw_only=True):
    """The fields that the bodies of completion and chat requests share."""

    max_tokens: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)] = 16
    stream: bool = False


class Completion(Options):
    prompt: str


class Message(msgspec.Struct):
    role: str
    content: str


class Chat(Options):
    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]


class OwnWorkers:
    """A backend for `serve_http.make_app` that answers with the workers of `serve_worker.py`."""

    def __init__(self, router, session, tokenizer):
        self.router, self.session, self.tokenizer = router, session, tokenizer

    async def list_models(self, call):
        call.whole = web.json_response({"object": "list", "data": [{"id": self.tokenizer.name_or_path}]})

    async def answer(self, call):
        body = await call.read(Chat if call.is_chat else Completion)
        prompt = self.tokenizer.encode(self.text_of(body))
        if not 0 < len(prompt) <= MAX_TOKENS:
            raise BadRequest(f"a prompt has 1 to {MAX_TOKENS} tokens, not {len(prompt)}")
        task = {"prompt_tokens": len(prompt), "output_tokens": body.max_tokens, "payload": json.dumps(prompt).encode()}
        async with call.submit(self.router, **task) as request:
            attempt = await request.wait_first_token_async()  # No retry happens after this.
            try:
                async with aclosing(self.pieces(request, attempt)) as pieces:
                    await (self.stream if body.stream else self.collect)(call, request, pieces)
            except aiohttp.ClientError:
                await call.fail(503, "the decode worker was lost")

    def text_of(self, body):
        if isinstance(body, Completion):
            return body.prompt
        messages = msgspec.to_builtins(body.messages)
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    async def pieces(self, request, attempt):
        """Yield the answer as (text, token ids, finish reason). Only the last piece has a finish reason."""
        text, url = DecodeStream(skip_special_tokens=True), url_of(attempt.workers["decode"], "/tokens")
        query, timeout = {"request": request.id, "attempt": attempt.number}, aiohttp.ClientTimeout(sock_read=120)
        async with self.session.get(url, params=query, timeout=timeout, raise_for_status=True) as tokens:
            async for line in tokens.content:
                yield text.step(self.tokenizer.backend_tokenizer, int(line)) or "", [int(line)], None
        yield "", [], (await request.wait_async()).decode()

    async def collect(self, call, request, pieces):
        """Answer with all pieces in one response."""
        texts, tokens, reasons = zip(*[piece async for piece in pieces], strict=True)
        piece = "".join(texts), [token for some in tokens for token in some], reasons[-1]
        call.whole = web.json_response(self.openai_response(call, request, *piece, is_chunk=False))

    async def stream(self, call, request, pieces):
        """Answer with one server-sent event for each piece."""
        async for piece in pieces:
            await call.send(json.dumps(self.openai_response(call, request, *piece, is_chunk=True)).encode())

    def openai_response(self, call, request, text, token_ids, finish_reason, *, is_chunk):
        kind, content = "text_completion", {"text": text}
        if call.is_chat:
            kind = "chat.completion" + ".chunk" * is_chunk
            content = {"delta" if is_chunk else "message": {"role": "assistant", "content": text}}
        choice = {"index": 0, **content, "token_ids": token_ids, "finish_reason": finish_reason}
        about = {"id": request.id, "object": kind, "created": int(time.time()), "model": self.tokenizer.name_or_path}
        return about | {"choices": [choice], "attempts": request.attempts}
