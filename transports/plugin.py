"""What a data-plane plugin does: it only moves bytes.

A node calls a plugin with its own lock held, so no method but `start` and `close` may block. A plugin
may call its listener from any thread, or from inside one of these calls, but never with a lock held
that those calls take.
"""

from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import Protocol

from msgspec import Struct

from .pool import Pool

ENTRY_POINT_GROUP = "kvratchet.transports"


class WriteOrder(Struct, frozen=True, gc=False):
    """Write `blocks` of `pool` to the granted destination, from its `offset`th block on."""

    ticket: int
    number: int
    peer: str
    grant: bytes
    offset: int
    pool: Pool
    blocks: Sequence[int]


class Listener(Protocol):
    """Each write ends in exactly one call, made once nothing reads its source blocks any more."""

    def landed(self, order: WriteOrder) -> None:
        """Every byte is in the destination."""

    def failed(self, order: WriteOrder, why: str, *, in_doubt: bool) -> None:
        """`in_doubt` means that some of its bytes may land yet."""

    def fenced(self, ticket: int) -> None:
        """Nothing can land under this revoked ticket any more."""


class Transport(Protocol):
    name: str
    fences: bool
    """Whether `revoke` is proof. If not, a failed room's destination waits for its writers to drain."""

    def start(self, ip: str, listener: Listener) -> None: ...

    def register(self, pool: Pool) -> None: ...

    def grant(self, ticket: int, pool: Pool, blocks: Sequence[int]) -> bytes:
        """Opens these blocks to writes. The result reaches the sender's plugin over the control channel."""
        ...

    def revoke(self, ticket: int) -> None:
        """Ends a grant. It may be repeated, and a plugin that fences answers each call with `fenced`."""

    def write(self, order: WriteOrder) -> None: ...

    def cancel(self, ticket: int) -> None:
        """Ends the writes under this sending ticket as early as it safely can."""

    def close(self) -> None:
        """Once this returns, a plugin that fences never reads or writes a pool again."""


def load_transport(name: str) -> Transport:
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        raise ValueError(f"no transport named {name!r} is installed; there is {', '.join(sorted(installed.names))}")
    return installed[name].load()()
