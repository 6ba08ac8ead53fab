"""What rooms need to know beyond their own entity: stale tickets, dead writers, and too many parked rooms."""

from collections import Counter, OrderedDict
from collections.abc import Iterator

from ...events.event import Failure, Message
from ...events.peers import node_name_of
from ...events.record import Cause
from ..effects import Send, Submit
from ..engine import Engine, PendingEffect
from ..peer.machine import DEAD, PEER, PeerDied
from ..table import Effect, Entity
from .hold import HOLD, CheckDeaths
from .protocol import Abort, AbortHeard, Drained, Join, hold_key
from .sender import SENDER
from .sender_data import PARKED, SenderData

MAX_PARKED_ROOMS = 50_000
"""For each receiving node."""
MAX_TICKETS_IN_DOUBT = 50_000

_CROWDED = Failure("too_many_rooms", f"{MAX_PARKED_ROOMS:,} rooms already wait for the sender to open them")
_STALE = Failure("stale", "the sender has finished with this ticket and no longer remembers the room")


class JoinFilter:
    """Keeps a floor per receiver, so that safety does not depend on tombstones.

    A receiver may have reused its blocks since it sent a Join. While the room's tombstone stands, that
    answers the late copy. Evicting the tombstone raises the floor, which answers it from then on.
    """

    def __init__(self, engine: Engine, *, drains: bool) -> None:
        self._engine = engine
        self._senders = engine.store(SENDER)
        self._floors: dict[str, int] = {}
        self._drains = drains
        self._in_doubt: OrderedDict[tuple[str, int], None] = OrderedDict()
        """Peers and tickets that we can never call drained. Where receivers copy, nobody needs to hear that of any."""
        self._doubt_floors: dict[str, int] = {}
        """By peer, the highest ticket in doubt that was forgotten. No ticket up to it is called drained."""
        self._parked: Counter[str] = Counter()
        engine.watch(SENDER, self._count_parked)
        self._senders.on_evict = self._raise_floors
        engine.add_resolver(CheckDeaths, self._check_deaths)

    def admits(self, key: str, message: Message, now: float, cause: Cause | None) -> bool:
        """Whether the sender machine may have this message. If not, it is recorded and answered here."""
        if not isinstance(message, (Join, Abort)):
            return True
        self._senders.evict(now)  # first, or the step could evict the very tombstone that vouched for the message
        if self._is_stale(key, message):
            why = _STALE
        elif self._is_one_too_many(key, message):
            why = _CROWDED
        else:
            return True
        self._engine.refuse(SENDER.name, key, message, why.message, now, cause)
        answers = self._answer(key, message, why)
        self._engine.effects.extend(PendingEffect(send, SENDER.name, key, self._engine.seq) for send in answers)
        return False

    def _is_one_too_many(self, key: str, message: Join | Abort) -> bool:
        crowded = bool(self._parked) and self._parked[node_name_of(message.sender)] >= MAX_PARKED_ROOMS
        return crowded and isinstance(message, Join) and self._senders.get(key) is None

    def _count_parked(self, before: Entity[SenderData], after: Entity[SenderData]) -> None:
        if (before.state == PARKED) != (after.state == PARKED):
            name = node_name_of(after.data.seats[0].join.sender)
            self._parked[name] += 1 if after.state == PARKED else -1
            if not self._parked[name]:
                del self._parked[name]

    def _is_stale(self, key: str, message: Join | Abort) -> bool:
        if message.ticket > self._floors.get(message.sender, 0):
            return False
        room = self._senders.get(key)
        return room is None or not room.data.is_seated(message)

    def _answer(self, key: str, message: Join | Abort, why: Failure) -> Iterator[Send]:
        if isinstance(message, Join):
            yield Send(message.sender, "receiver", key, Abort(message.ticket, why))
            return
        yield Send(message.sender, "receiver", key, AbortHeard(message.ticket))
        if self._drains and not self._may_be_in_doubt(message.sender, message.ticket):
            yield Send(message.sender, HOLD, hold_key(key, message.ticket), Drained())

    def _may_be_in_doubt(self, peer: str, ticket: int) -> bool:
        return (peer, ticket) in self._in_doubt or ticket <= self._doubt_floors.get(peer, 0)

    def _raise_floors(self, room: Entity[SenderData]) -> None:
        seats = [(seat.join.sender, seat.join.ticket, seat.in_doubt) for seat in room.data.seats]
        for peer, ticket, in_doubt in (*seats, *((*turned_away, False) for turned_away in room.data.turned_away)):
            self._floors[peer] = max(ticket, self._floors.get(peer, 0))
            if in_doubt and self._drains:
                self._in_doubt[peer, ticket] = None
        while len(self._in_doubt) > MAX_TICKETS_IN_DOUBT:
            (peer, ticket), _ = self._in_doubt.popitem(last=False)
            self._doubt_floors[peer] = max(ticket, self._doubt_floors.get(peer, 0))

    def _check_deaths(self, check: CheckDeaths) -> Iterator[Effect]:
        for writer in check.writers:
            peer = self._engine.get(PEER, writer)
            if peer is not None and peer.state == DEAD:
                yield Submit(HOLD, check.hold, PeerDied(writer))
