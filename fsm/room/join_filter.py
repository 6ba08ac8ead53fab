"""Decisions about rooms that need more than one entity: stale tickets, too many parked rooms, and dead writers."""

from collections import Counter, OrderedDict
from collections.abc import Iterator

from ...events.event import Failure, Message
from ...events.peers import node_name_of
from ...events.record import Cause
from .. import Effect, Entity, Send, Submit
from ..engine import Engine, PendingEffect
from ..peer.machine import DEAD, PEER, PeerDied
from .hold import HOLD, CheckDeaths
from .protocol import Abort, AbortHeard, Drained, Join, hold_key
from .sender import SENDER
from .sender_data import PARKED, SenderData

MAX_PARKED_ROOMS = 50_000
"""The most rooms that one receiving node may have parked on this node."""
MAX_TICKETS_IN_DOUBT = 50_000
"""The most tickets of forgotten rooms for which this node remembers that a failed write may still land."""

_TOO_MANY_ROOMS = Failure("too_many_rooms", f"{MAX_PARKED_ROOMS:,} rooms already wait for the sender to open them")
_STALE = Failure("stale", "the room ended on the sender so long ago that the sender has forgotten it")


class JoinFilter:
    """Refuses a `Join` or an `Abort` that must not reach the sender machine, and answers it instead.

    A receiver may have reused its blocks since it sent a `Join`, so a late copy must not start a write. While the
    room's tombstone exists, the tombstone refuses that copy. When the tombstone is evicted, the filter records the
    highest ticket of each of the room's receivers, and from then on refuses any unknown ticket up to that one.

    The filter also limits parked rooms, and resolves the holds' `CheckDeaths`.

    Args:
        engine: The engine that runs the sender machine.
        drains: Whether receivers wait for `Drained`. False if the transport copies the bytes in on the receiver.
    """

    def __init__(self, engine: Engine, *, drains: bool) -> None:
        self._engine = engine
        self._senders = engine.store(SENDER)
        self._highest_evicted_ticket: dict[str, int] = {}
        """For each receiving peer, its highest ticket in any evicted room."""
        self._drains = drains
        self._in_doubt: OrderedDict[tuple[str, int], None] = OrderedDict()
        """The peers and tickets of evicted rooms whose failed writes may still land. These never get `Drained`."""
        self._highest_dropped_in_doubt: dict[str, int] = {}
        """For each peer, its highest ticket that was dropped from `_in_doubt`. None up to it gets `Drained`."""
        self._parked: Counter[str] = Counter()
        """For each receiving node's name, how many of its rooms are parked here."""
        engine.watch(SENDER, self._count_parked)
        self._senders.on_evict = self._record_eviction
        engine.add_resolver(CheckDeaths, self._check_deaths)

    def admits(self, key: str, message: Message, now: float, cause: Cause | None) -> bool:
        """Return whether the message may go to the sender machine. If not, log the refusal and answer the message."""
        if not isinstance(message, (Join, Abort)):
            return True
        # Evict first. Otherwise the step could evict the tombstone that the check below relied on.
        self._senders.evict(now)
        if self._is_stale(key, message):
            failure = _STALE
        elif self._exceeds_parked_limit(key, message):
            failure = _TOO_MANY_ROOMS
        else:
            return True
        self._engine.refuse(SENDER.name, key, message, failure.message, now, cause)
        answers = self._answer(key, message, failure)
        self._engine.effects.extend(PendingEffect(send, SENDER.name, key, self._engine.seq) for send in answers)
        return False

    def _exceeds_parked_limit(self, key: str, message: Join | Abort) -> bool:
        at_limit = bool(self._parked) and self._parked[node_name_of(message.sender)] >= MAX_PARKED_ROOMS
        return at_limit and isinstance(message, Join) and self._senders.get(key) is None

    def _count_parked(self, before: Entity[SenderData], after: Entity[SenderData]) -> None:
        if (before.state == PARKED) != (after.state == PARKED):
            name = node_name_of(after.data.seats[0].join.sender)
            self._parked[name] += 1 if after.state == PARKED else -1
            if not self._parked[name]:
                del self._parked[name]

    def _is_stale(self, key: str, message: Join | Abort) -> bool:
        """Return whether the ticket may belong to an evicted room, and no remembered room knows it."""
        if message.ticket > self._highest_evicted_ticket.get(message.sender, 0):
            return False
        room = self._senders.get(key)
        return room is None or not room.data.has_joined(message)

    def _answer(self, key: str, message: Join | Abort, failure: Failure) -> Iterator[Send]:
        if isinstance(message, Join):
            yield Send(message.sender, "receiver", key, Abort(message.ticket, failure))
            return
        yield Send(message.sender, "receiver", key, AbortHeard(message.ticket))
        if self._drains and not self._may_be_in_doubt(message.sender, message.ticket):
            yield Send(message.sender, HOLD, hold_key(key, message.ticket), Drained())

    def _may_be_in_doubt(self, peer: str, ticket: int) -> bool:
        return (peer, ticket) in self._in_doubt or ticket <= self._highest_dropped_in_doubt.get(peer, 0)

    def _record_eviction(self, room: Entity[SenderData]) -> None:
        """Keep what is needed to answer an evicted room's receivers: their tickets, and which are in doubt."""
        tickets = [(joined.join.sender, joined.join.ticket, joined.in_doubt) for joined in room.data.seats]
        for peer, ticket, in_doubt in (*tickets, *((*refused, False) for refused in room.data.turned_away)):
            self._highest_evicted_ticket[peer] = max(ticket, self._highest_evicted_ticket.get(peer, 0))
            if in_doubt and self._drains:
                self._in_doubt[peer, ticket] = None
        while len(self._in_doubt) > MAX_TICKETS_IN_DOUBT:
            (peer, ticket), _ = self._in_doubt.popitem(last=False)
            self._highest_dropped_in_doubt[peer] = max(ticket, self._highest_dropped_in_doubt.get(peer, 0))

    def _check_deaths(self, check: CheckDeaths) -> Iterator[Effect]:
        for writer in check.writers:
            peer = self._engine.get(PEER, writer)
            if peer is not None and peer.state == DEAD:
                yield Submit(HOLD, check.hold, PeerDied(writer))
