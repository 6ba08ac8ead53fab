"""The HTTP front end of `serve.py`: OpenAI's routes, and a list of the workers.

A backend has the methods `answer(call)` and `list_models(call)`. If the client disconnects, the method is cancelled,
which ends the request.
"""

import asyncio
import json
import signal
import uuid
from contextlib import suppress

import aiohttp
import msgspec
from aiohttp import web

from kvratchet.runtime import RequestError

MAX_BYTES = 64 * 2**20
"""The size limit of a request, and of one event of an answer."""


class BadRequest(Exception):
    """The client's request is invalid. It is answered with status 400."""


class Call:
    """One client's HTTP request and its answer. A backend either sets `whole` to a response, or calls `send`."""

    def __init__(self, http):
        self.http, self.is_chat = http, http.path.endswith("/chat/completions")
        self.id = http.headers.get("X-Request-Id") or uuid.uuid4().hex
        self.whole = self.stream = None
        self.answered = asyncio.get_running_loop().create_future()

    async def read(self, type):
        try:
            return msgspec.json.decode(await self.http.read(), type=type)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadRequest(error) from None

    def submit(self, router, **task):
        try:
            return router.submit(self.id, **task)
        except ValueError as error:
            raise BadRequest(error) from None

    async def send(self, event):
        """Send one server-sent event, and start the stream if this is the first."""
        with suppress(ConnectionResetError):  # The client has left, so this task is about to be cancelled.
            if self.stream is None:
                self.stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
                await self.stream.prepare(self.http)
            await self.stream.write(b"data: %s\n\n" % event)

    async def fail(self, status, why):
        """Report an error: as an event if the stream has begun, and otherwise as the response."""
        error = {"error": {"message": str(why), "code": status}}
        if self.stream is not None:
            await self.send(json.dumps(error).encode())
        elif self.whole is None:
            self.whole = web.json_response(error, status=status)


def make_app(router, backend):
    def handler(method):
        async def handle(http):
            call = Call(http)
            try:
                await method(call)
            except BadRequest as error:
                await call.fail(400, error)
            except (RequestError, TimeoutError) as error:
                await call.fail(503, error)
            if call.stream is None:
                return call.whole
            await call.send(b"[DONE]")
            return call.stream

        return handle

    async def list_workers(call):
        call.whole = web.json_response(msgspec.to_builtins(await router.workers_async()))

    app = web.Application(client_max_size=MAX_BYTES)
    app.router.add_post("/v1/completions", handler(backend.answer))
    app.router.add_post("/v1/chat/completions", handler(backend.answer))
    app.router.add_get("/v1/models", handler(backend.list_models))
    app.router.add_get("/workers", handler(list_workers))
    return app


def open_session():
    """Return a client session with no limit on connections or time, since the coordinator enforces both.

    Connections are not reused, because a server may close one just as it is used again.
    """
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(), read_bufsize=MAX_BYTES // 2)


def url_of(endpoint, path):
    return f"http://{f'[{endpoint.host}]' if ':' in endpoint.host else endpoint.host}:{endpoint.port}{path}"


def stop_on_signals():
    """Return an event that SIGINT and SIGTERM set."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def serve_until(stop, app, listener):
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    await (site := web.SockSite(runner, listener)).start()
    print(f"serving at {site.name}", flush=True)
    await stop.wait()
    await runner.cleanup()
