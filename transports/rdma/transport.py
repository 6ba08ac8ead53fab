"""The RDMA plugin that a node calls. It passes all work on queue pairs to the loop's thread."""

import threading
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ...events.codec import encode
from ..address import Site
from ..devices import Port, choose_port
from ..direct import describe_targets
from ..memory import Memory
from ..plugin import Listener, Target, Transport, UnavailableError, WriteOrder
from ..topology import gpu_address
from .protocol import Grant, Hello, decode_message

if TYPE_CHECKING:
    from .verbs import Registration

_NO_LIBRARY = (
    "pyverbs cannot be imported ({}): install the system's python3-pyverbs and ibverbs-providers,"
    " and use the system's Python, or a venv made from it with --system-site-packages"
)


class RdmaTransport(Transport):
    """One-sided RDMA writes with pyverbs, on one port of one device.

    It needs an RDMA device, the system's pyverbs, and enough lockable memory to pin whole pools. It neither
    authenticates nor encrypts the blocks, so the fabric must be trusted. If a failed room's writer has not drained
    within `Timeouts.drain`, the receiver fences it, which only delays that writer's other rooms.

    Among the active ports that match the arguments, it keeps those with InfiniBand or a routable RoCE v2 GID, and of
    those the fastest. If some have InfiniBand and some RoCE, it keeps the kind that has more cards. It then takes the
    card that is nearest the node's GPU. That is the GPU of the node's first pool, or for a pool on the host, the
    current CUDA device. Among equals, it prefers the GID that is the node's address, and then InfiniBand. If no port
    matches, `Node` raises `UnavailableError`.

    Args:
        device: The name of the device, such as "mlx5_0". By default any.
        port: The number of the port on the device. By default any.
        gid_index: The index of the port's GID. By default any.
        traffic_class: The traffic class of its packets, for a fabric that gives lossless service by class.

    Raises:
        ValueError: `traffic_class` is not between 0 and 255.
    """

    name = "rdma"
    """The name by which `Node(transport=...)` chooses it."""
    fences = "peer"
    """It fences one writer at a time, by breaking that writer's queue pair."""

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
        self._has_had_pool = False
        self._choosing = threading.Lock()

    def start(self, site: Site, listener: Listener) -> None:
        problems: list[str] = []
        try:
            self._port = choose_port(site.host, *self._wanted)
        except UnavailableError as error:
            problems.append(str(error))
        try:
            import_module(".verbs", __package__)
        except ImportError as error:
            raise UnavailableError("; and ".join([*problems, _NO_LIBRARY.format(error)])) from None
        if self._port is None:
            raise UnavailableError(*problems)
        self._host, self._listener = site.host, listener
        self._open(self._port)

    def register(self, memory: Memory) -> None:
        """Pin a pool, or raise `UnavailableError`.

        pyverbs holds the GIL while it pins, which stops the node's heartbeats. Register large pools before opening the
        first room.
        """
        from .verbs import Registration

        with self._choosing:
            if not self._has_had_pool:  # Only now is the GPU known. No room can have used the first choice.
                port = choose_port(self._host, *self._wanted, gpu=gpu_address(memory.gpu))
                if port != self._port:
                    self._open(port, replaces=(self._outbound, self._inbound, self._card))
                self._has_had_pool = True
        self._pools[memory] = Registration(self._card, memory)

    def unregister(self, memory: Memory) -> None:
        self._call(self._pools.pop(memory).close)

    def grant(self, ticket: int, targets: Sequence[Target]) -> bytes:
        described, keys = describe_targets(targets), [self._pools[memory].remote_keys for memory, _ in targets]
        return encode(Grant(self._inbound.open_grant(ticket), described, keys))

    def revoke(self, ticket: int) -> None:
        self._inbound.end_grant(ticket)

    def fence(self, ticket: int, writers: Sequence[str]) -> None:
        self._inbound.end_grant(ticket)
        self._call(partial(self._inbound.fence, ticket, writers))

    def write(self, order: WriteOrder) -> None:
        self._call(partial(self._outbound.write, order, self._pools[order.memory].local_keys))

    def idle_s(self, peer: str, ticket: int) -> float:
        return self._outbound.idle_s(peer)

    def cancel(self, ticket: int) -> None:
        self._call(partial(self._outbound.cancel, ticket))

    def hear(self, peer: str, message: bytes) -> None:
        decoded = decode_message(message)
        if isinstance(decoded, Hello):
            self._call(partial(self._inbound.handle_hello, peer, decoded))
        else:
            self._call(partial(self._outbound.handle_reply, peer, decoded))

    def close(self) -> None:
        self._outbound.close()
        self._inbound.close()
        self._card.close()
        self._pools.clear()

    def _open(self, port: Port, replaces: Sequence[Any] = ()) -> None:
        """Open a port, and then close the parts of the one that it replaces."""
        from . import inbound, outbound, verbs

        card = verbs.Card(port, self._traffic_class)
        self._port, self._card = port, card
        self._inbound, self._outbound = inbound.Inbound(card, self._listener), outbound.Outbound(card, self._listener)
        self._call = self._outbound.loop.call
        for part in replaces:
            part.close()

    def __str__(self) -> str:
        return str(self._port or self.name)
