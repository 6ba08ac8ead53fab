"""The receiving side of a room. It names its blocks, and it alone declares success."""

from collections.abc import Iterator

from msgspec.structs import replace

from ...events.event import Event, Failure
from ..effects import Effect, Send, Submit
from ..machine import Machine
from ..peer.machine import PeerGone, PeerSilent
from ..table import FAILED, NEW, STAY, Data, Entity, Expired, State, edge, ignore, reject
from .hold import HOLD, Held, Proof, Recall, Release
from .protocol import (
    BOOTSTRAPPED,
    BOOTSTRAPPING,
    MAX_TOMBSTONES,
    SUCCESS,
    TELL_FAILURE_S,
    TOMBSTONE_S,
    TRANSFERRING,
    WAITING_FOR_INPUT,
    Abort,
    AbortHeard,
    Closed,
    Destination,
    Find,
    Found,
    Join,
    Met,
    OwnerAborted,
    Received,
    Sent,
    Terms,
    Writing,
    blame_sender,
    closed_early,
    deadlines_of,
    hold_key,
)

# How far one source has come. It only rises, so messages may arrive in any order.
_UNMET, _MET, _HAS_DESTINATION, _WRITING, _SENT = range(5)

FromSource = Met | Writing | Sent | Abort | AbortHeard


class OpenReceiver(Event):
    ticket: int
    terms: Terms
    proof: Proof
    drain_s: float
    address: str = ""
    """Where to find the sources, if they are not known yet."""
    sources: tuple[str, ...] = ()
    """The sending ranks, lowest first."""
    destination: Destination | None = None
    rank: int = 0
    ranks: tuple[int, ...] = (0,)


class BlocksNamed(Event):
    destination: Destination


class Receiver(Data):
    ticket: int = 0
    terms: Terms = Terms()
    address: str = ""
    sources: tuple[str, ...] = ()
    stages: tuple[int, ...] = ()
    destination: Destination | None = None
    rank: int = 0
    ranks: tuple[int, ...] = (0,)
    metadata: bytes | None = None
    told: tuple[str, ...] = ()
    """The sources, or the address, that know of the failure."""
    closed: bool = False

    def opened(self, event: OpenReceiver) -> "Receiver":
        stages = (_UNMET,) * len(event.sources)
        return Receiver(
            event.ticket, event.terms, event.address, event.sources, stages, event.destination, event.rank, event.ranks
        )  # fmt: skip

    def found(self, event: Found) -> "Receiver":
        return replace(self, sources=event.sources, stages=(_UNMET,) * len(event.sources))

    def with_blocks(self, event: BlocksNamed) -> "Receiver":
        return replace(self, destination=event.destination)

    def met(self, event: Met) -> "Receiver":
        return self._advanced(event.sender, _HAS_DESTINATION if event.has_destination else _MET)

    def writing(self, event: Writing) -> "Receiver":
        return self._advanced(event.sender, _WRITING)

    def sent(self, event: Sent) -> "Receiver":
        room = self._advanced(event.sender, _SENT)
        return replace(room, metadata=event.metadata) if event.sender == self.sources[0] else room

    def knows_of_failure(self, event: Abort | AbortHeard) -> "Receiver":
        return replace(self, told=tuple(sorted({*self.told, event.sender if self.sources else self.address})))

    def given_up_telling(self, _: Expired) -> "Receiver":
        return replace(self, told=self.sources or (self.address,))

    def closed_by_owner(self, _: Closed) -> "Receiver":
        return replace(self, closed=True)

    def is_looking_for(self, event: Found) -> bool:
        return event.ticket == self.ticket and not self.sources and bool(event.sources)

    def lacks_blocks(self, _: Event) -> bool:
        return self.destination is None

    def is_stranger(self, event: FromSource) -> bool:
        return event.ticket != self.ticket or event.sender not in self.sources

    def has_other_ticket(self, event: FromSource) -> bool:
        return event.ticket != self.ticket

    def untold(self) -> list[str]:
        return [peer for peer in self.sources or (self.address,) if peer not in self.told]

    def phase(self) -> str:
        slowest = min(self.stages)
        if slowest == _UNMET:
            return BOOTSTRAPPING
        if self.destination is None:
            return BOOTSTRAPPED
        if slowest == _SENT:
            return SUCCESS
        return TRANSFERRING if max(self.stages) >= _WRITING else WAITING_FOR_INPUT

    def _advanced(self, source: str, stage: int) -> "Receiver":
        index, stages = self.sources.index(source), self.stages
        return replace(self, stages=(*stages[:index], max(stage, stages[index]), *stages[index + 1 :]))


def _hold_blocks(room: Entity[Receiver], event: OpenReceiver) -> tuple[Effect]:
    held = Held(room.key, event.ticket, event.proof, event.drain_s)
    return (Submit(HOLD, hold_key(room.key, event.ticket), held),)


def _join(room: Entity[Receiver]) -> Iterator[Effect]:
    data = room.data
    if not data.sources:
        yield Send(data.address, "node", room.key, Find(data.ticket))
    needed = _MET if data.destination is None else _HAS_DESTINATION
    for source, stage in zip(data.sources, data.stages, strict=True):
        if stage < needed:
            join = Join(data.ticket, data.terms, data.destination, data.rank, data.ranks)
            yield Send(source, "sender", room.key, join)


def _succeeded(room: Entity[Receiver]) -> Iterator[Effect]:
    yield Submit(HOLD, hold_key(room.key, room.data.ticket), Release("every byte landed"))
    for source in room.data.sources:
        yield Send(source, "sender", room.key, Received(room.data.ticket))


def _abort_of(room: Entity[Receiver]) -> Abort:
    assert room.failure is not None
    return Abort(room.data.ticket, room.failure, room.data.rank)


def _recall_blocks(room: Entity[Receiver]) -> Iterator[Effect]:
    data = room.data
    writers = tuple(s for s, stage in zip(data.sources, data.stages, strict=True) if stage < _SENT)
    event = Recall(writers, _abort_of(room)) if data.destination else Release("no blocks were named")
    yield Submit(HOLD, hold_key(room.key, data.ticket), event)


def _tell_failure(room: Entity[Receiver]) -> Iterator[Effect]:
    for peer in room.data.untold():
        yield Send(peer, "sender", room.key, _abort_of(room))


def _acknowledge(room: Entity[Receiver], event: Abort) -> tuple[Effect]:
    return (Send(event.sender, "sender", room.key, AbortHeard(event.ticket)),)


def _repeat_success(room: Entity[Receiver], event: Sent) -> tuple[Effect]:
    return (Send(event.sender, "sender", room.key, Received(event.ticket)),)


def _repeat_failure(room: Entity[Receiver], event: Sent) -> tuple[Effect]:
    return (Send(event.sender, "sender", room.key, _abort_of(room)),)


def _disown(room: Entity[Receiver], event: Met | Sent) -> tuple[Effect]:
    failure = Failure("stale", "the receiver no longer knows this room")
    return (Send(event.sender, "sender", room.key, Abort(event.ticket, failure)),)


def _meet(room: Entity[Receiver]) -> float:
    return deadlines_of(room.data.terms).meet


def _queued(room: Entity[Receiver]) -> float:
    return deadlines_of(room.data.terms).queued


def _next_chunk(room: Entity[Receiver]) -> float:
    return _queued(room) + deadlines_of(room.data.terms).progress


_UNFINISHED = (BOOTSTRAPPING, BOOTSTRAPPED, WAITING_FOR_INPUT, TRANSFERRING)
_OPENED = (*_UNFINISHED, SUCCESS, FAILED)
_STRANGER = "another ticket, or not one of its sources"
_phase = Receiver.phase

# fmt: off
RECEIVER: Machine[Receiver] = Machine(
    "receiver",
    data=Receiver,
    states=[
        State(BOOTSTRAPPING,     rank=1, deadline=_meet,   owes=_join, waits_for="the sender to open the room"),
        State(BOOTSTRAPPED,      rank=2, deadline=_queued, waits_for="its own engine to name the blocks"),
        State(WAITING_FOR_INPUT, rank=3, deadline=_queued, owes=_join, waits_for="the sender's first chunk"),
        # Only the sender knows when bytes are outstanding, so it keeps the progress deadline for both.
        State(TRANSFERRING,      rank=4, deadline=_next_chunk, owes=_join, waits_for="the sender's next chunk"),
        State(SUCCESS, final=True, entered=_succeeded),
        State(FAILED,  final=True, entered=_recall_blocks, owes=_tell_failure, deadline=TELL_FAILURE_S),
    ],
    edges=[
        # The owner
        edge(NEW, OpenReceiver, BOOTSTRAPPING, apply=Receiver.opened, react=_hold_blocks),
        reject(_OPENED, OpenReceiver, "the room exists"),
        edge(BOOTSTRAPPING, BlocksNamed, BOOTSTRAPPING, when=Receiver.lacks_blocks, apply=Receiver.with_blocks),
        edge(BOOTSTRAPPED, BlocksNamed, WAITING_FOR_INPUT, apply=Receiver.with_blocks),
        edge((*_UNFINISHED, SUCCESS), OwnerAborted, FAILED),
        edge(_UNFINISHED, Closed, FAILED, apply=Receiver.closed_by_owner, failure=closed_early),
        edge((SUCCESS, FAILED), Closed, STAY, apply=Receiver.closed_by_owner),

        # The sources, on the way to success
        edge(BOOTSTRAPPING, Found, BOOTSTRAPPING, when=Receiver.is_looking_for, apply=Receiver.found),
        ignore(BOOTSTRAPPING, Found, "the sources are known"),
        ignore(NEW, Met, "no such room", react=_disown),
        ignore(NEW, Sent, "no such room", react=_disown),
        ignore(_OPENED, Met, _STRANGER, when=Receiver.is_stranger, react=_disown),
        ignore(_OPENED, Sent, _STRANGER, when=Receiver.is_stranger, react=_disown),
        ignore(_OPENED, Writing, _STRANGER, when=Receiver.is_stranger),
        reject(_UNFINISHED, Writing, "no blocks were named", when=Receiver.lacks_blocks),
        reject(_UNFINISHED, Sent, "no blocks were named", when=Receiver.lacks_blocks),
        edge(BOOTSTRAPPING, Met, (STAY, BOOTSTRAPPED, WAITING_FOR_INPUT, TRANSFERRING),
             apply=Receiver.met, choose=_phase),
        edge((WAITING_FOR_INPUT, TRANSFERRING), Met, STAY, apply=Receiver.met),
        edge((BOOTSTRAPPING, WAITING_FOR_INPUT), Writing, (STAY, TRANSFERRING),
             apply=Receiver.writing, choose=_phase),
        edge(TRANSFERRING, Writing, TRANSFERRING, apply=Receiver.writing),
        edge((BOOTSTRAPPING, WAITING_FOR_INPUT), Sent, (STAY, TRANSFERRING, SUCCESS),
             apply=Receiver.sent, choose=_phase),
        edge(TRANSFERRING, Sent, (STAY, SUCCESS), apply=Receiver.sent, choose=_phase),
        ignore(SUCCESS, Sent, "already success", react=_repeat_success),
        ignore(FAILED, Sent, "already failed", react=_repeat_failure),

        # Failure
        ignore(NEW, Abort, "no such room", react=_acknowledge),
        ignore(_OPENED, Abort, _STRANGER, when=Receiver.is_stranger, react=_acknowledge),
        edge(_UNFINISHED, Abort, FAILED, apply=Receiver.knows_of_failure, failure=blame_sender, react=_acknowledge),
        ignore(SUCCESS, Abort, "a peer cannot undo success", react=_acknowledge),
        edge(FAILED, Abort, STAY, apply=Receiver.knows_of_failure, react=_acknowledge),
        ignore(FAILED, AbortHeard, _STRANGER, when=Receiver.has_other_ticket),
        edge(FAILED, AbortHeard, STAY, apply=Receiver.knows_of_failure),
        edge(FAILED, Expired, STAY, apply=Receiver.given_up_telling),
        edge(_UNFINISHED, PeerSilent, FAILED),
        edge(_UNFINISHED, PeerGone, FAILED),
    ],
    keep_open=lambda room: not room.data.closed or (room.state == FAILED and bool(room.data.untold())),
    shed=lambda room: replace(room, metadata=None),
    peers=lambda room: room.data.sources if room.state in _UNFINISHED else (),
    survives_restart=False,
    tombstone_s=TOMBSTONE_S,
    max_tombstones=MAX_TOMBSTONES,
)
# fmt: on
