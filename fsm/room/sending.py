"""What the sending side of a room remembers, and how each event changes that."""

from msgspec.structs import replace

from ...events.event import Event, Failure, Value
from ...events.peers import name_of
from ..table import FAILED, Data, Expired
from .protocol import (
    BOOTSTRAPPED,
    BOOTSTRAPPING,
    TRANSFERRING,
    WAITING_FOR_INPUT,
    Abort,
    AbortHeard,
    Closed,
    Join,
    Layout,
    Received,
    Terms,
    Write,
)

PARKED, BETWEEN_CHUNKS, SENT = "parked", "between_chunks", "sent"

FromReceiver = Join | Received | Abort | AbortHeard


class OpenSender(Event):
    ticket: int
    terms: Terms
    drain_s: float


class Chunk(Event):
    blocks: tuple[int, ...]
    last: bool = True
    metadata: bytes | None = None


class Written(Event):
    number: int


class WriteFailed(Event):
    number: int
    failure: Failure
    in_doubt: bool = True
    """Some of its bytes may land yet."""


class Seat(Value):
    """One receiving rank."""

    join: Join
    ended: bool = False
    """It has told us its outcome, or knows of our failure."""
    in_doubt: bool = False
    """A write to it failed, so we can never tell it that we have drained."""


class Sender(Data):
    ticket: int = 0
    """Zero until the owner opens the room."""
    terms: Terms = Terms()
    seats: tuple[Seat, ...] = ()
    turned_away: tuple[tuple[str, int], ...] = ()
    """Peers and tickets under which this room will never write."""
    blocks: tuple[int, ...] = ()
    last: bool = False
    metadata: bytes | None = None
    blocks_issued: int = 0
    writes_issued: int = 0
    writes: tuple[Write, ...] = ()
    """Those outstanding."""
    problem: Failure | None = None
    closed: bool = False

    def opened(self, event: OpenSender) -> "Sender":
        return self.opened_failed(event)._checked()

    def opened_failed(self, event: OpenSender) -> "Sender":
        return replace(self, ticket=event.ticket, terms=event.terms)

    def joined(self, event: Join) -> "Sender":
        others = [seat for seat in self.seats if seat.join.rank != event.rank]
        return replace(self, seats=(*others, Seat(event)))._checked()

    def with_chunk(self, event: Chunk) -> "Sender":
        metadata = self.metadata if event.metadata is None else event.metadata
        return replace(self, blocks=self.blocks + event.blocks, last=event.last, metadata=metadata)._issued()

    def written(self, event: Written | WriteFailed) -> "Sender":
        return replace(self, writes=tuple([write for write in self.writes if write.number != event.number]))

    def write_failed(self, event: WriteFailed) -> "Sender":
        doubted = [write.peer for write in self.writes if write.number == event.number and event.in_doubt]
        seats = tuple(replace(s, in_doubt=True) if s.join.sender in doubted else s for s in self.seats)
        return replace(self.written(event), seats=seats)

    def heard_end(self, event: Received | Abort | AbortHeard) -> "Sender":
        ended = self.seat_of(event)
        return replace(self, seats=tuple([replace(s, ended=True) if s is ended else s for s in self.seats]))

    def turning_away(self, event: Join | Abort) -> "Sender":
        return replace(self, turned_away=tuple(sorted({*self.turned_away, (event.sender, event.ticket)})))

    def given_up_telling(self, _: Expired) -> "Sender":
        return replace(self, seats=tuple(replace(seat, ended=True) for seat in self.seats))

    def closed_by_owner(self, _: Closed) -> "Sender":
        return replace(self, closed=True)

    def seat_of(self, event: FromReceiver) -> Seat | None:
        for seat in self.seats:
            if seat.join.ticket == event.ticket and seat.join.sender == event.sender:
                return seat
        return None

    def is_seated(self, event: FromReceiver) -> bool:
        return self.seat_of(event) is not None

    def has_vacancy_for(self, event: Join | Abort) -> bool:
        """The first receiver to come decides the group: its name, and which ranks are to follow."""
        if not self.seats:
            return True
        first = self.seats[0].join
        return (
            event.rank in first.ranks
            and name_of(event.sender) == name_of(first.sender)
            and all(seat.join.rank != event.rank for seat in self.seats)
        )

    def learns_from(self, event: Join) -> bool:
        seat = self.seat_of(event)
        if seat is None:
            return self.has_vacancy_for(event)
        return seat.join.destination is None and event.destination is not None

    def is_unopened(self, _: Event) -> bool:
        return not self.ticket

    def has_ended_input(self, _: Chunk) -> bool:
        return self.last

    def awaits(self, event: Written | WriteFailed) -> bool:
        return any(write.number == event.number for write in self.writes)

    def wanted(self) -> range | None:
        """The request's blocks that any receiver wants, once every receiver has said."""
        destinations = [seat.join.destination for seat in self.seats if seat.join.destination is not None]
        if not destinations or len(destinations) < len(self.seats[0].join.ranks):
            return None
        return range(min([d.start for d in destinations]), max([d.start + d.count for d in destinations]))

    def phase(self) -> str:
        if self.problem is not None:
            return FAILED
        if self.writes:
            return TRANSFERRING
        if not self.ticket:
            return PARKED
        if not self.seats or len(self.seats) < len(self.seats[0].join.ranks):
            return BOOTSTRAPPING
        for seat in self.seats:
            if seat.join.destination is None:
                return BOOTSTRAPPED
        if self.last:
            return SENT
        return BETWEEN_CHUNKS if self.writes_issued else WAITING_FOR_INPUT

    def _checked(self) -> "Sender":
        if self.ticket:
            for seat in self.seats:
                if problem := _mismatch(self.terms, seat.join):
                    return replace(self, problem=problem)
        return self._issued()

    def _issued(self) -> "Sender":
        """Turns the blocks sent so far into writes, once every destination is known."""
        if not (self.blocks or self.last) or (wanted := self.wanted()) is None:
            return self
        if self.last and len(self.blocks) < wanted.stop:
            message = f"the receiver wants the first {wanted.stop} blocks, and only {len(self.blocks)} were sent"
            return replace(self, problem=Failure("too_few_blocks", message))
        writes, number = list(self.writes), self.writes_issued
        for seat in self.seats:
            to = seat.join.destination
            assert to is not None
            first = max(self.blocks_issued, to.start)
            if blocks := self.blocks[first : to.start + to.count]:
                number += 1
                writes.append(Write(self.ticket, number, seat.join.sender, to.grant, first - to.start, blocks))
        return replace(self, writes=tuple(writes), writes_issued=number, blocks_issued=len(self.blocks))


def _mismatch(ours: Terms, join: Join) -> Failure | None:
    theirs = join.terms
    if ours.request != theirs.request and None not in (ours.request, theirs.request):
        message = f"the sender opened it for request {ours.request!r}, the receiver for {theirs.request!r}"
        return Failure("request_mismatch", message, join.sender)
    if ours.layout != theirs.layout:
        pairs = ((f, getattr(ours.layout, f), getattr(theirs.layout, f)) for f in Layout.__struct_fields__)
        message = "; ".join(f"{f} is {a!r} on the sender and {b!r} on the receiver" for f, a, b in pairs if a != b)
        return Failure("layout_mismatch", message, join.sender)
    return None
