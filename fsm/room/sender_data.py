"""What the sending side of a room remembers, and how each event changes that."""

from bisect import bisect_left
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from ...events.event import Event, Failure, Value
from ...events.peers import node_name_of
from ..peer.machine import PeerGone
from ..table import FAILED, Data, Expired
from .matching import miscount, mismatch
from .pages import Pages, extended, without
from .protocol import (
    BOOTSTRAPPED,
    BOOTSTRAPPING,
    TRANSFERRING,
    WAITING_FOR_INPUT,
    Abort,
    AbortHeard,
    Closed,
    Destination,
    Join,
    Received,
    RoomConfig,
    Write,
)
from .sharding import Share, share_of, windows

PARKED, BETWEEN_CHUNKS, SENT = "parked", "between_chunks", "sent"

FromReceiver = Join | Received | Abort | AbortHeard

_number = attrgetter("number")


class OpenSender(Event):
    ticket: int
    terms: RoomConfig
    drain_s: float
    aliases: tuple[str, ...] = ()


class Declined(Event):
    """The owner will never open the room."""

    failure: Failure


class Chunk(Event):
    _skip_validation = True

    blocks: tuple[tuple[int, ...], ...]
    """For each pool, the request's next blocks."""
    last: bool = True
    metadata: bytes | None = None
    layers: tuple[int, ...] | None = None
    """Only of these, in rising order. Each layer has its own place in the request."""
    rows: tuple[tuple[int, ...], ...] | None = None
    """For each pool, the length of each row range, if its blocks were given so."""


class Written(Event):
    _skip_validation = True

    number: int


class WriteFailed(Event):
    number: int
    failure: Failure
    in_doubt: bool = True
    """Some of its bytes may land yet."""


class JoinedRank(Value):
    """One receiving rank."""

    join: Join
    ended: bool = False
    """It has told us its outcome, or knows of our failure."""
    in_doubt: bool = False
    """A write to it failed, so we can never tell it that we have drained."""


class Piece(NamedTuple):
    """A chunk's blocks of one pool and one run of layers."""

    chunk: int
    pool: int
    position: int
    blocks: tuple[int, ...]
    layers: tuple[int, int]


class SenderData(Data):
    ticket: int = 0
    """Zero until the owner opens the room."""
    terms: RoomConfig = RoomConfig()
    seats: tuple[JoinedRank, ...] = ()
    turned_away: tuple[tuple[str, int], ...] = ()
    """Peers and tickets under which this room will never write."""
    chunks: int = 0
    sent: tuple[tuple[int, ...], ...] = ()
    """For each pool and layer, how many of the request's blocks the owner has given."""
    rows: tuple[tuple[int, ...], ...] = ()
    last: bool = False
    metadata: bytes | None = None
    unissued: tuple[Piece, ...] = ()
    """The first page of the pieces that wait for the destinations."""
    writes_issued: int = 0
    writes: tuple[Write, ...] = ()
    """The first page of the outstanding writes, in order of their numbers."""
    problem: Failure | None = None
    closed: bool = False
    more_unissued: Pages[Piece] = ()
    more_writes: Pages[Write] = ()

    def opened(self, event: OpenSender) -> "SenderData":
        return self.opened_failed(event)._checked()

    def opened_failed(self, event: OpenSender) -> "SenderData":
        sent = tuple([(0,) * len(layout.held_layers()) for layout in event.terms.layouts])
        return replace(self, ticket=event.ticket, terms=event.terms, sent=sent, rows=((),) * len(sent))

    def joined(self, event: Join) -> "SenderData":
        lower = [seat for seat in self.seats if seat.join.rank < event.rank]
        higher = [seat for seat in self.seats if seat.join.rank > event.rank]
        return replace(self, seats=(*lower, JoinedRank(event), *higher))._checked()

    def with_chunk(self, event: Chunk) -> "SenderData":
        chunk, sent, rows, pieces = self.chunks + 1, list(self.sent), list(self.rows), list[Piece]()
        for pool, blocks in enumerate(event.blocks):
            runs = [(0, len(sent[pool]))] if event.layers is None else _runs(event.layers)
            for first, end in runs if blocks else ():
                counts = sent[pool]
                pieces.append(Piece(chunk, pool, counts[first], blocks, (first, end)))
                sent[pool] = counts[:first] + (counts[first] + len(blocks),) * (end - first) + counts[end:]
            if event.rows and runs[0][0] == 0:
                rows[pool] += event.rows[pool]
        metadata = self.metadata if event.metadata is None else event.metadata
        unissued = extended((self.unissued, *self.more_unissued), pieces)
        return replace(
            self, chunks=chunk, sent=tuple(sent), rows=tuple(rows), unissued=unissued[0], more_unissued=unissued[1:],
            last=event.last, metadata=metadata,
        )._issued()  # fmt: skip

    def written(self, event: Written | WriteFailed) -> "SenderData":
        if (place := self._place_of_write(event.number)) is None:
            return self
        pages = without(self._write_pages(), *place)
        return replace(self, writes=pages[0], more_writes=pages[1:])

    def write_failed(self, event: WriteFailed) -> "SenderData":
        place = self._place_of_write(event.number)
        doubted = self._write_pages()[place[0]][place[1]].peer if place and event.in_doubt else None
        seats = tuple(replace(s, in_doubt=True) if s.join.sender == doubted else s for s in self.seats)
        return replace(self.written(event), seats=seats)

    def heard_end(self, event: Received | Abort | AbortHeard) -> "SenderData":
        ended = self.seat_of(event)
        return replace(self, seats=tuple([replace(s, ended=True) if s is ended else s for s in self.seats]))

    def turning_away(self, event: Join | Abort) -> "SenderData":
        return replace(self, turned_away=tuple(sorted({*self.turned_away, (event.sender, event.ticket)})))

    def given_up_telling(self, _: Expired) -> "SenderData":
        return replace(self, seats=tuple(replace(seat, ended=True) for seat in self.seats))

    def given_up_on(self, event: PeerGone) -> "SenderData":
        gone = event.failure.peer
        return replace(self, seats=tuple(replace(s, ended=True) if s.join.sender == gone else s for s in self.seats))

    def closed_by_owner(self, _: Closed) -> "SenderData":
        return replace(self, closed=True)

    def seat_of(self, event: FromReceiver) -> JoinedRank | None:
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
            and node_name_of(event.sender) == node_name_of(first.sender)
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
        return self._place_of_write(event.number) is not None

    def all_writes(self) -> list[Write]:
        return [write for page in self._write_pages() for write in page]

    def writes_of_last_chunk(self) -> list[Write]:
        found: list[Write] = []
        for page in reversed(self._write_pages()):
            for write in reversed(page):
                if write.chunk != self.chunks:
                    return found[::-1]
                found.append(write)
        return found[::-1]

    def is_out_of_step(self, event: Chunk) -> bool:
        """A chunk goes to one position in the request, so all its layers must have come equally far."""
        if event.layers is None:
            return any(blocks and min(sent) != max(sent) for blocks, sent in zip(event.blocks, self.sent, strict=True))
        pools = zip(event.blocks, self.sent, strict=True)
        return any(blocks and len({sent[layer] for layer in event.layers}) > 1 for blocks, sent in pools)

    def destinations(self) -> list[Destination] | None:
        """Each seat's, once every receiver has said."""
        destinations = [seat.join.destination for seat in self.seats if seat.join.destination is not None]
        return destinations if destinations and len(destinations) >= len(self.seats[0].join.ranks) else None

    def wanted(self) -> list[range] | None:
        """For each pool, the request's blocks that any receiver wants."""
        destinations = self.destinations()
        if destinations is None or self.problem is not None:
            return None
        by_pool = zip(*[destination.wants for destination in destinations], strict=False)
        return [range(min([w.start for w in wants]), max([w.start + w.count for w in wants])) for wants in by_pool]

    def shares_for(self, join: Join) -> tuple[Share | None, ...] | None:
        place = self.terms.place
        if place.world_size == 1:
            return None
        pools = zip(self.terms.layouts, join.terms.layouts, strict=True)
        return tuple(share_of(ours, place, theirs, join.terms.place) for ours, theirs in pools)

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

    def _write_pages(self) -> Pages[Write]:
        return (self.writes, *self.more_writes)

    def _place_of_write(self, number: int) -> tuple[int, int] | None:
        """The page and the index of that write, if it is outstanding."""
        page, writes = 0, self.writes
        if self.more_writes and number > writes[-1].number:
            page = 1 + bisect_left(self.more_writes, number, hi=len(self.more_writes) - 1, key=_last_number)
            writes = self.more_writes[page - 1]
        index = bisect_left(writes, number, key=_number)
        return (page, index) if index < len(writes) and writes[index].number == number else None

    def _checked(self) -> "SenderData":
        if self.ticket:
            for seat in self.seats:
                if problem := mismatch(self.terms, seat.join, self.seats[0].join):
                    return replace(self, problem=problem)
        return self._issued()

    def _issued(self) -> "SenderData":
        """Turns what was sent so far into writes, once every destination is known."""
        if not self.chunks or (destinations := self.destinations()) is None:
            return self
        ours, writes, number = self.terms, list[Write](), self.writes_issued
        pieces = [piece for page in (self.unissued, *self.more_unissued) for piece in page]
        for seat, to in zip(self.seats, destinations, strict=True):
            for layout, want, sent, rows in zip(ours.layouts, to.wants, self.sent, self.rows, strict=True):
                if problem := miscount(layout, want, sent, rows, self.last):
                    return replace(self, problem=problem)
            theirs = seat.join.terms
            for chunk, pool, position, blocks, layers in pieces:
                want = to.wants[pool]
                first = max(position, want.start)
                blocks = blocks[first - position : max(0, want.start + want.count - position)]
                both = windows(ours.layouts[pool], ours.place, theirs.layouts[pool], theirs.place, range(*layers))
                if blocks and both:
                    number += 1
                    peer, offset = seat.join.sender, first - want.start
                    writes.append(Write(self.ticket, number, peer, to.grant, chunk, pool, offset, blocks, *both))
        pages = extended(self._write_pages(), writes)
        return replace(
            self, unissued=(), more_unissued=(), writes=pages[0], more_writes=pages[1:], writes_issued=number
        )


def _last_number(page: tuple[Write, ...]) -> int:
    return page[-1].number


def _runs(layers: tuple[int, ...]) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for layer in layers:
        if runs and runs[-1][1] == layer:
            runs[-1] = (runs[-1][0], layer + 1)
        else:
            runs.append((layer, layer + 1))
    return runs
