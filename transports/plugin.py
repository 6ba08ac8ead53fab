"""What a data-plane plugin does: it only moves bytes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import Any, Literal, Protocol

from msgspec import Struct

from ..events.errors import KvratchetError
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

Fences = bool | Literal["peer"]
"""How a transport makes sure that nothing more lands in a failed room's blocks.

- True: the receiver copies, so `revoke` is proof.
- False: writes are one-sided, and the blocks wait until their writers have drained.
- "peer": the same, but `fence` can cut off a writer that does not answer.
"""


class UnavailableError(KvratchetError, RuntimeError):
    """A transport cannot work here. The message says what to install or set."""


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
        """Nothing can land under this ticket any more."""

    def tell(self, peer: str, message: bytes) -> None:
        """To that peer's `hear`, over the control channel. It may be lost, repeated or late."""

    def dropped(self, why: str) -> None:
        """A connection or a frame was refused. `why` is one of a few fixed phrases, by which they are counted."""


class Transport(ABC):
    """A node holds its lock during every call but `start`, `register` and `close`, so only those may block.

    A plugin may call its listener from any thread, or from inside one of these calls, but never with a lock held
    that these calls take.
    """

    name: str
    fences: Fences = False

    is_taken = False
    awaits_kernels = False
    """It holds bytes back until a GPU has finished with their blocks, so the node need not wait before a grant."""

    @abstractmethod
    def start(self, site: Site, listener: Listener) -> None:
        """Raises `UnavailableError` if it cannot work here, and then leaves nothing to close."""

    def register(self, memory: Memory) -> None:  # noqa: B027
        """Before any grant or write uses it."""

    def unregister(self, memory: Memory) -> None:  # noqa: B027
        """No grant and no write uses it any more. `close` stands for this on those that are left."""

    @abstractmethod
    def grant(self, ticket: int, targets: Sequence[Target]) -> bytes:
        """Opens these blocks to writes. The result reaches the sender's plugin as `WriteOrder.grant`."""

    def revoke(self, ticket: int) -> None:  # noqa: B027
        """Ends a grant, if there is one. Where `fences` is True, each call is answered with `fenced`."""

    def fence(self, ticket: int, writers: Sequence[str]) -> None:
        """Where `fences` is "peer": ends a grant, cuts those peers off from it, and answers with `fenced`."""
        raise NotImplementedError(f"transport {self.name!r} cannot fence a peer")

    @abstractmethod
    def write(self, order: WriteOrder) -> None:
        """Starts it. An exception counts as a failure that is in doubt."""

    def idle_s(self, peer: str, ticket: int) -> float:
        """The seconds since a byte of that sending ticket, or of a write queued ahead of it, reached that peer.

        A room's `progress` deadline counts only this time. It is infinity if the plugin cannot tell.
        """
        return math.inf

    def cancel(self, ticket: int) -> None:  # noqa: B027
        """Ends the writes under this sending ticket as early as it safely can."""

    def hear(self, peer: str, message: bytes) -> None:  # noqa: B027
        """What that peer's plugin gave to `tell`. An exception drops the message."""

    @abstractmethod
    def close(self) -> None:
        """Once this returns, a plugin that fences in either way never reads or writes a pool again."""

    def __str__(self) -> str:
        """For `kvratchet doctor`: once it has started, what it chose to use."""
        return self.name


def installed_transports() -> list[str]:
    return sorted(entry_points(group=ENTRY_POINT_GROUP).names)


def load_transport(name: str) -> Transport:
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        raise ValueError(f"no transport named {name!r} is installed; there is {', '.join(installed_transports())}")
    return installed[name].load()()


def check_transport(plugin: Any) -> None:
    if not isinstance(plugin, Transport):
        raise TypeError(f"transport is a name, or an instance of a subclass of Transport, not {plugin!r}")
    if not isinstance(getattr(plugin, "name", None), str):
        raise TypeError(f"{type(plugin).__name__} needs a name, by which two nodes see that they have the same")
    if plugin.is_taken:
        raise ValueError(f"this {type(plugin).__name__} has been given to a node; make one for each")
    check_fences(plugin.fences)


def check_fences(fences: Any) -> Fences:
    if not (isinstance(fences, bool) or fences == "peer"):
        raise ValueError(f'fences is True, False or "peer", not {fences!r}')
    return fences
