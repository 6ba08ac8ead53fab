"""The interface between a node and a data-plane plugin, and the loading of plugins by name."""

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
"""A reason for `Listener.dropped`. It is counted without a warning, since any abort may cause a late frame."""

REVOKED = "the receiver gave the room up"
"""The reason to give `Listener.failed` when the receiver refused a write because its grant had ended.

The room then fails with the code `aborted`, as it would on the receiver's abort message, which may arrive later.
"""

EVENT_POLL_S = 0.0005
"""The interval at which CUDA events are polled. A blocking wait for one could not be cancelled."""

Target = tuple[Memory, Sequence[int]]
"""A pair `(memory, blocks)`: a pool, and the blocks of it that a receiving room fills."""

Fences = bool | Literal["peer"]
"""The values of `Transport.fences`."""


class UnavailableError(KvratchetError, RuntimeError):
    """A transport cannot work on this host. The message says what to install or set.

    `Node` and `Node.register` raise it. They never fall back to another transport.
    """


class WriteOrder(Struct, frozen=True, gc=False):
    """One write that a node asks its transport to make.

    It copies the `source` window of `blocks` in `memory` to the `target` window of the granted blocks. A plugin reads
    `ticket`, `peer` and `grant`, and leaves the other fields to `pack_write` or `plan_write`.
    """

    ticket: int
    """The ticket of the sending room, as passed to `Transport.cancel` and `Transport.idle_s`."""
    number: int
    """The number that identifies the write within its room."""
    peer: str
    """The id of the receiving node's incarnation."""
    grant: bytes
    """The bytes that the receiver's `Transport.grant` returned."""
    memory: Memory
    blocks: Sequence[int]
    source: Window
    pool: int
    """The index of the destination among the grant's targets."""
    offset: int
    """The index of the first destination block among that target's blocks."""
    target: Window


class Listener(Protocol):
    """The callbacks by which a plugin reports to its node. The plugin receives one in `Transport.start`.

    Each write must end in exactly one call of `landed` or `failed`, even if its peer is dead. Make that call only once
    nothing reads the write's source blocks any more.

    Call these from any thread, or from inside a method of `Transport`, but never while holding a lock that those
    methods take.
    """

    def landed(self, order: WriteOrder) -> None:
        """Report that every byte of a write is in its destination blocks.

        It is not enough that the bytes have been sent, or are buffered on the receiver.

        Args:
            order: The write, as given to `Transport.write`.
        """

    def failed(self, order: WriteOrder, why: str, *, in_doubt: bool) -> None:
        """Report that a write has failed.

        Args:
            order: The write, as given to `Transport.write`.
            why: The reason. `REVOKED` fails the room with the code `aborted`, and any other with `write_failed`.
            in_doubt: Whether some of the write's bytes may still land.
        """

    def fenced(self, ticket: int) -> None:
        """Report that no more bytes can land under a grant. This answers `Transport.revoke` or `Transport.fence`.

        Args:
            ticket: The receiving room's ticket.
        """

    def tell(self, peer: str, message: bytes) -> None:
        """Send a message to a peer's plugin over the control channel, as for a handshake.

        The message may be lost, repeated or delayed.

        Args:
            peer: The id of the peer's incarnation.
            message: The bytes to pass to the peer's `Transport.hear`.
        """

    def dropped(self, why: str) -> None:
        """Report that the plugin refused a connection or a frame.

        Args:
            why: The reason. `Node.dropped` counts by this text, so use a few fixed phrases.
        """


class Transport(ABC):
    """The base class of data-plane plugins, which move the bytes of blocks between nodes.

    A subclass sets `name`, and implements at least `start`, `grant`, `write` and `close`. Pass an instance to
    `Node(transport=...)`, or register the class under the entry point group `kvratchet.transports` and pass its name.
    An instance serves one node. Override `__str__` to tell `kvratchet doctor` what the plugin chose to use.

    The node holds its lock during every call except `start`, `register` and `close`, so only those may block. An
    exception from `revoke`, `fence` or `cancel` goes to the room's log. It is no proof that writes have stopped, and
    nor is one from `close`, so the blocks stay held.
    """

    name: str
    """The transport's name. The two nodes of a room must use transports of the same name."""
    fences: Fences = False
    """How the plugin ensures that nothing more lands in a failed room's blocks. A false claim corrupts KV caches.

    - False, the default: it cannot. The node holds the blocks until their writers have drained or are declared dead.
    - True: it answers each `revoke` with `Listener.fenced`, without help from the peer. The node waits only for that.
    - "peer": it answers each `fence` with `Listener.fenced`, without help from the writers, and lets their other rooms
      finish. The node waits `Timeouts.drain` for the writers to drain, and then calls `fence`.
    """

    is_taken = False
    """Internal: whether a node has started this instance."""
    awaits_kernels = False
    """Internal: whether the plugin delays incoming bytes until queued GPU work has finished with their blocks.

    If not, the node delays its call of `grant` until then.
    """

    @abstractmethod
    def start(self, site: Site, listener: Listener) -> None:
        """Start the plugin. This is the node's first call, and it may block.

        Args:
            site: Where to listen, and the key with which to authenticate peers.
            listener: The callbacks by which to report to the node.

        Raises:
            UnavailableError: The transport cannot work here. The message should say what to install or set. The plugin
                must leave nothing open, since `close` is not called.
        """

    def register(self, memory: Memory) -> None:  # noqa: B027
        """Prepare a pool before any grant or write uses it, for example by pinning it. This may block.

        Args:
            memory: The pool. `Memory.regions` lists the addresses and lengths to pin.

        Raises:
            UnavailableError: The transport cannot use this pool.
        """

    def unregister(self, memory: Memory) -> None:  # noqa: B027
        """Release a pool, once no room holds any of its blocks.

        The last `revoke` of a grant on the pool may still follow. Pools that remain at `close` get no such call.

        Args:
            memory: The pool, as given to `register`.
        """

    @abstractmethod
    def grant(self, ticket: int, targets: Sequence[Target]) -> bytes:
        """Allow writes into a receiving room's blocks.

        Args:
            ticket: The receiving room's ticket, which names the grant in `revoke` and `fence`.
            targets: The blocks to fill, as one `(memory, blocks)` pair for each pool.

        Returns:
            Bytes that reach the sender's plugin as `WriteOrder.grant`, over the control channel.
        """

    def revoke(self, ticket: int) -> None:  # noqa: B027
        """End a grant, after its room has succeeded or failed.

        It may be called twice, or for a ticket that has no grant. If `fences` is True, answer every call with
        `Listener.fenced`.

        Args:
            ticket: The receiving room's ticket.
        """

    def fence(self, ticket: int, writers: Sequence[str]) -> None:
        """End a grant, cut its writers off from the blocks, and then call `Listener.fenced`.

        It is called only if `fences` is "peer", and may be called twice for one ticket.

        Args:
            ticket: The receiving room's ticket.
            writers: The ids of the peers that may still be writing.
        """
        raise NotImplementedError(f"transport {self.name!r} cannot fence a peer")

    @abstractmethod
    def write(self, order: WriteOrder) -> bool | None:
        """Start a write, and later report its end with `Listener.landed` or `Listener.failed`.

        An exception counts as a failure that is in doubt.

        Args:
            order: What to write, and where.

        Returns:
            Optionally True, if all the bytes have left already. A room of one such write then saves a message.
        """

    def idle_s(self, peer: str, ticket: int) -> float:
        """Return how long a sending room's writes to a peer have made no progress.

        The room's `progress` deadline counts only this time.

        Args:
            peer: The receiver, as in `WriteOrder.peer`.
            ticket: The sending room's ticket.

        Returns:
            The seconds since a byte of that room, or of a write queued ahead of it, reached the peer. Infinity, the
            default, means that the plugin does not know, and the deadline then counts a write's whole time.
        """
        return math.inf

    def cancel(self, ticket: int) -> None:  # noqa: B027
        """End a sending room's writes as early as is safe. Each must still be reported to the listener.

        Args:
            ticket: The sending room's ticket.
        """

    def hear(self, peer: str, message: bytes) -> None:  # noqa: B027
        """Handle a message from a peer's plugin. An exception drops the message.

        Args:
            peer: The id of the peer's incarnation.
            message: The bytes that the peer's plugin gave to `Listener.tell`.
        """

    @abstractmethod
    def close(self) -> None:
        """Stop the plugin, and release the pools that are still registered. This is the last call, and it may block.

        Unless `fences` is False, the plugin must never read or write a pool after this returns.
        """

    def __str__(self) -> str:
        """Describe what the started plugin chose to use, such as a device, for `kvratchet doctor`."""
        return self.name


def installed_transports() -> list[str]:
    return sorted(entry_points(group=ENTRY_POINT_GROUP).names)


def load_transport(name: str) -> Transport:
    """Create an instance of the installed transport of that name, or raise `ValueError` if there is none."""
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        raise ValueError(f"no transport named {name!r} is installed; there is {', '.join(installed_transports())}")
    return installed[name].load()()


def check_transport(plugin: Any) -> None:
    """Raise `TypeError` or `ValueError` unless `plugin` is a valid transport that no node uses yet."""
    if not isinstance(plugin, Transport):
        raise TypeError(f"transport is a name, or an instance of a subclass of Transport, not {plugin!r}")
    if not isinstance(getattr(plugin, "name", None), str):
        raise TypeError(f"{type(plugin).__name__} needs a name, by which two nodes see that they have the same")
    if plugin.is_taken:
        raise ValueError(f"this {type(plugin).__name__} has been given to a node; make one for each")
    check_fences(plugin.fences)


def check_fences(fences: Any) -> Fences:
    """Return `fences` if it is a valid value for `Transport.fences`, and raise `ValueError` otherwise."""
    if not (isinstance(fences, bool) or fences == "peer"):
        raise ValueError(f'fences is True, False or "peer", not {fences!r}')
    return fences
