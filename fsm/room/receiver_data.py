"""What the receiving side of a room remembers, and how each event changes that."""

from msgspec.structs import replace

from ...events.event import Event
from ...events.peers import is_rank
from ..peer.machine import PeerGone
from ..table import FAILED, Data, Expired
from .hold import Proof
from .protocol import (
    BOOTSTRAPPED,
    BOOTSTRAPPING,
    SUCCESS,
    TRANSFERRING,
    WAITING_FOR_INPUT,
    Abort,
    AbortHeard,
    Closed,
    Destination,
    Found,
    Met,
    NotFound,
    RoomConfig,
    Sent,
    Writing,
)
from .sharding import PoolLayout, Share, fill_exactly

# How far one source has come. It only rises, so messages may arrive in any order.
UNMET, MET, HAS_DESTINATION, WRITING, SENT = range(5)

FromSource = Met | Writing | Sent | Abort | AbortHeard


class OpenReceiver(Event):
    ticket: int
    terms: RoomConfig
    proof: Proof
    drain_s: float
    address: str = ""
    """Where to find the sources, if they are not known yet."""
    source: str = ""
    """In its place, the one sending rank."""
    destination: Destination | None = None
    ranks: tuple[int, ...] = (0,)
    """All receiving ranks."""
    group: int | None = None
    aliases: tuple[str, ...] = ()


class BlocksNamed(Event):
    destination: Destination


class ReceiverData(Data):
    ticket: int = 0
    terms: RoomConfig = RoomConfig()
    address: str = ""
    group: int | None = None
    ranks: tuple[int, ...] = (0,)
    missing: tuple[int, ...] = ()
    """The sending ranks that their leader had not heard from."""
    sources: tuple[str, ...] = ()
    """Lowest rank first, and the next two follow that order."""
    companies: tuple[tuple[int, ...], ...] = ()
    """The receiving ranks that join each source."""
    reached: tuple[int, ...] = ()
    shares: tuple[tuple[int, tuple[Share | None, ...]], ...] = ()
    """Each with its source's index."""
    destination: Destination | None = None
    metadata: bytes | None = None
    metadata_from: int = 0
    told: tuple[str, ...] = ()
    """The sources, or the address, that know of the failure."""
    closed: bool = False

    def opened(self, event: OpenReceiver) -> "ReceiverData":
        room = ReceiverData(
            event.ticket, event.terms, event.address, event.group, event.ranks, destination=event.destination
        )
        return (
            replace(room, sources=(event.source,), companies=(event.ranks,), reached=(UNMET,)) if event.source else room
        )

    def found(self, event: Found) -> "ReceiverData":
        sources, companies = tuple([s.peer for s in event.sources]), tuple([s.ranks for s in event.sources])
        return replace(self, sources=sources, companies=companies, reached=(UNMET,) * len(sources))

    def found_missing(self, event: Found) -> "ReceiverData":
        return replace(self, missing=event.missing)

    def not_found(self, _: NotFound) -> "ReceiverData":
        return replace(self, told=(self.address,))

    def with_blocks(self, event: BlocksNamed) -> "ReceiverData":
        return replace(self, destination=event.destination)

    def met(self, event: Met) -> "ReceiverData":
        return self._advanced(event.sender, HAS_DESTINATION if event.has_destination else MET)

    def writing(self, event: Writing) -> "ReceiverData":
        return self._advanced(event.sender, WRITING)

    def sent(self, event: Sent) -> "ReceiverData":
        index = self.sources.index(event.sender)
        if self.reached[index] == SENT:
            return self
        room = self._advanced(event.sender, SENT)
        if event.shares is not None:
            room = replace(room, shares=tuple(sorted((*room.shares, (index, event.shares)))))
        if event.metadata is not None and (room.metadata is None or index < room.metadata_from):
            room = replace(room, metadata=event.metadata, metadata_from=index)
        return room

    def knows_of_failure(self, event: Abort | AbortHeard) -> "ReceiverData":
        # A leader answers only for itself. Its other ranks have yet to be found and told.
        whole_node = () if self.sources or is_rank(event.sender) else (self.address,)
        return replace(self, told=tuple(sorted({*self.told, event.sender, *whole_node})))

    def given_up_on(self, event: PeerGone) -> "ReceiverData":
        return replace(self, told=tuple(sorted({*self.told, event.failure.peer or self.address})))

    def given_up_telling(self, _: Expired) -> "ReceiverData":
        return replace(self, told=self.sources or (self.address,))

    def closed_by_owner(self, _: Closed) -> "ReceiverData":
        return replace(self, closed=True)

    def is_looking_for(self, event: Found | NotFound) -> bool:
        return event.ticket == self.ticket and not self.sources and (isinstance(event, NotFound) or bool(event.sources))

    def learns_who_is_missing(self, event: Found) -> bool:
        return event.ticket == self.ticket and not self.sources and event.missing != self.missing

    def lacks_blocks(self, _: Event) -> bool:
        return self.destination is None

    def is_stranger(self, event: FromSource) -> bool:
        return event.ticket != self.ticket or event.sender not in self.sources

    def has_other_ticket(self, event: FromSource) -> bool:
        return event.ticket != self.ticket

    def untold(self) -> list[str]:
        return [peer for peer in self.sources or (self.address,) if peer not in self.told]

    def phase(self) -> str:
        slowest = min(self.reached)
        if slowest == UNMET:
            return BOOTSTRAPPING
        if self.destination is None:
            return BOOTSTRAPPED
        if slowest == SENT:
            return FAILED if self.shares and self.unfilled_pool() else SUCCESS
        return TRANSFERRING if max(self.reached) >= WRITING else WAITING_FOR_INPUT

    def unfilled_pool(self) -> PoolLayout | None:
        """Each source knows only its own part, so only here can a gap between them be seen."""
        for pool, layout in enumerate(self.terms.layouts):
            if not fill_exactly(
                [share for _, shares in self.shares for share in shares[pool : pool + 1] if share],
                layout,
                self.terms.place,
            ):
                return layout
        return None

    def _advanced(self, source: str, step: int) -> "ReceiverData":
        index, reached = self.sources.index(source), self.reached
        return replace(self, reached=(*reached[:index], max(step, reached[index]), *reached[index + 1 :]))
