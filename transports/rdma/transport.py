"""The plugin, as a node calls it. Each call only hands its work to the loop."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from ...events.codec import encode
from ..address import Site
from ..devices import Port, choose_port
from ..direct import describe_targets
from ..memory import Memory
from ..plugin import Listener, Target, Transport, UnavailableError, WriteOrder
from .protocol import Grant, Hello, decode_message

if TYPE_CHECKING:
    from .verbs import Registration

_NO_LIBRARY = (
    "pyverbs cannot be imported ({}): install the system's python3-pyverbs and ibverbs-providers,"
    " and use the system's Python, or a venv made from it with --system-site-packages"
)


class RdmaTransport(Transport):
    """One-sided writes with pyverbs, on one port. What is left out is chosen: see `kvratchet doctor`."""

    name = "rdma"
    fences = "peer"

    def __init__(
        self,
        *,
        device: str | None = None,
        port: int | None = None,
        gid_index: int | None = None,
        traffic_class: int = 0,
    ) -> None:
        if traffic_class not in range(256):
            raise ValueError(f"traffic_class is 0 to 255, not {traffic_class!r}")
        self._wanted = device, port, gid_index
        self._traffic_class = int(traffic_class)
        self._port: Port | None = None
        self._pools: dict[Memory, Registration] = {}

    def start(self, site: Site, listener: Listener) -> None:
        lacks: list[str] = []
        try:
            self._port = choose_port(site.host, *self._wanted)
        except UnavailableError as error:
            lacks.append(str(error))
        try:
            from . import inbound, outbound, verbs
        except ImportError as error:
            raise UnavailableError("; and ".join([*lacks, _NO_LIBRARY.format(error)])) from None
        if self._port is None:
            raise UnavailableError(*lacks)
        self._card = verbs.Card(self._port, self._traffic_class)
        self._inbound = inbound.Inbound(self._card, listener)
        self._outbound = outbound.Outbound(self._card, listener)
        self._call = self._outbound.loop.call

    def register(self, memory: Memory) -> None:
        from .verbs import Registration

        self._pools[memory] = Registration(self._card, memory)

    def unregister(self, memory: Memory) -> None:
        self._call(self._pools.pop(memory).close)

    def grant(self, ticket: int, targets: Sequence[Target]) -> bytes:
        described, keys = describe_targets(targets), [self._pools[memory].remote_keys for memory, _ in targets]
        return encode(Grant(self._inbound.open(ticket), described, keys))

    def revoke(self, ticket: int) -> None:
        self._inbound.end(ticket)

    def fence(self, ticket: int, writers: Sequence[str]) -> None:
        self._inbound.end(ticket)
        self._call(partial(self._inbound.fence, ticket, writers))

    def write(self, order: WriteOrder) -> None:
        self._call(partial(self._outbound.write, order, self._pools[order.memory].local_keys))

    def idle_s(self, peer: str, ticket: int) -> float:
        return self._outbound.idle_s(peer)

    def cancel(self, ticket: int) -> None:
        self._call(partial(self._outbound.cancel, ticket))

    def hear(self, peer: str, message: bytes) -> None:
        said = decode_message(message)
        if isinstance(said, Hello):
            self._call(partial(self._inbound.greet, peer, said))
        else:
            self._call(partial(self._outbound.hear, peer, said))

    def close(self) -> None:
        self._outbound.close()
        self._inbound.close()
        self._card.close()
        self._pools.clear()

    def __str__(self) -> str:
        return str(self._port or self.name)
