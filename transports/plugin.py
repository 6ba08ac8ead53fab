"""What a data-plane plugin does: it only moves bytes.

A node calls a plugin with its own lock held, so no method but `start` and `close` may block. A plugin
may call its listener from any thread, or from inside one of these calls, but never with a lock held
that those calls take.
"""

from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import Protocol

from msgspec import Struct

from ..events.window import Window
from .address import Site
from .memory import Memory

ENTRY_POINT_GROUP = "kvratchet.transports"

LATE_FRAME = "a data frame for no open room"
"""For `dropped`. It is counted but not warned of, since any abort may lead to one."""

REVOKED = "the receiver gave the room up"
"""For `failed`, when the write was refused. That news may overtake the receiver's abort, and means the same."""
EVENT_POLL_S = 0.0005
"""A CUDA event is polled, since a wait for one cannot be called off."""

Target = tuple[Memory, Sequence[int]]
"""A pool, and the blocks of it that a room fills."""


class WriteOrder(Struct, frozen=True, gc=False):
    """Write `source` of `blocks` to `target` of the grant's `pool`th pool, from its `offset`th block on."""

    ticket: int
    number: int
    peer: str
    grant: bytes
    memory: Memory
    blocks: Sequence[int]
    source: Window
    pool: int
    offset: int
    target: Window


class Listener(Protocol):
    """Each write ends in exactly one call, made once nothing reads its source blocks any more."""

    def landed(self, order: WriteOrder) -> None:
        """Every byte is in the destination."""

    def failed(self, order: WriteOrder, why: str, *, in_doubt: bool) -> None:
        """`in_doubt` means that some of its bytes may land yet."""

    def fenced(self, ticket: int) -> None:
        """Nothing can land under this revoked ticket any more."""

    def dropped(self, why: str) -> None:
        """A connection or a frame was refused. `why` is one of a few fixed phrases, by which they are counted."""


class Transport(Protocol):
    name: str
    fences: bool
    """Whether `revoke` is proof. If not, a failed room's destination waits for its writers to drain."""

    def start(self, site: Site, listener: Listener) -> None: ...

    def register(self, memory: Memory) -> None: ...

    def unregister(self, memory: Memory) -> None:
        """No grant and no write uses it any more."""

    def grant(self, ticket: int, targets: Sequence[Target]) -> bytes:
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
