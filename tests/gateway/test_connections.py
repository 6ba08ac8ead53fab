"""The limits on what a client may hold."""

import asyncio
import socket

from aiohttp import web

from kvratchet.gateway import connections
from kvratchet.gateway.errors import HttpError


def serving(test, monkeypatch):
    """Run `test(connect, sweep)` before a server that answers each body with 20 MB."""
    monkeypatch.setattr(connections.resource, "setrlimit", lambda *_: None)
    limits = connections.Connections()

    async def handle(http):
        with limits.serving(http):
            try:
                await limits.read_body(http)
            except HttpError as error:
                return web.Response(status=error.status)
            await (response := web.StreamResponse()).prepare(http)
            await response.write(bytes(20_000_000))
            return response

    async def main():
        server, listener = web.Server(handle, handler_cancellation=True), socket.create_server(("127.0.0.1", 0))

        async def connect(length=None, sent=0):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            if length is not None:
                writer.write(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % length + bytes(sent))
            await writer.drain()
            await asyncio.sleep(0.2)
            return reader, writer

        async def sweep(after_s):
            limits.sweep(server.connections, connections.time.monotonic() + after_s)
            await asyncio.sleep(0.05)
            return len(server.connections)

        async with await asyncio.get_running_loop().create_server(server, sock=listener):
            await test(connect, sweep)
            await server.shutdown(0.01)

    asyncio.run(main())


def test_a_client_is_dropped_when_it_has_not_read_or_asked_or_uploaded_for_too_long(monkeypatch):
    async def test(connect, sweep):
        _open = await connect(0), await connect(), await connect(10, 5)
        assert [await sweep(after_s) for after_s in (0, 55, 65, 80, 125)] == [3, 3, 2, 1, 0]

    serving(test, monkeypatch)


def test_large_bodies_cannot_take_the_room_of_small_ones(monkeypatch):
    async def test(connect, _):
        _first, second, small = await connect(2**22, 3 * 2**20), await connect(2**21, 2**21), await connect(9, 9)
        assert [(await reader.read(12))[-3:] for reader, _ in (second, small)] == [b"429", b"200"]

    monkeypatch.setattr(connections, "MAX_OPEN_BYTES", 2**23)
    serving(test, monkeypatch)
