"""The sender machine's local events and its data, with the pure functions that its table applies."""

from bisect import bisect_left
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from ...events.event import Event, Failure, Value
from ...events.peers import node_name_of
from .. import FAILED, Expired, replace
from ..peer.machine import PeerGone
from .matching import find_config_mismatch, find_count_mismatch
from .pages import Pages, append_items, remove_item
from .protocol import (
    BOOTSTRAPPED,
    BOOTSTRAPPING,
    TRANSFERRING,
    WAITING_FOR_INPUT,
    Abort,
    AbortHeard,
    Destination,
    Join,
    Received,
    RoomConfig,
    RoomData,
    RoomMessage,
    Write,
)
from .sharding import Share, share_of, windows

PARKED, BETWEEN_CHUNKS, SENT = "parked", "between_chunks", "sent"

_number = attrgetter("number")


class OpenSender(Event, omit_defaults=True):
    """From the owner: it has opened the sending side."""

    _skip_validation = True

    ticket: int
    """The sender's own ticket, which identifies its hold and its writes."""
    terms: RoomConfig
    """The sender's options."""
    drain_s: float
    """How many seconds the hold waits for proof before it counts as quarantined."""
    aliases: tuple[str, ...] = ()
    """Further ids by which `story` finds the room."""
    closes_itself: bool = False
    """Whether the room counts as closed once it has succeeded. In log format 1, it waits for `Closed`."""


class Declined(Event):
    """From the owner: it will never open the room, so receivers should not wait for it."""

    failure: Failure
    """The cause that the receivers are given."""


class Chunk(Event, omit_defaults=True):
    """From the owner: the request's next blocks are ready to be sent."""

    _skip_validation = True

    blocks: tuple[tuple[int, ...], ...]
    """The blocks of each pool, in the request's order."""
    last: bool = True
    """Whether this is the final chunk."""
    metadata: bytes | None = None
    """Bytes to deliver with the transfer. They replace those of any earlier chunk."""
    layers: tuple[int, ...] | None = None
    """The layers to send, in rising order, or None for all. Each layer advances through the request separately."""
    rows: tuple[tuple[int, ...], ...] | None = None
    """For each pool, the length of each row range, if the blocks were given as row ranges."""


class Written(Event):
    """From the transport: a write has landed."""

    _skip_validation = True

    number: int
    """The write's `Write.number`."""


class WriteFailed(Event, omit_defaults=True):
    """From the transport: a write has failed or was cancelled."""

    number: int
    """The write's `Write.number`."""
    failure: Failure
    """The cause."""
    in_doubt: bool = True
    """Whether some of the write's bytes may still land."""


class JoinedRank(Value):
    """A receiving rank that has joined the room."""

    join: Join
    """The rank's most complete `Join`."""
    ended: bool = False
    """Whether the rank needs no more messages: it reported its outcome, knows of the failure, or was given up."""
    in_doubt: bool = False
    """Whether a failed write to this rank may still land. If so, the rank is never sent `Drained`."""


class Piece(NamedTuple):
    """The part of a chunk that belongs to one pool and one run of consecutive layers."""

    chunk: int
    """The chunk's number, counting from 1."""
    pool: int
    """The pool's index."""
    position: int
    """The position in the request of the first block."""
    blocks: tuple[int, ...]
    """The blocks in the sender's pool."""
    layers: tuple[int, int]
    """The first layer and the end layer, as in a slice."""


class SenderData(RoomData):
    """What the sending side of a room remembers.

    A `Chunk` is split into pieces. Once every destination is known, each piece becomes a `Write` to each receiver that
    wants a part of it. Pieces and writes are kept in `Pages`. The first page has a field of its own, so that snapshots
    with only that field still load.
    """

    seats: tuple[JoinedRank, ...] = ()
    """The receiving ranks that have joined, lowest rank first."""
    turned_away: tuple[tuple[str, int], ...] = ()
    """The peer and ticket of each receiver that was refused, or that aborted before it joined."""
    chunks: int = 0
    """How many chunks the owner has given."""
    sent: tuple[tuple[int, ...], ...] = ()
    """For each pool and layer, how many of the request's blocks the owner has given."""
    rows: tuple[tuple[int, ...], ...] = ()
    """For each pool, the lengths of the row ranges that the owner has given."""
    last: bool = False
    """Whether the owner has given the final chunk."""
    metadata: bytes | None = None
    """The bytes to deliver in `Sent`."""
    unissued: tuple[Piece, ...] = ()
    """The first page of the pieces that cannot be written until every destination is known."""
    writes_issued: int = 0
    """How many writes have been issued, which is also the latest write's number."""
    writes: tuple[Write, ...] = ()
    """The first page of the outstanding writes, in order of their numbers. Empty only if none is outstanding."""
    problem: Failure | None = None
    """A mismatch between the two sides, which fails the room."""
    closed: bool = False
    """Whether the owner has closed its handle."""
    more_unissued: Pages[Piece] = ()
    """The pages that follow `unissued`."""
    more_writes: Pages[Write] = ()
    """The pages that follow `writes`."""
    closes_itself: bool = False
    """Whether the room counts as closed once it has succeeded."""

    def open(self, event: OpenSender) -> "SenderData":
        return self.record_opening(event)._check_and_issue()

    def record_opening(self, event: OpenSender) -> "SenderData":
        """Store the owner's ticket and options without checking the receivers, as a room that has failed does."""
        sent = tuple([(0,) * len(layout.held_layers()) for layout in event.terms.layouts])
        return replace(
            self,
            ticket=event.ticket,
            terms=event.terms,
            sent=sent,
            rows=((),) * len(sent),
            closes_itself=event.closes_itself,
        )

    def add_join(self, event: Join) -> "SenderData":
        """Add a receiving rank, or replace its earlier `Join` with this one."""
        lower = [joined for joined in self.seats if joined.join.rank < event.rank]
        higher = [joined for joined in self.seats if joined.join.rank > event.rank]
        return replace(self, seats=(*lower, JoinedRank(event), *higher))._check_and_issue()

    def add_chunk(self, event: Chunk) -> "SenderData":
        """Split a chunk into pieces, and turn them into writes if every destination is known."""
        chunk, sent, rows = self.chunks + 1, list(self.sent), list(self.rows)
        pieces: list[Piece] = []
        for pool, blocks in enumerate(event.blocks):
            runs = [(0, len(sent[pool]))] if event.layers is None else _consecutive_runs(event.layers)
            for first, end in runs if blocks else ():
                counts = sent[pool]
                pieces.append(Piece(chunk, pool, counts[first], blocks, (first, end)))
                sent[pool] = counts[:first] + (counts[first] + len(blocks),) * (end - first) + counts[end:]
            if event.rows and runs[0][0] == 0:
                rows[pool] += event.rows[pool]
        metadata = self.metadata if event.metadata is None else event.metadata
        unissued = append_items((self.unissued, *self.more_unissued), pieces)
        return replace(
            self, chunks=chunk, sent=tuple(sent), rows=tuple(rows), unissued=unissued[0], more_unissued=unissued[1:],
            last=event.last, metadata=metadata,
        )._issue_writes()  # fmt: skip

    def end_write(self, event: Written | WriteFailed) -> "SenderData":
        """Remove a write from the outstanding ones."""
        if (location := self._locate_write(event.number)) is None:
            return self
        pages = remove_item(self._write_pages(), *location)
        return replace(self, writes=pages[0], more_writes=pages[1:])

    def fail_write(self, event: WriteFailed) -> "SenderData":
        """Remove a failed write, and mark its receiver as in doubt if bytes may still land."""
        location = self._locate_write(event.number)
        peer_in_doubt = self._write_pages()[location[0]][location[1]].peer if location and event.in_doubt else None
        seats = tuple(replace(j, in_doubt=True) if j.join.sender == peer_in_doubt else j for j in self.seats)
        return replace(self.end_write(event), seats=seats)

    def mark_ended(self, event: Received | Abort | AbortHeard) -> "SenderData":
        ended = self.joined_rank(event)
        return replace(self, seats=tuple([replace(j, ended=True) if j is ended else j for j in self.seats]))

    def refuse_ticket(self, event: Join | Abort) -> "SenderData":
        """Record a refused ticket, so that `JoinFilter` still refuses it after the room is gone."""
        return replace(self, turned_away=tuple(sorted({*self.turned_away, (event.sender, event.ticket)})))

    def stop_notifying(self, _: Expired) -> "SenderData":
        return replace(self, seats=tuple(replace(joined, ended=True) for joined in self.seats))

    def stop_notifying_peer(self, event: PeerGone) -> "SenderData":
        gone = event.failure.peer
        return replace(self, seats=tuple(replace(j, ended=True) if j.join.sender == gone else j for j in self.seats))

    def joined_rank(self, event: RoomMessage) -> JoinedRank | None:
        """Return the joined rank that sent this message under this ticket, if there is one."""
        for joined in self.seats:
            if joined.join.ticket == event.ticket and joined.join.sender == event.sender:
                return joined
        return None

    def has_joined(self, event: RoomMessage) -> bool:
        return self.joined_rank(event) is not None

    def can_join(self, event: Join | Abort) -> bool:
        """Return whether the message is from a rank that the room still expects.

        The first receiver to join fixes the receiving node's name and the ranks that are to follow.
        """
        if not self.seats:
            return True
        first = self.seats[0].join
        return (
            event.rank in first.ranks
            and node_name_of(event.sender) == node_name_of(first.sender)
            and all(joined.join.rank != event.rank for joined in self.seats)
        )

    def is_new_join(self, event: Join) -> bool:
        """Return whether this `Join` adds an expected rank, or gives a joined rank its destination."""
        joined = self.joined_rank(event)
        if joined is None:
            return self.can_join(event)
        return joined.join.destination is None and event.destination is not None

    def is_unopened(self, _: Event) -> bool:
        return not self.ticket

    def has_last_chunk(self, _: Chunk) -> bool:
        return self.last

    def is_outstanding(self, event: Written | WriteFailed) -> bool:
        return self._locate_write(event.number) is not None

    def all_writes(self) -> list[Write]:
        return [write for page in self._write_pages() for write in page]

    def writes_of_last_chunk(self) -> list[Write]:
        """Return the outstanding writes of the latest chunk, without going through the earlier ones."""
        found: list[Write] = []
        for page in reversed(self._write_pages()):
            for write in reversed(page):
                if write.chunk != self.chunks:
                    return found[::-1]
                found.append(write)
        return found[::-1]

    def is_out_of_step(self, event: Chunk) -> bool:
        """Return whether the chunk's layers are at different positions in the request. A chunk has only one."""
        pools = zip(event.blocks, self.sent, strict=True)
        if event.layers is None:
            return any(blocks and min(sent) != max(sent) for blocks, sent in pools)
        return any(blocks and len({sent[layer] for layer in event.layers}) > 1 for blocks, sent in pools)

    def destinations(self) -> list[Destination] | None:
        """Return each receiving rank's destination, in the order of `seats`, or None until all are known."""
        destinations = [joined.join.destination for joined in self.seats if joined.join.destination is not None]
        return destinations if destinations and len(destinations) >= len(self.seats[0].join.ranks) else None

    def wanted(self) -> list[range] | None:
        """Return, for each pool, the range of the request that covers what the receivers want, or None if unknown."""
        destinations = self.destinations()
        if destinations is None or self.problem is not None:
            return None
        by_pool = zip(*[destination.wants for destination in destinations], strict=False)
        return [range(min([w.start for w in wants]), max([w.start + w.count for w in wants])) for wants in by_pool]

    def shares_for(self, join: Join) -> tuple[Share | None, ...] | None:
        """Return the value of `Sent.shares` for that receiver."""
        place = self.terms.place
        if place.world_size == 1:
            return None
        pools = zip(self.terms.layouts, join.terms.layouts, strict=True)
        return tuple(share_of(ours, place, theirs, join.terms.place) for ours, theirs in pools)

    def next_state(self) -> str:
        """Return the state that this data calls for."""
        if self.problem is not None:
            return FAILED
        if self.writes:
            return TRANSFERRING
        if not self.ticket:
            return PARKED
        if not self.seats or len(self.seats) < len(self.seats[0].join.ranks):
            return BOOTSTRAPPING
        for joined in self.seats:
            if joined.join.destination is None:
                return BOOTSTRAPPED
        if self.last:
            return SENT
        return BETWEEN_CHUNKS if self.writes_issued else WAITING_FOR_INPUT

    def _write_pages(self) -> Pages[Write]:
        return (self.writes, *self.more_writes)

    def _locate_write(self, number: int) -> tuple[int, int] | None:
        """Return the page and the index of that write, or None if it is not outstanding."""
        page, writes = 0, self.writes
        if self.more_writes and number > writes[-1].number:
            page = 1 + bisect_left(self.more_writes, number, hi=len(self.more_writes) - 1, key=lambda p: p[-1].number)
            writes = self.more_writes[page - 1]
        index = bisect_left(writes, number, key=_number)
        return (page, index) if index < len(writes) and writes[index].number == number else None

    def _check_and_issue(self) -> "SenderData":
        """Record a `problem` if a receiver's options do not match the sender's. Otherwise, issue the writes."""
        if self.ticket:
            for joined in self.seats:
                if problem := find_config_mismatch(self.terms, joined.join, self.seats[0].join):
                    return replace(self, problem=problem)
        return self._issue_writes()

    def _issue_writes(self) -> "SenderData":
        """Turn the unissued pieces into writes, once every destination is known. A wrong count sets `problem`."""
        if not self.chunks or (destinations := self.destinations()) is None:
            return self
        writes: list[Write] = []
        for joined, destination in zip(self.seats, destinations, strict=True):
            if problem := self._find_wrong_count(joined.join, destination):
                return replace(self, problem=problem)
            writes += self._plan_writes(joined.join, destination, self.writes_issued + len(writes))
        pages, issued = append_items(self._write_pages(), writes), self.writes_issued + len(writes)
        return replace(
            self, unissued=(), more_unissued=(), writes=pages[0], more_writes=pages[1:], writes_issued=issued
        )

    def _find_wrong_count(self, join: Join, destination: Destination) -> Failure | None:
        """Return why the owner has given too few or too many blocks for this receiver, or None."""
        for layout, want, sent, rows in zip(join.terms.layouts, destination.wants, self.sent, self.rows, strict=True):
            if sent and layout.held_layers() and (problem := find_count_mismatch(layout, want, sent, rows, self.last)):
                return problem
        return None

    def _plan_writes(self, join: Join, destination: Destination, number: int) -> list[Write]:
        """Return a write for each unissued piece that this receiver wants a part of. Their numbers follow `number`."""
        ours, theirs, peer, grant = self.terms, join.terms, join.sender, destination.grant
        writes: list[Write] = []
        for chunk, pool, position, blocks, layers in chain(self.unissued, *self.more_unissued):
            want = destination.wants[pool]
            first = max(position, want.start)
            wanted = blocks[first - position : max(0, want.start + want.count - position)]
            both = windows(ours.layouts[pool], ours.place, theirs.layouts[pool], theirs.place, range(*layers))
            if wanted and both:
                number += 1
                writes.append(Write(self.ticket, number, peer, grant, chunk, pool, first - want.start, wanted, *both))
        return writes


def _consecutive_runs(layers: tuple[int, ...]) -> list[tuple[int, int]]:
    """Group rising layers into (first, end) runs: (0, 1, 3) gives (0, 2) and (3, 4)."""
    runs: list[tuple[int, int]] = []
    for layer in layers:
        if runs and runs[-1][1] == layer:
            runs[-1] = (runs[-1][0], layer + 1)
        else:
            runs.append((layer, layer + 1))
    return runs
