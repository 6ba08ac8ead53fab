"""What rooms need to know beyond their own entity: which tickets are stale, and which writers are dead."""

from collections.abc import Iterator

from ...events.event import Failure, Message
from ...events.record import Cause
from ..effects import Effect, Send, Submit
from ..engine import Engine
from ..peer.machine import DEAD, PEER, PeerDied
from ..table import Entity
from .hold import HOLD, CheckDeaths
from .protocol import Abort, AbortHeard, Drained, Join, hold_key
from .sender import SENDER
from .sending import Sender

_STALE = Failure("stale", "the sender has finished with this ticket and no longer remembers the room")


class TicketGate:
    """Keeps a floor per receiver, so that safety does not depend on tombstones.

    A receiver may have reused its blocks since it sent a Join. While the room's tombstone stands, that
    answers the late copy. Evicting the tombstone raises the floor, which answers it from then on.
    """

    def __init__(self, engine: Engine, *, fences: bool) -> None:
        self._engine = engine
        self._senders = engine.population(SENDER)
        self._floors: dict[str, int] = {}
        self._fences = fences
        self._in_doubt: set[tuple[str, int]] = set()
        """Peers and tickets that we can never call drained. With a fence, nobody needs to hear that of any."""
        self._senders.on_evict = self._raise_floors
        engine.advise(CheckDeaths, self._check_deaths)

    def admits(self, key: str, message: Message, now: float, cause: Cause | None) -> bool:
        """Whether the sender machine may have this message. If not, it is recorded and answered here."""
        if not isinstance(message, (Join, Abort)):
            return True
        self._senders.evict(now)  # first, or the step could evict the very tombstone that vouched for the message
        if not self._is_stale(key, message):
            return True
        self._engine.refuse(SENDER.name, key, message, "its ticket is below the floor", now, cause)
        self._engine.effects.extend((send, SENDER.name, key, self._engine.seq) for send in self._answer(key, message))
        return False

    def _is_stale(self, key: str, message: Join | Abort) -> bool:
        if message.ticket > self._floors.get(message.sender, 0):
            return False
        room = self._senders.get(key)
        return room is None or not room.data.is_seated(message)

    def _answer(self, key: str, message: Join | Abort) -> Iterator[Send]:
        if isinstance(message, Join):
            yield Send(message.sender, "receiver", key, Abort(message.ticket, _STALE))
            return
        yield Send(message.sender, "receiver", key, AbortHeard(message.ticket))
        if not self._fences and (message.sender, message.ticket) not in self._in_doubt:
            yield Send(message.sender, HOLD, hold_key(key, message.ticket), Drained())

    def _raise_floors(self, room: Entity[Sender]) -> None:
        seats = [(seat.join.sender, seat.join.ticket, seat.in_doubt) for seat in room.data.seats]
        for peer, ticket, in_doubt in (*seats, *((*turned_away, False) for turned_away in room.data.turned_away)):
            self._floors[peer] = max(ticket, self._floors.get(peer, 0))
            if in_doubt and not self._fences:
                self._in_doubt.add((peer, ticket))

    def _check_deaths(self, check: CheckDeaths) -> Iterator[Effect]:
        for writer in check.writers:
            peer = self._engine.get(PEER, writer)
            if peer is not None and peer.state == DEAD:
                yield Submit(HOLD, check.hold, PeerDied(writer))
