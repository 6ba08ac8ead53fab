"""The `tcp` transport, which sends from and receives into host pools with no copy in between.

- `inbound.py`, `outbound.py`: the receiving and the sending half.
- `link.py`: one connection of the sending half.
- `wire.py`: the handshake and the format of frames.
- `sockets.py`: socket options and vectored I/O.

This package imports only `events` and the modules at the top of `transports`.
"""

from collections.abc import Sequence

from ..address import Site
from ..memory import Memory
from ..plugin import Listener, Target, Transport, WriteOrder
from .inbound import Inbound
from .outbound import Outbound


class TcpTransport(Transport):
    """The default transport. The receiver copies bytes from its sockets, so it can fence without the sender's help.

    Args:
        connections: How many connections to each peer share the large writes, from 1 to 64. Small rooms have one more.
            Only the sender's setting counts. Raise it on a network that limits the rate of each connection.

    Raises:
        ValueError: `connections` is not between 1 and 64.
    """

    name = "tcp"
    """The name by which `Node(transport=...)` chooses it."""
    fences = True
    """True, because the receiver can stop copying at any time."""
    awaits_kernels = True

    def __init__(self, *, connections: int = 4) -> None:
        if connections not in range(1, 65):
            raise ValueError(f"connections is 1 to 64, not {connections!r}")
        self._connections = int(connections)

    def start(self, site: Site, listener: Listener) -> None:
        self._inbound = Inbound(site, listener)
        self._outbound = Outbound(site.key, listener, self._connections)

    def register(self, memory: Memory) -> None:
        memory.tensors()  # This raises if the pool has no memory.
        self._inbound.listen()

    def grant(self, ticket: int, targets: Sequence[Target]) -> bytes:
        return self._inbound.grant(ticket, targets)

    def revoke(self, ticket: int) -> None:
        self._inbound.revoke(ticket)

    def write(self, order: WriteOrder) -> bool:
        return self._outbound.write(order)

    def idle_s(self, peer: str, ticket: int) -> float:
        return self._outbound.idle_s(peer, ticket)

    def cancel(self, ticket: int) -> None:
        self._outbound.cancel(ticket)

    def close(self) -> None:
        self._outbound.close()
        self._inbound.close()
