"""`kvratchet gateway`: serves OpenAI's routes in front of engines, until it is interrupted or terminated."""

import ipaddress
import logging
import math
import os
import queue
import re
import socket
from argparse import Namespace
from contextlib import ExitStack
from logging.handlers import QueueHandler, QueueListener
from typing import Any

from ..events.extras import from_extra
from ..gateway.options import WAIT_FOR_COORDINATOR_S, Address, EngineRole, Options, address_of
from ..runtime import Node, Router
from .coordinator import COORDINATOR_FLAGS, coordinator_maker, node_options
from .output import LogFormatter, UsageError

_STALL_S, _MAX_UNWRITTEN_MESSAGES = 120.0, 1000


def run(arguments: Namespace) -> int:
    with from_extra("gateway", "kvratchet gateway"):
        from ..gateway.server import serve
    options, shared = _options(arguments), arguments.coordinator
    if shared and (given := [name for name in COORDINATOR_FLAGS if getattr(arguments, name) not in (None, [])]):
        raise UsageError(f"--{given[0].replace('_', '-')} is the coordinator's to set, since --coordinator is given")
    if not (options.engines or shared or arguments.listen):
        raise UsageError("give engines with --union, or --prefill and --decode; or --coordinator, where they register")
    with ExitStack() as stack:
        try:
            listener = stack.enter_context(_listen(arguments, options))
            address = Address(arguments.host, listener.getsockname()[1])
            host = re.sub(r"[^\w.-]", "", socket.gethostname())[:64]
            name = arguments.name or (f"gateway-{host}-{address.port}" if shared else f"gateway-{address.port}")
            settings: dict[str, Any] = {"log": None if shared else "gateway.db"} | node_options(arguments)
            make_coordinator = coordinator_maker(arguments)
            node = stack.enter_context(Node(name, **settings))
            if shared:
                submitter = Router(node, coordinator=shared, connect_timeout=WAIT_FOR_COORDINATOR_S)
            else:
                submitter = make_coordinator(node)
        except (ValueError, TypeError, OSError) as error:
            raise UsageError(getattr(error, "strerror", None) or str(error)) from None
        _log_from_a_thread(stack)
        print(f"http://{address}", flush=True)
        serve(listener, node, submitter, shared or node.address, options)
    return 0


def _log_from_a_thread(stack: ExitStack) -> None:
    """Log to standard error without waiting for it. While nobody reads that, further messages are dropped."""
    (handler := logging.StreamHandler()).setFormatter(LogFormatter())
    unwritten, logging.raiseExceptions = queue.Queue[logging.LogRecord](_MAX_UNWRITTEN_MESSAGES), False
    logging.basicConfig(handlers=[QueueHandler(unwritten)], format="%(message)s")
    logging.getLogger("kvratchet.gateway").setLevel(logging.INFO)
    (listener := QueueListener(unwritten, handler)).start()
    stack.callback(lambda: unwritten.full() or listener.stop())


def _options(arguments: Namespace) -> Options:
    engines: dict[Address, EngineRole] = {}
    roles: tuple[EngineRole, ...] = ("prefill", "decode", "union")
    for role in roles:
        for url in getattr(arguments, role):
            try:
                address = address_of(url)
            except ValueError as error:
                raise UsageError(f"--{role}: {error}") from None
            if engines.setdefault(address, role) != role:
                raise UsageError(f"{address} is given as both --{engines[address]} and --{role}")
    for name, lowest in (("max_wait", 0.001), ("drain_delay", 0), ("drain_timeout", 0)):
        if not lowest <= getattr(arguments, name) < math.inf:
            raise UsageError(f"--{name.replace('_', '-')} is a number of seconds from {lowest} up")
    return Options(
        engines=engines,
        api_key=arguments.api_key or os.environ.get("KVRATCHET_API_KEY") or None,
        engine_api_key=_header_value(arguments.engine_api_key or os.environ.get("KVRATCHET_ENGINE_API_KEY")),
        allow_media_urls=arguments.allow_media_urls,
        max_requests=arguments.max_requests,
        max_wait=arguments.max_wait,
        stall_timeout=arguments.stall_timeout or _STALL_S,
        drain_delay=arguments.drain_delay,
        drain_timeout=arguments.drain_timeout,
    )


def _header_value(key: str | None) -> str | None:
    if key and not (key.isascii() and key.isprintable()):
        raise UsageError("the engines' API key has a line break, or a character that is not ASCII")
    return key or None


def _listen(arguments: Namespace, options: Options) -> socket.socket:
    """Bind the HTTP port, after checking that a key guards it if other hosts can reach it."""
    try:
        family, _, _, _, address = socket.getaddrinfo(arguments.host, None, type=socket.SOCK_STREAM)[0]
        if not (ipaddress.ip_address(address[0]).is_loopback or options.api_key or arguments.no_api_key):
            raise UsageError(f"--host {arguments.host} needs KVRATCHET_API_KEY or --api-key, or else --no-api-key")
        return socket.create_server((address[0], arguments.port), family=family, dualstack_ipv6=address[0] == "::")
    except (OSError, OverflowError) as error:
        raise UsageError(f"cannot listen on {Address(arguments.host, arguments.port)}: {error}") from None
