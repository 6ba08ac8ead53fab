"""Reads a connector's settings, and makes the node and the worker that they describe."""

import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from importlib.metadata import entry_points
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from ...runtime import Deadlines, Endpoint, Node, Timeouts, Worker
from ...transports import Transport
from .addresses import tcp_address, with_port_offset
from .kv_events import EventSource, follow_kv_events
from .log_files import LogFile, Owner, is_url
from .prefixes import BLOCK_TOKENS

Port = Annotated[int, Meta(ge=0, lt=2**16)]

_CONNECT_EVERY_S = 0.25


class _NodeWithLogFile(Node):
    """A node that releases its log file when it closes."""

    on_close: ExitStack

    def close(self, timeout: float | None = 5) -> None:
        with self.on_close:
            super().close(timeout)


class Settings(Struct, forbid_unknown_fields=True, kw_only=True):
    """The settings of a connector.

    There is no `secret`, since an engine prints its configuration. Set `KVRATCHET_SECRET` instead. Each of an engine's
    processes adds its own number to a fixed port in `listen`, `advertise` and `data_port`.
    """

    name: str | None = None
    """The node's name.

    The default is the role and the engine's id or address. Data-parallel engines after the first add `-dp1` and so on,
    unless they share a node.
    """
    listen: str | None = None
    """The address to listen at. The default is a free port at the engine's own address, or on loopback."""
    advertise: str | None = None
    """The address that peers are given, as for `Node`."""
    data_port: Port = 0
    """The port of the data plane, as for `Node`."""
    insecure: bool = False
    """Whether to allow connections that no secret protects, as for `Node`."""
    discovery: str | None = None
    """Where names are resolved, as for `Node`."""
    transport: str = "tcp"
    """The name of the data-plane plugin."""
    transport_options: dict[str, Any] | Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    """The keyword arguments of the plugin's class. The engine's processes take those of a list in turn."""
    log: str | UnsetType | None = UNSET
    """The log's path or URL, or None for no log. The default is `NAME.db`. Each process has a file of its own."""
    log_gb: float = 1
    """The size limit of each process's log."""
    coordinator: str | None = None
    """The coordinator to register with as a worker. It needs `port`."""
    host: str | None = None
    """The host at which the engine serves HTTP, as for `Worker`."""
    port: Port | Annotated[list[Annotated[int, Meta(ge=1, lt=2**16)]], Meta(min_length=1)] | None = None
    """The port at which the engine serves HTTP, or a list that the data-parallel engines take in turn.

    The worker gets requests once its port accepts connections.
    """
    max_requests: int | None = None
    """The most requests that the engine gets at once, as for `Worker`."""
    weights: str | None = None
    """A label that is compared in place of the checkpoint's digest."""
    deadlines: Deadlines = msgspec.field(default_factory=Deadlines)
    """The rooms' deadlines, as the fields of `Deadlines`."""
    timeouts: Timeouts = msgspec.field(default_factory=Timeouts)
    """The node's timeouts, as the fields of `Timeouts`."""

    def __post_init__(self) -> None:
        if self.coordinator and not self.port:
            raise ValueError('"coordinator" needs "port", where this engine serves HTTP')

    def open_node(
        self, name: str, *, ip: str = "", replica: int = 0, rank: int = 0, world_size: int = 1, **place: Any
    ) -> Node:
        """Open one process's node, with a log file of its own.

        Args:
            ip: The engine's own address, if it has one.
            replica: The engine's data-parallel index.
        """
        number = replica * world_size + rank
        listen = self.listen or tcp_address(ip or "127.0.0.1", 0)
        options: dict[str, Any] = {
            "listen": with_port_offset(listen, number),
            "advertise": self.advertise and with_port_offset(self.advertise, number),
            "data_port": self.data_port and self.data_port + number,
            "insecure": self.insecure,
            "discovery": self.discovery,
            "transport": self._transport_of(number),
            "log_gb": self.log_gb,
            "timeouts": self.timeouts,
            "rank": rank,
            "world_size": world_size,
            **place,
        }
        log = None if self.log is UNSET else self.log
        if self.log is None or (log is not None and is_url(log)):
            return Node(name, log=log, **options)
        file = LogFile(log, Owner(name, replica, rank, is_named=bool(self.name)))
        with ExitStack() as on_error:
            on_error.callback(file.release)
            node = _NodeWithLogFile(name, log=file.path, **options)
            node.on_close = on_error.pop_all()
        return node

    def register_worker(
        self,
        node: Node,
        role: Literal["prefill", "decode"],
        *,
        host: str | None = None,
        index: int = 0,
        replica: int = 0,
        leads: bool,
        model: str,
        kv_format: str,
        cache_tokens: int,
        can_prefill: bool = False,
        find_events: Callable[[Endpoint], EventSource | None] | None = None,
    ) -> Worker | None:
        """Register this rank with the coordinator, if there is one.

        Args:
            host: Where the engine serves HTTP, unless the settings say. By default it is the node's host.
            index: The engine's data-parallel index.
            replica: Its number among the data-parallel engines that share its port.
            leads: Whether this is the first rank of that engine. Its worker starts once the engine serves HTTP.
            model, kv_format, can_prefill: As for `Worker`.
            cache_tokens: The size of the engine's prefix cache.
            find_events: Returns where the engine publishes KV events, which then go into the worker's reports.
        """
        if self.coordinator is None:
            return None
        worker = Worker(
            node,
            role,
            coordinator=self.coordinator,
            started=not leads,
            max_requests=self.max_requests,
            host=self.host or host,
            port=self.port[index % len(self.port)] if isinstance(self.port, list) else self.port,
            replica=replica,
            models=[model],
            kv_format=kv_format,
            can_prefill=can_prefill,
            block_tokens=BLOCK_TOKENS if leads else None,
        )
        if leads:
            worker.estimate_cache(cache_tokens)
            follow = find_events and partial(_follow_own_events, worker, find_events, cache_tokens)
            threading.Thread(
                target=_start_once_serving, args=[node, worker, follow], name="kvratchet-wait-for-http", daemon=True
            ).start()
        return worker

    def _transport_of(self, number: int) -> str | Transport:
        """Return the transport of the engine's process with that number."""
        given = self.transport_options
        options = given[number % len(given)] if isinstance(given, list) else given
        installed = entry_points(group="kvratchet.transports")
        if not options or self.transport not in installed.names:  # `Node` says which ones there are.
            return self.transport
        try:
            return installed[self.transport].load()(**options)
        except TypeError as error:
            raise ValueError(f"transport_options do not fit the transport {self.transport!r}: {error}") from None


def read_settings(given: Mapping[str, Any], where: str) -> Settings:
    """Parse the settings. Raise a `ValueError` that starts with `where` if a key is unknown or a value is invalid."""
    try:
        for name, kind in (("deadlines", Deadlines), ("timeouts", Timeouts)):
            if isinstance(given.get(name), dict):
                given = {**given, name: kind(**given[name])}  # Unlike `convert`, this refuses a misspelt key.
        return msgspec.convert(given, Settings)
    except (msgspec.ValidationError, TypeError, ValueError) as error:
        raise ValueError(f"{where}: {error}") from None


def _start_once_serving(node: Node, worker: Worker, before: Callable[[], None] | None) -> None:
    """Call `before` and start the worker, when the engine's HTTP port accepts a connection.

    Engines have no hook for the end of their warm-up, which can take minutes.
    """
    address = worker.endpoint.host, worker.endpoint.port or 0
    with suppress(RuntimeError):  # A closed node raises this.
        while not worker.stopped:
            with suppress(OSError), socket.create_connection(address, timeout=1):
                if before is not None:
                    before()
                worker.start()
                return
            node.sleep(_CONNECT_EVERY_S)


def _follow_own_events(worker: Worker, find: Callable[[Endpoint], EventSource | None], cache_tokens: int) -> None:
    if source := find(worker.endpoint):
        host = "127.0.0.1" if "*" in source.endpoint else worker.endpoint.host or ""
        follow_kv_events(worker, source, host, cache_tokens)
