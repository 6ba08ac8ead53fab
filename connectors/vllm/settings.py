"""`kv_connector_extra_config`, and the node and the worker that it describes."""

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

_KNOCK_EVERY_S = 0.25


class _NodeWithLogFile(Node):
    """A node that gives up its log file when it closes."""

    on_close: ExitStack

    def close(self, timeout: float = 5) -> None:
        with self.on_close:
            super().close(timeout)


class Settings(Struct, forbid_unknown_fields=True, kw_only=True):
    """It has no `secret`, since vLLM prints its configuration."""

    name: str | None = None
    listen: str | None = None
    advertise: str | None = None
    data_port: Port = 0
    insecure: bool = False
    discovery: str | None = None
    transport: str = "tcp"
    log: str | UnsetType | None = UNSET
    log_gb: float = 1
    coordinator: str | None = None
    host: str | None = None
    port: Port | None = None
    max_requests: int | None = None
    weights: str | None = None
    deadlines: Deadlines = msgspec.field(default_factory=Deadlines)
    timeouts: Timeouts = msgspec.field(default_factory=Timeouts)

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
            listen=_moved(listen, offset),
            advertise=self.advertise and _moved(self.advertise, offset),
            data_port=self.data_port and self.data_port + offset,
            insecure=self.insecure,
            discovery=self.discovery,
            transport=self.transport,
            log=log,
            log_gb=self.log_gb,
            timeouts=self.timeouts,
            **place,
        )

    def enlist(self, node: Node, role: Literal["prefill", "decode"]) -> Worker | None:
        if self.coordinator is None:
            return None
        known: dict[str, Any] = {"host": self.host, "port": self.port, "max_requests": self.max_requests}
        worker = Worker(node, role, coordinator=self.coordinator, started=node.rank > 0, **known)
        if node.rank == 0:
            threading.Thread(
                target=_start_once_serving, args=[node, worker], name="kvratchet-knock", daemon=True
            ).start()
        return worker


def read_settings(given: Mapping[str, Any]) -> Settings:
    try:
        for name, kind in (("deadlines", Deadlines), ("timeouts", Timeouts)):
            if isinstance(given.get(name), dict):
                given = {**given, name: kind(**given[name])}  # unlike `convert`, it refuses a misspelt key
        return msgspec.convert(given, Settings)
    except (msgspec.ValidationError, TypeError, ValueError) as error:
        raise ValueError(f"kv_connector_extra_config: {error}") from None


def _start_once_serving(node: Node, worker: Worker) -> None:
    """vLLM tells no connector when it has warmed up, which can take minutes."""
    address = worker.endpoint.host, worker.endpoint.port or 0
    with suppress(RuntimeError):  # what a closed node raises
        while not worker.stopped:
            with suppress(OSError), socket.create_connection(address, timeout=1):
                worker.start()
                return
            node.sleep(_KNOCK_EVERY_S)


def _moved(address: str, offset: int) -> str:
    host, _, port = address.rpartition(":")
    return f"{host}:{int(port) + offset}" if port.isdecimal() and int(port) else address


def _bracketed(ip: str) -> str:
    return f"[{ip}]" if ":" in ip else ip
