"""Runs a gateway until it gets a signal, and then lets its requests finish."""

import asyncio
import gc
import logging
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from ..runtime import Coordinator, Node, Router
from .connections import IDLE_S, Connections
from .errors import HttpError
from .exchange import Services
from .fleet import Fleet
from .options import Options
from .routes import Routes
from .sizing import Sizer
from .telemetry import Telemetry

_CHECK_EVERY_S = 0.25
_BACKLOG = 8192
_ALLOCATIONS_PER_COLLECTION = 20_000
_LAST_WORDS_S = 1

_logger = logging.getLogger("kvratchet.gateway")
_http_logger = logging.getLogger("kvratchet.http")
# A client's malformed request is answered with 400, and is no reason for a traceback.
_http_logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


def serve(
    listener: socket.socket, node: Node, submitter: Coordinator | Router, coordinator: str, options: Options
) -> None:
    """Serve HTTP on a bound socket until SIGINT or SIGTERM, and then until the open requests have ended.

    Args:
        coordinator: The address at which the engines in `options` are registered.
    """
    # A full collection stops every stream, so make those few and short.
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    uvloop.run(_serve(listener, node, submitter, coordinator, options))


async def _serve(
    listener: socket.socket, node: Node, submitter: Coordinator | Router, coordinator: str, options: Options
) -> None:
    loop, signals = asyncio.get_running_loop(), list[int]()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, signals.append, number)
    fleet, connections = Fleet(node, submitter, coordinator, options), Connections()
    services = Services(submitter, fleet, Sizer(), telemetry := Telemetry(node, fleet), options)
    routes = Routes(services, connections)
    server = web.Server(
        routes.handle,
        handler_cancellation=True,
        access_log=None,
        logger=_http_logger,
        keepalive_timeout=IDLE_S,
        auto_decompress=False,
    )
    accepting = await loop.create_server(server, sock=listener, backlog=_BACKLOG)
    try:
        async with asyncio.TaskGroup() as tasks:
            watchers = (
                tasks.create_task(fleet.watch()),
                tasks.create_task(_check(services, routes, connections, server)),
            )
            await _until(lambda: bool(signals))
            await _drain(services, routes, signals)
            for watcher in watchers:
                watcher.cancel()
    finally:
        accepting.close()
        server.pre_shutdown()
        await server.shutdown(_LAST_WORDS_S)
        await fleet.close()
        telemetry.close()


async def _check(services: Services, routes: Routes, connections: Connections, server: web.Server) -> None:
    """Look for stalled engines and clients, until this is cancelled. One loop costs less than a timer for each."""
    while True:
        await asyncio.sleep(_CHECK_EVERY_S)
        now = time.monotonic()
        services.submitter.changes()  # Each exchange follows its own request, so these are only dropped.
        for exchange in routes.exchanges:
            exchange.check(now)
        connections.sweep(server.connections, now)
        services.telemetry.forget_gone_workers(now)


async def _drain(services: Services, routes: Routes, signals: list[int]) -> None:
    """Turn `/ready` off and wait for the open requests. A second signal, or the timeout, ends them with an error."""
    options, routes.is_draining = services.options, True
    count = routes.open_replies
    _logger.info("shutting down; %d %s open", count, "request is" if count == 1 else "requests are")
    with suppress(TimeoutError):
        async with asyncio.timeout(options.drain_timeout):
            if signals[0] == signal.SIGTERM:  # A load balancer sends requests until it notices that `/ready` is off.
                until = time.monotonic() + options.drain_delay
                await _until(lambda: len(signals) > 1 or time.monotonic() >= until)
            routes.is_closed = True
            await _until(lambda: len(signals) > 1 or not routes.open_replies)
            if isinstance(services.submitter, Router):
                services.fleet.drain_workers()
                await _until(lambda: len(signals) > 1 or services.fleet.has_drained())
    routes.is_closed = True
    for exchange in routes.exchanges:
        exchange.end(HttpError(503, "the gateway has shut down"))


async def _until(is_done: Callable[[], bool]) -> None:
    while not is_done():
        await asyncio.sleep(0.05)
