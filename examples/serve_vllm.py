"""An OpenAI-style front end for vLLM engines that have registered with a coordinator. Needs `aiohttp`.

    python examples/serve_vllm.py --coordinator tcp://127.0.0.1:7100

Each request goes to a prefill and a decode engine at once. If it fails before its first token, it is retried.
"""

import argparse
import asyncio
import json
import socket

import aiohttp
from aiohttp import web
from serve_http import BadRequest, make_app, open_session, serve_until, stop_on_signals, url_of

from kvratchet.runtime import Node, Router

BYTES_PER_TOKEN, DEFAULT_OUTPUT_TOKENS = 4, 256
"""Token counts are only guessed. Nothing but routing uses them, so no tokenizer is needed."""
ONLY_FOR_DECODE = ("max_completion_tokens", "min_tokens", "n", "stream", "stream_options")


class Engines:
    """A backend for `serve_http.make_app` that forwards each request to vLLM engines."""

    def __init__(self, router, session):
        self.router, self.session = router, session

    async def list_models(self, call):
        for worker in await self.router.workers_async():
            if worker.serving and not worker.endpoint.headless:
                try:
                    async with self.session.get(
                        url_of(worker.endpoint, call.http.path), headers=headers(call)
                    ) as response:
                        call.whole = await copy_of(response)
                        return
                except aiohttp.ClientError:
                    continue
        await call.fail(503, "no engine is serving")

    async def answer(self, call):
        body = await call.read(dict)
        async with call.submit(self.router, **sizes_of(body, call.is_chat), assign=False) as request:
            trying = asyncio.create_task(self.run_attempts(request, call, body))
            try:
                # A complete answer is returned without waiting for the coordinator to acknowledge it.
                await asyncio.wait([trying, call.answered], return_when=asyncio.FIRST_COMPLETED)
                if trying.done():
                    trying.result()
            finally:
                trying.cancel()

    async def run_attempts(self, request, call, body):
        """Call both engines for each attempt, and cancel the calls of the attempt before it."""
        tasks = []
        try:
            # A new attempt arrives when the last one fails, even if only the coordinator noticed, as with a hang.
            while attempt := await request.next_attempt_async():
                cancel(tasks)
                callers = {"prefill": self.prefill, "decode": self.decode}
                tasks = [
                    asyncio.create_task(run(call_engine, role, call, body, attempt))
                    for role, call_engine in callers.items()
                ]
        finally:
            cancel(tasks)  # This closes the connections, so the engines abort and free their blocks.

    async def prefill(self, call, body, attempt):
        body = {key: value for key, value in body.items() if key not in ONLY_FOR_DECODE} | {"max_tokens": 1}
        params = {"do_remote_decode": True, "room": attempt.sender_args("prefill")}
        async with self.post(call, attempt.workers["prefill"], body, params) as response:
            if response.ok:
                # This releases its KV too, because without a stream we never learn when the KV has moved.
                attempt.release("prefill")
            else:
                await handle_http_error(call, attempt, response, "prefill")

    async def decode(self, call, body, attempt):
        params = {"do_remote_prefill": True, "room": attempt.receiver_args("decode")}
        async with self.post(call, attempt.workers["decode"], body, params) as response:
            if not response.ok:
                await handle_http_error(call, attempt, response, None)  # Either engine may be at fault.
            elif response.content_type == "text/event-stream":
                await relay(call, body, attempt, response)
            else:
                call.whole = await copy_of(response)
                finish(call, attempt)

    def post(self, call, engine, body, params):
        """Post a request to an engine.

        A client's own `kv_transfer_params` are overwritten, because they could make an engine connect to any address.
        """
        body = body | {"kv_transfer_params": params}
        replica = {"X-data-parallel-rank": str(engine.replica or 0)}
        return self.session.post(url_of(engine, call.http.path), json=body, headers=headers(call) | replica)


async def run(call_engine, role, call, body, attempt):
    """Run one engine's call, and fail the attempt if the call raises."""
    try:
        await call_engine(call, body, attempt)
    except Exception as error:
        attempt.fail(f"{attempt.workers[role].name}: {error!r}", role=role)


async def relay(call, body, attempt, response):
    """Pass the decode engine's stream on to the client, and report its first token and its end."""
    held = []
    async for line in response.content:
        if not line.startswith(b"data:"):
            continue
        event = line.removeprefix(b"data:").strip()
        if event == b"[DONE]":
            if call.stream is None:
                break
            return finish(call, attempt)
        if "error" in (chunk := json.loads(event)):
            return attempt.fail(event.decode())
        held.append(event)
        if call.stream is None:
            if call.is_chat and precedes_the_answer(chunk, body):
                continue  # vLLM sends this chunk even if the load failed, so it is held back to allow a retry.
            attempt.first_token()
        while held:
            await call.send(held.pop(0))
    raise EOFError("its stream ended early")


def precedes_the_answer(chunk, body):
    """Return whether a chunk holds only a chat's role, or the echo of its last message."""
    deltas = [choice.get("delta") for choice in chunk.get("choices", ()) if not choice.get("finish_reason")]
    echo = body.get("echo") and {"content": text_of(body["messages"][-1])}
    return any(delta == echo or ("role" in delta and not delta.get("content")) for delta in deltas if delta)


def text_of(message):
    if not isinstance(content := message.get("content"), list):
        return content
    return "\n".join(part if isinstance(part, str) else part.get("text", "") for part in content)


def finish(call, attempt):
    attempt.finish()
    call.answered.set_result(None)


async def handle_http_error(call, attempt, response, role):
    """Fail the attempt. An error that is the client's fault is passed on to it and not retried."""
    is_clients_fault = response.status < 500 and response.status not in (408, 429)
    if is_clients_fault:
        call.whole = await copy_of(response)
    attempt.fail(f"HTTP {response.status}: {await response.text()}", role=role, retry=not is_clients_fault)


async def copy_of(response):
    return web.Response(status=response.status, body=await response.read(), content_type=response.content_type)


def headers(call):
    return {"X-Request-Id": call.id} | {
        key: call.http.headers[key] for key in ["Authorization"] if key in call.http.headers
    }


def sizes_of(body, is_chat):
    """Return a guess of a request's token counts, as arguments for `submit`."""
    prompt = body.get("messages" if is_chat else "prompt")
    if not is_chat and isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int):
        raise BadRequest("a request has one prompt; send the others in requests of their own")
    is_tokens = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
    max_tokens = body.get("max_completion_tokens") or body.get("max_tokens")
    return {
        "prompt_tokens": len(prompt) if is_tokens else len(json.dumps(prompt)) // BYTES_PER_TOKEN + 1,
        "output_tokens": max_tokens if isinstance(max_tokens, int) and max_tokens > 0 else DEFAULT_OUTPUT_TOKENS,
    }


def cancel(tasks):
    for task in tasks:
        task.cancel()


async def serve(options):
    listener, stop = socket.create_server((options.host, options.port)), stop_on_signals()
    node = Node("front-end", listen=options.listen, discovery=options.discovery)
    async with node, open_session() as session, Router(node, coordinator=options.coordinator) as router:
        await serve_until(stop, make_app(router, Engines(router, session)), listener)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--coordinator", required=True, help="its address, or its name with --discovery")
    parser.add_argument("--host", default="127.0.0.1", help="where clients connect")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--listen", default="tcp://127.0.0.1:0", help="where the coordinator connects")
    parser.add_argument("--discovery", help="the URL of an etcd")
    asyncio.run(serve(parser.parse_args()))
