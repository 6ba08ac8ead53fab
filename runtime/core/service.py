"""The interface by which a protocol plugs into a node."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ...events.codec import Envelope
from ...events.event import Message
from ...events.record import Cause
from ...fsm import Effect, Entity, Machine
from ...fsm.engine import PendingEffect

EffectHandler = Callable[[Any, PendingEffect], object]
"""Carries out an effect. If it raises, the entity that asked for the effect fails."""
MessageHandler = Callable[[Any, Envelope, float], object]
"""Takes an unlogged message, its envelope and the time."""
MessageFilter = Callable[[str, Message, float, Cause | None], bool]
"""Takes an entity's key, a message for it, the time and the message's cause. Returns whether to deliver it."""


class Service:
    """One protocol's part of a node: its machines, and the code that joins them to the outside world.

    A subclass sets the tables below, and overrides the methods that it needs. A node makes each class that
    `runtime/services.py` lists as `kind(host, options)`, and then reads its tables once. The core's own services take
    other arguments. Handlers, filters and methods run under the node's lock and must not wait, unless a method says
    otherwise.
    """

    machines: tuple[Machine[Any], ...] = ()
    """The machines of the protocol. This is read from the class, before the service is made."""
    effect_handlers: Mapping[type[Effect], EffectHandler] = {}
    """The handler for each type of effect that the machines emit, other than `Submit` and `Send`."""
    message_handlers: Mapping[type[Message], MessageHandler] = {}
    """The handler for each type of message that goes to the node, and not to an entity. These are not logged."""
    message_filters: Mapping[Machine[Any], MessageFilter] = {}
    """By machine, a check that each message from a peer must pass before it reaches an entity."""
    pending_addresses: Mapping[Machine[Any], Callable[[Entity[Any]], Iterable[str]]] = {}
    """Some entities send to an address or a name before they know the peer there. For each such machine, this has a
    function that returns the addresses and names that an entity has not heard from yet. If one of those refuses our
    connection, the entity gets `PeerGone`. When any name moves, the machine's entities re-send at once."""

    def __init__(self) -> None:
        self.open_handles: dict[object, Callable[[], None]] = {}
        """The handles that users have open, each with the function that ends it when the node closes."""

    def start(self) -> None:
        """Prepare for the node's first step. The log has been replayed, and a standby has just taken over."""

    def heartbeat(self) -> None:
        """Do periodic work. A node has heartbeats while an entity watches a peer, or if `Liveness.always_beats`."""

    def step_down(self) -> None:
        """React to another node having taken over the log. On a durable node, `abort` follows."""

    def is_in_use(self) -> bool:
        """Return whether the service still has work. If so, a node that its owner has dropped stays open."""
        return bool(self.open_handles)

    # A node closes in these five stages. In each, the service that was added last comes first.

    def finish(self, timeout: float) -> None:
        """Wait, without the lock, for work that should not be cut off. The node still takes new work."""

    def abort(self) -> None:
        """End everything that is unfinished."""
        for end in list(self.open_handles.values()):
            end()

    def drain(self, timeout: float) -> None:
        """Wait, without the lock, for what `abort` has set in motion. Messages still come and go."""

    def stop(self) -> None:
        """Stop the service's own threads, without the lock. The node still takes steps."""

    def close(self) -> None:
        """Release what is left, without the lock. The node takes no more steps, and its log is closed."""
