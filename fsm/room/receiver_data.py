"""The receiver machine's local events and its data, with the pure functions that its table applies."""

from msgspec import field

from ...events.event import Event
from ...events.peers import is_rank
from .. import FAILED, Expired, replace
from ..peer.machine import PeerGone
from .hold import Proof
from .protocol import (
    BOOTSTRAPPED,
    BOOTSTRAPPING,
    SUCCESS,
    TRANSFERRING,
    WAITING_FOR_INPUT,
    Abort,
    AbortHeard,
    Destination,
    Found,
    Met,
    NotFound,
    RoomConfig,
    RoomData,
    RoomMessage,
    Sent,
    SourceGroup,
    Writing,
)
from .sharding import PoolLayout, Share, covers_exactly

# These are the steps that one source goes through. Its step only rises, so messages may arrive in any order.
UNMET, MET, HAS_DESTINATION, WRITING, SENT = range(5)


class OpenReceiver(Event, omit_defaults=True):
    """From the owner: it has opened the receiving side."""

    ticket: int
    """Identifies this opening in messages. Each node's tickets rise."""
    terms: RoomConfig
    """The receiver's options."""
    proof: Proof
    """What frees the blocks if the room fails."""
    drain_s: float
    """How many seconds the hold waits for proof before it fences or counts as quarantined."""
    address: str = ""
    """Where to send `Find`, if `source` is not given."""
    source: str = ""
    """The peer id of the only sending rank, if that is already known."""
    destination: Destination | None = None
    """The blocks to fill, or None if the owner will name them later."""
    ranks: tuple[int, ...] = (0,)
    """All the receiving ranks of the room."""
    group: SourceGroup = None
    """The data-parallel group of the sending node that has the blocks."""
    aliases: tuple[str, ...] = ()
    """Further ids by which `story` finds the room."""
    closes_itself: bool = False
    """Whether the room counts as closed once it has succeeded. In log format 1, it waits for `Closed`."""
    finds_every_rank: bool = False
    """Whether a failed room keeps looking for the other sending ranks once rank 0 has acknowledged its `Abort`.

    This is False in logs of 0.1.0, where a room stops looking if its `address` is rank 0's peer id.
    """


class BlocksNamed(Event):
    """From the owner: it has named the blocks of a receiver that was opened without any."""

    destination: Destination
    """The blocks to fill."""


class ReceiverData(RoomData):
    """What the receiving side of a room remembers."""

    address: str = ""
    """Where to send `Find`."""
    group: SourceGroup = None
    """The data-parallel group of the sending node that has the blocks."""
    ranks: tuple[int, ...] = (0,)
    """All the receiving ranks of the room."""
    missing: tuple[int, ...] = ()
    """The sending ranks that their rank 0 had not heard from, according to the latest `Found` without sources."""
    sources: tuple[str, ...] = ()
    """The peer ids of the sending ranks to join, lowest rank first. Empty until they are found."""
    ranks_by_source: tuple[tuple[int, ...], ...] = field(default=(), name="companies")
    """For each of `sources`, the receiving ranks that join it."""
    reached: tuple[int, ...] = ()
    """For each of `sources`, how far it has come, from `UNMET` to `SENT`."""
    shares: tuple[tuple[int, tuple[Share | None, ...]], ...] = ()
    """The `Sent.shares` of each source that reported any, paired with the source's index."""
    destination: Destination | None = None
    """The blocks to fill, or None until the owner names them."""
    metadata: bytes | None = None
    """The metadata from the lowest sending rank that gave any."""
    metadata_from: int = 0
    """The index of the source that `metadata` came from."""
    told: tuple[str, ...] = ()
    """The sources, or the address, that need no more `Abort`: they know of the failure, or were given up."""
    closed: bool = False
    """Whether the owner has closed its handle."""
    closes_itself: bool = False
    """Whether the room counts as closed once it has succeeded."""
    finds_every_rank: bool = False
    """See `OpenReceiver.finds_every_rank`."""

    def open(self, event: OpenReceiver) -> "ReceiverData":
        room = ReceiverData(
            event.ticket, event.terms, event.address, event.group, event.ranks,
            destination=event.destination, closes_itself=event.closes_itself, finds_every_rank=event.finds_every_rank,
        )  # fmt: skip
        if event.source:
            return replace(room, sources=(event.source,), ranks_by_source=(event.ranks,), reached=(UNMET,))
        return room

    def set_sources(self, event: Found) -> "ReceiverData":
        sources, ranks = tuple([s.peer for s in event.sources]), tuple([s.ranks for s in event.sources])
        return replace(self, sources=sources, ranks_by_source=ranks, reached=(UNMET,) * len(sources))

    def set_missing(self, event: Found) -> "ReceiverData":
        return replace(self, missing=event.missing)

    def mark_not_found(self, _: NotFound) -> "ReceiverData":
        """Note that the address has no sender for this room, so that it is sent no `Abort`."""
        return replace(self, told=(self.address,))

    def set_destination(self, event: BlocksNamed) -> "ReceiverData":
        return replace(self, destination=event.destination)

    def record_met(self, event: Met) -> "ReceiverData":
        return self._advance(event.sender, HAS_DESTINATION if event.has_destination else MET)

    def record_writing(self, event: Writing) -> "ReceiverData":
        return self._advance(event.sender, WRITING)

    def record_sent(self, event: Sent) -> "ReceiverData":
        index = self.sources.index(event.sender)
        if self.reached[index] == SENT:
            return self
        room = self._advance(event.sender, SENT)
        if event.shares is not None:
            room = replace(room, shares=tuple(sorted((*room.shares, (index, event.shares)))))
        if event.metadata is not None and (room.metadata is None or index < room.metadata_from):
            room = replace(room, metadata=event.metadata, metadata_from=index)
        return room

    def mark_notified(self, event: Abort | AbortHeard) -> "ReceiverData":
        """Note that the peer that sent this message knows of the failure."""
        # Only a node of one rank answers for its whole address. Other ranks must still be found and notified.
        if self.finds_every_rank and not self.sources and event.sender == self.address and is_rank(event.sender):
            return self  # This rank's id equals the address, so in `told` it would stand for every rank.
        whole_node = () if self.sources or is_rank(event.sender) else (self.address,)
        return replace(self, told=tuple(sorted({*self.told, event.sender, *whole_node})))

    def stop_notifying_peer(self, event: PeerGone) -> "ReceiverData":
        return replace(self, told=tuple(sorted({*self.told, event.failure.peer or self.address})))

    def stop_notifying(self, _: Expired) -> "ReceiverData":
        return replace(self, told=self.sources or (self.address,))

    def ends_lookup(self, event: Found | NotFound) -> bool:
        """Return whether this is the first definite answer to the room's `Find`: its sources, or a refusal."""
        return event.ticket == self.ticket and not self.sources and (isinstance(event, NotFound) or bool(event.sources))

    def changes_missing(self, event: Found) -> bool:
        """Return whether this answer to the room's `Find` lists other missing ranks than the last one did."""
        return event.ticket == self.ticket and not self.sources and event.missing != self.missing

    def lacks_blocks(self, _: Event) -> bool:
        return self.destination is None

    def is_foreign(self, event: RoomMessage) -> bool:
        """Return whether the message is for another ticket, or from a peer that is not one of the sources."""
        return event.ticket != self.ticket or event.sender not in self.sources

    def has_other_ticket(self, event: RoomMessage) -> bool:
        return event.ticket != self.ticket

    def unnotified_peers(self) -> list[str]:
        """Return the sources that still need an `Abort`. While the sources are unknown, the address stands for them."""
        return [peer for peer in self.sources or (self.address,) if peer not in self.told]

    def next_state(self) -> str:
        """Return the state that this data calls for."""
        slowest = min(self.reached)
        if slowest == UNMET:
            return BOOTSTRAPPING
        if self.destination is None:
            return BOOTSTRAPPED
        if slowest == SENT:
            return FAILED if self.shares and self.unfilled_pool() else SUCCESS
        return TRANSFERRING if max(self.reached) >= WRITING else WAITING_FOR_INPUT

    def unfilled_pool(self) -> PoolLayout | None:
        """Return the first pool whose layers and heads the sources did not cover exactly once, if there is one.

        Each source knows only its own share, so only the receiver can see a gap or an overlap.
        """
        for pool, layout in enumerate(self.terms.layouts):
            if layout.held_layers() and not covers_exactly(
                [share for _, shares in self.shares for share in shares[pool : pool + 1] if share],
                layout,
                self.terms.place,
            ):
                return layout
        return None

    def _advance(self, source: str, step: int) -> "ReceiverData":
        index, reached = self.sources.index(source), self.reached
        return replace(self, reached=(*reached[:index], max(step, reached[index]), *reached[index + 1 :]))
