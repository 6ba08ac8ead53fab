"""The HTTP front end of `serve.py`: completions in OpenAI's shape, by greedy decoding, and a list of the workers."""

import json
import uuid
from contextlib import aclosing
from typing import Annotated

import aiohttp
import msgspec
from aiohttp import web
from tokenizers.decoders import DecodeStream

from kvratchet.runtime import RequestError

MAX_TOKENS = 1024
"""Of a prompt, and again of an answer."""


class Completion(msgspec.Struct):
    prompt: str
    max_tokens: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)] = 16
    stream: bool = False


class FrontEnd:
    def __init__(self, router, session, tokenizer):
        self.router, self.session, self.tokenizer = router, session, tokenizer
        self.app = web.Application()
        self.app.add_routes([web.post("/v1/completions", self.complete), web.get("/workers", self.workers)])

    async def workers(self, _):
        return web.json_response(msgspec.to_builtins(await self.router.workers_async()))

    async def complete(self, http):
        try:
            asked = msgspec.json.decode(await http.read(), type=Completion)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            return web.json_response(error_of(error), status=400)
        prompt = self.tokenizer.encode(asked.prompt)
        if not 0 < len(prompt) <= MAX_TOKENS:
            return web.json_response(error_of(f"a prompt has 1 to {MAX_TOKENS} tokens, not {len(prompt)}"), status=400)
        id, payload = f"cmpl-{uuid.uuid4().hex}", json.dumps(prompt).encode()
        # If the client leaves, this handler is cancelled, and leaving the block frees the request's load.
        async with self.router.submit(
            id, prompt_tokens=len(prompt), output_tokens=asked.max_tokens, payload=payload
        ) as request:
            try:
                attempt = await request.wait_first_token_async()  # all retries come before this
                async with aclosing(self.pieces(request, attempt)) as pieces:
                    return await (self.stream if asked.stream else self.collect)(http, request, pieces)
            except (RequestError, aiohttp.ClientError) as error:
                return web.json_response(error_of(error), status=503)

    async def pieces(self, request, attempt):
        decode, text = attempt.workers["decode"], DecodeStream(skip_special_tokens=True)
        url = f"http://{decode.host}:{decode.port}/tokens/{request.id}/{attempt.number}"
        async with self.session.get(url, raise_for_status=True) as tokens:
            async for line in tokens.content:
                yield text.step(self.tokenizer.backend_tokenizer, int(line)) or "", [int(line)], None
        yield "", [], (await request.wait_async()).decode()

    async def collect(self, _, request, pieces):
        texts, tokens, reasons = zip(*[piece async for piece in pieces], strict=True)
        return web.json_response(chunk_of(request, "".join(texts), [t for some in tokens for t in some], reasons[-1]))

    async def stream(self, http, request, pieces):
        async def send(event):
            await response.write(f"data: {event}\n\n".encode())

        await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(http)
        try:
            async for piece in pieces:
                await send(json.dumps(chunk_of(request, *piece)))
        except ConnectionResetError:  # the client has left
            return response
        except (RequestError, aiohttp.ClientError) as error:
            await send(json.dumps(error_of(error)))
        await send("[DONE]")
        return response


def chunk_of(request, text, token_ids, finish_reason):
    choice = {"index": 0, "text": text, "token_ids": token_ids, "finish_reason": finish_reason}
    return {"id": request.id, "object": "text_completion", "choices": [choice], "attempts": request.attempts}


def error_of(error):
    lost = isinstance(error, aiohttp.ClientError)
    return {"error": {"message": "the decode worker was lost" if lost else str(error)}}
