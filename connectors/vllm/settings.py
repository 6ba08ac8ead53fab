"""Reads `kv_connector_extra_config`, and makes the node and the worker that it describes."""

import os
import socket
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from ...runtime import Deadlines, Node, Timeouts, Worker
from .log_files import LogFile, Owner, is_url

Port = Annotated[int, Meta(ge=0, lt=2**16)]
N = TypeVar("N", bound=Node)

_CONNECT_EVERY_S = 0.25


class _NodeWithLogFile(Node):
    """A node that releases its log file when it closes."""

    on_close: ExitStack

    def close(self, timeout: float | None = 5) -> None:
        with self.on_close:
            super().close(timeout)


class Settings(Struct, forbid_unknown_fields=True, kw_only=True):
    """The keys of `kv_connector_extra_config`.

    There is no `secret`, since vLLM prints its configuration. Set `KVRATCHET_SECRET` instead. Each of an engine's
    processes adds its own number to a fixed port in `listen`, `advertise` and `data_port`.
    """

    name: str | None = None
    """The node's name.

    The default is the role and the start of vLLM's `engine_id`. Data-parallel engines after the first add `-dp1` and so
    on.
    """
    listen: str | None = None
    """The address to listen at. The default is a free port at `VLLM_HOST_IP`, or on loopback."""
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
    log: str | UnsetType | None = UNSET
    """The log's path or URL, or None for no log. The default is `NAME.db`. Each process has a file of its own."""
    log_gb: float = 1
    """The size limit of each process's log."""
    coordinator: str | None = None
    """The coordinator to register with as a worker.

    It needs `port`, and is refused with `kv_both` or data parallelism.
    """
    host: str | None = None
    """The host at which the engine serves HTTP, as for `Worker`."""
    port: Port | None = None
    """The port at which the engine serves HTTP. The worker gets requests once this port accepts connections."""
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

    def open_node(self, name: str, *, offset: int, replica: int = 0, rank: int = 0, **place: Any) -> Node:
        """Open one process's node, with a log file of its own.

        Args:
            offset: Added to fixed ports, to keep those of an engine's processes apart.
            replica: The engine's data-parallel index.
        """
        log = None if self.log is UNSET else self.log
        if self.log is None or (log is not None and is_url(log)):
            return self._node(Node, name, log, offset, rank=rank, **place)
        file = LogFile(log, Owner(name, replica, rank, is_named=bool(self.name)))
        with ExitStack() as on_error:
            on_error.callback(file.release)
            node = self._node(_NodeWithLogFile, name, str(file.path), offset, rank=rank, **place)
            node.on_close = on_error.pop_all()
        return node

    def _node(self, kind: type[N], name: str, log: str | None, offset: int, **place: Any) -> N:
        listen = self.listen or f"tcp://{_bracketed(os.environ.get('VLLM_HOST_IP') or '127.0.0.1')}:0"
        return kind(
            name,
            listen=_with_port_offset(listen, offset),
            advertise=self.advertise and _with_port_offset(self.advertise, offset),
            data_port=self.data_port and self.data_port + offset,
            insecure=self.insecure,
            discovery=self.discovery,
            transport=self.transport,
            log=log,
            log_gb=self.log_gb,
            timeouts=self.timeouts,
            **place,
        )

    def register_worker(self, node: Node, role: Literal["prefill", "decode"]) -> Worker | None:
        """Register this rank with the coordinator, if there is one. Rank 0 starts once the engine serves HTTP."""
        if self.coordinator is None:
            return None
        known: dict[str, Any] = {"host": self.host, "port": self.port, "max_requests": self.max_requests}
        worker = Worker(node, role, coordinator=self.coordinator, started=node.rank > 0, **known)
        if node.rank == 0:
            threading.Thread(
                target=_start_once_serving, args=[node, worker], name="kvratchet-wait-for-http", daemon=True
            ).start()
        return worker


def read_settings(given: Mapping[str, Any]) -> Settings:
    """Parse `kv_connector_extra_config`. Raise `ValueError` if a key is unknown or a value is invalid."""
    try:
        for name, kind in (("deadlines", Deadlines), ("timeouts", Timeouts)):
            if isinstance(given.get(name), dict):
                given = {**given, name: kind(**given[name])}  # Unlike `convert`, this refuses a misspelt key.
        return msgspec.convert(given, Settings)
    except (msgspec.ValidationError, TypeError, ValueError) as error:
        raise ValueError(f"kv_connector_extra_config: {error}") from None


def _start_once_serving(node: Node, worker: Worker) -> None:
    """Start the worker when the engine's HTTP port accepts a connection.

    vLLM has no hook for the end of its warm-up, which can take minutes.
    """
    address = worker.endpoint.host, worker.endpoint.port or 0
    with suppress(RuntimeError):  # A closed node raises this.
        while not worker.stopped:
            with suppress(OSError), socket.create_connection(address, timeout=1):
                worker.start()
                return
            node.sleep(_CONNECT_EVERY_S)


def _with_port_offset(address: str, offset: int) -> str:
    """Return the address with `offset` added to its port. Port 0, which means any free port, stays."""
    host, _, port = address.rpartition(":")
    return f"{host}:{int(port) + offset}" if port.isdecimal() and int(port) else address


def _bracketed(ip: str) -> str:
    return f"[{ip}]" if ":" in ip else ip
