"""A small serving cluster of real processes. Needs `torch`, `transformers` 5.27 or later, and `aiohttp`.

    python examples/serve.py [PORT]
    curl -N localhost:8000/v1/completions -d '{"prompt": "The capital of France is", "stream": true}'
    curl localhost:8000/workers

It starts a coordinator, two prefill workers and a decode worker, and is itself the HTTP front end. Kill a prefill
worker while requests run: they are retried on the other, and no token changes.

It shows how to serve with an engine of your own, whose workers take assignments. For vLLM or SGLang, and for the rest
of OpenAI's API, run `kvratchet gateway`.
"""

import asyncio
import json
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import ExitStack, aclosing, suppress
from pathlib import Path
from typing import Annotated

import aiohttp
import msgspec
from aiohttp import web
from model import MODEL
from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer

from kvratchet.runtime import Node, RequestError, Router

WORKERS = {"prefill-0": "prefill", "prefill-1": "prefill", "decode-0": "decode"}
MAX_TOKENS = 1024
"""The limit on a prompt's length, and also on an answer's."""


class Completion(msgspec.Struct):
    prompt: str
    max_tokens: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)] = 16
    stream: bool = False


class FrontEnd:
    """Submits each request to the coordinator, and fetches its tokens from the decode worker."""

    def __init__(self, router, session):
        self.router, self.session, self.tokenizer = router, session, AutoTokenizer.from_pretrained(MODEL)

    async def list_workers(self, _):
        return web.json_response(msgspec.to_builtins(await self.router.workers_async()))

    async def complete(self, http):
        try:
            body = msgspec.json.decode(await http.read(), type=Completion)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        prompt = self.tokenizer.encode(body.prompt)
        if not 0 < len(prompt) <= MAX_TOKENS:
            raise web.HTTPBadRequest(text=f"a prompt has 1 to {MAX_TOKENS} tokens, not {len(prompt)}")
        async with aclosing(self.chunks(prompt, body.max_tokens)) as chunks:
            return await (stream(http, chunks) if body.stream else collect(chunks))

    async def chunks(self, prompt, max_tokens):
        """Yield a chunk for each token, and then one with the finish reason or an error."""

        def chunk(text, token_ids, finish_reason=None):
            choice = {"text": text, "token_ids": token_ids, "finish_reason": finish_reason}
            return {"id": request.id, "choices": [choice], "attempts": request.attempts}

        task = {"prompt_tokens": len(prompt), "output_tokens": max_tokens, "payload": json.dumps(prompt).encode()}
        text = DecodeStream(skip_special_tokens=True)
        try:
            # If the client disconnects, this block is left, which cancels the request.
            async with self.router.submit(uuid.uuid4().hex, **task) as request:
                attempt = await request.wait_first_token_async()  # No retry happens after this.
                decode, query = attempt.workers["decode"], {"request": request.id, "attempt": attempt.number}
                async with self.session.get(f"http://{decode.host}:{decode.port}/tokens", params=query) as tokens:
                    async for line in tokens.content:
                        yield chunk(text.step(self.tokenizer.backend_tokenizer, int(line)) or "", [int(line)])
                yield chunk("", [], (await request.wait_async()).decode())
        except (RequestError, aiohttp.ClientError) as error:
            yield {"error": {"message": str(error)}}


async def stream(http, chunks):
    """Answer with one server-sent event for each chunk."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with suppress(ConnectionResetError):  # The client has left.
        await response.prepare(http)
        async for chunk in chunks:
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
    return response


async def collect(chunks):
    """Answer with all chunks joined into one."""
    *earlier, last = [chunk async for chunk in chunks]
    if "error" in last:
        return web.json_response(last, status=503)
    for chunk in earlier:
        for field in ("text", "token_ids"):
            last["choices"][0][field] += chunk["choices"][0][field]
    return web.json_response(last)


async def serve(coordinator, listener, processes):
    """Wait until all workers are serving, and then serve HTTP until a signal arrives."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    # A connection is not reused, because the worker may close it just then. The coordinator limits their number.
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(sock_read=120)
    session = aiohttp.ClientSession(connector=connector, timeout=timeout, raise_for_status=True)
    async with session, Node("front-end") as node, Router(node, coordinator=coordinator) as router:
        front_end, app = FrontEnd(router, session), web.Application()
        app.add_routes([web.post("/v1/completions", front_end.complete), web.get("/workers", front_end.list_workers)])
        while not stop.is_set() and sum(worker.serving for worker in await router.workers_async()) < len(WORKERS):
            if any(process.poll() is not None for process in processes):
                sys.exit("a worker did not start")
            await asyncio.sleep(0.2)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        await (site := web.SockSite(runner, listener)).start()
        print(f"serving at {site.name}", flush=True)
        await stop.wait()
        await runner.cleanup()


def main(port=8000):
    def start(name, *arguments, **options):
        process = stack.enter_context(subprocess.Popen([sys.executable, *arguments], **options))
        stack.callback(process.terminate)
        print(f"{name} is process {process.pid}", flush=True)
        return process

    listener, worker = socket.create_server(("127.0.0.1", int(port))), Path(__file__).with_name("serve_worker.py")
    with ExitStack() as stack:
        command = "-m", "kvratchet.cli", "coordinator", "--listen", "tcp://127.0.0.1:0"
        address = start("coordinator", *command, stdout=subprocess.PIPE, text=True).stdout.readline().strip()
        processes = [start(name, worker, role, name, address) for name, role in WORKERS.items()]
        asyncio.run(serve(address, listener, processes))


if __name__ == "__main__":
    main(*sys.argv[1:])
