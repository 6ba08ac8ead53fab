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
"""Of a prompt, and again of an answer."""


class Asked(msgspec.Struct, kw_only=True):
    max_tokens: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)] = 16
    stream: bool = False


class Completion(Asked):
    prompt: str


class Message(msgspec.Struct):
    role: str
    content: str


class Chat(Asked):
    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]


class OwnWorkers:
    def __init__(self, router, session, tokenizer):
        self.router, self.session, self.tokenizer = router, session, tokenizer

    async def list_models(self, call):
        call.whole = web.json_response({"object": "list", "data": [{"id": self.tokenizer.name_or_path}]})

    async def answer(self, call):
        asked = await call.read(Chat if call.is_chat else Completion)
        prompt = self.tokenizer.encode(self.text_of(asked))
        if not 0 < len(prompt) <= MAX_TOKENS:
            raise BadRequest(f"a prompt has 1 to {MAX_TOKENS} tokens, not {len(prompt)}")
        task = {"prompt_tokens": len(prompt), "output_tokens": asked.max_tokens, "payload": json.dumps(prompt).encode()}
        async with call.submit(self.router, **task) as request:
            attempt = await request.wait_first_token_async()  # all retries come before this
            try:
                async with aclosing(self.pieces(request, attempt)) as pieces:
                    await (self.stream if asked.stream else self.collect)(call, request, pieces)
            except aiohttp.ClientError:
                await call.fail(503, "the decode worker was lost")

    def text_of(self, asked):
        if isinstance(asked, Completion):
            return asked.prompt
        messages = msgspec.to_builtins(asked.messages)
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    async def pieces(self, request, attempt):
        text, url = DecodeStream(skip_special_tokens=True), url_of(attempt.workers["decode"], "/tokens")
        which, patience = {"request": request.id, "attempt": attempt.number}, aiohttp.ClientTimeout(sock_read=120)
        async with self.session.get(url, params=which, timeout=patience, raise_for_status=True) as tokens:
            async for line in tokens.content:
                yield text.step(self.tokenizer.backend_tokenizer, int(line)) or "", [int(line)], None
        yield "", [], (await request.wait_async()).decode()

    async def collect(self, call, request, pieces):
        texts, tokens, reasons = zip(*[piece async for piece in pieces], strict=True)
        piece = "".join(texts), [token for some in tokens for token in some], reasons[-1]
        call.whole = web.json_response(self.shaped(call, request, *piece, is_chunk=False))

    async def stream(self, call, request, pieces):
        async for piece in pieces:
            await call.send(json.dumps(self.shaped(call, request, *piece, is_chunk=True)).encode())

    def shaped(self, call, request, text, token_ids, finish_reason, *, is_chunk):
        kind, said = "text_completion", {"text": text}
        if call.is_chat:
            kind = "chat.completion" + ".chunk" * is_chunk
            said = {"delta" if is_chunk else "message": {"role": "assistant", "content": text}}
        choice = {"index": 0, **said, "token_ids": token_ids, "finish_reason": finish_reason}
        about = {"id": request.id, "object": kind, "created": int(time.time()), "model": self.tokenizer.name_or_path}
        return about | {"choices": [choice], "attempts": request.attempts}
