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

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._senders = engine.population(SENDER)
        self._floors: dict[str, int] = {}
        self._highest_in_doubt: dict[str, int] = {}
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
        if message.ticket > self._highest_in_doubt.get(message.sender, 0):
            yield Send(message.sender, HOLD, hold_key(key, message.ticket), Drained())

    def _raise_floors(self, room: Entity[Sender]) -> None:
        for peer, ticket in room.data.turned_away:
            _raise(self._floors, peer, ticket)
        for seat in room.data.seats:
            _raise(self._floors, seat.join.sender, seat.join.ticket)
            if seat.in_doubt:
                _raise(self._highest_in_doubt, seat.join.sender, seat.join.ticket)

    def _check_deaths(self, check: CheckDeaths) -> Iterator[Effect]:
        for writer in check.writers:
            peer = self._engine.get(PEER, writer)
            if peer is not None and peer.state == DEAD:
                yield Submit(HOLD, check.hold, PeerDied(writer))


def _raise(marks: dict[str, int], peer: str, ticket: int) -> None:
    if ticket > marks.get(peer, 0):
        marks[peer] = ticket
