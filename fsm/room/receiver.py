"""The receiving side of a room. It names its blocks, and it alone declares success."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ...events.event import Failure
from ...events.peers import is_peer, name_of
from ..effects import NODE, Send, Submit
from ..machine import BuiltInMachine, Machine
from ..peer.machine import PeerGone, PeerSilent
from ..table import FAILED, NEW, STAY, Effect, Entity, Expired, State, edge, ignore, reject
from .hold import HOLD, Held, Recall, Release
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
    Find,
    Found,
    Join,
    Met,
    NotFound,
    OwnerAborted,
    Received,
    Sent,
    Writing,
    blame_sender,
    closed_early,
    deadlines_of,
    hold_key,
)
from .receiver_data import HAS_DESTINATION, MET, SENT, BlocksNamed, OpenReceiver, ReceiverData


def _hold_blocks(room: Entity[ReceiverData], event: OpenReceiver) -> tuple[Effect]:
    held = Held(room.key, event.ticket, event.proof, event.drain_s)
    return (Submit(HOLD, hold_key(room.key, event.ticket), held),)


def _find(room: Entity[ReceiverData]) -> Effect:
    data = room.data
    heads = tuple([layout.heads for layout in data.terms.layouts])
    return Send(data.address, NODE, room.key, Find(data.ticket, data.terms.place, data.ranks, heads, data.group))


def _join(room: Entity[ReceiverData]) -> Iterator[Effect]:
    data = room.data
    if not data.sources:
        yield _find(room)
    needed = MET if data.destination is None else HAS_DESTINATION
    for source, company, step in zip(data.sources, data.companies, data.reached, strict=True):
        if step < needed:
            yield Send(source, "sender", room.key, Join(data.ticket, data.terms, data.destination, company))


def _never_met(room: ReceiverData, event: Expired) -> Failure:
    if room.sources:
        unmet = [name_of(source) for source, step in zip(room.sources, room.reached, strict=True) if step < MET]
        awaited = f"{', '.join(unmet)} to open the room"
    elif room.missing:
        awaited = f"ranks {list(room.missing)} to report to their leader at {room.address}"
    else:
        awaited = f"an answer from {room.address}; check source=, and that it can dial this node's address"
    return Failure("deadline", f"waited {event.after_s:g} s for {awaited}")


def _gap(room: ReceiverData, _: Sent) -> Failure:
    layout = room.unfilled_pool()
    assert layout is not None
    message = f"pool {layout.pool!r}: the sending ranks do not hold each layer and head once; check their Shard(...)"
    return Failure("layout_mismatch", message)


def _succeeded(room: Entity[ReceiverData]) -> Iterator[Effect]:
    yield Submit(HOLD, hold_key(room.key, room.data.ticket), Release("every byte landed"))
    for source in room.data.sources:
        yield Send(source, "sender", room.key, Received(room.data.ticket))


def _abort_of(room: Entity[ReceiverData]) -> Abort:
    assert room.failure is not None
    return Abort(room.data.ticket, room.failure, room.data.terms.place.rank)


def _recall_blocks(room: Entity[ReceiverData]) -> Iterator[Effect]:
    data = room.data
    writers = tuple(s for s, step in zip(data.sources, data.reached, strict=True) if step < SENT)
    event = Recall(writers, _abort_of(room)) if data.destination else Release("no blocks were named")
    yield Submit(HOLD, hold_key(room.key, data.ticket), event)


def _tell_failure(room: Entity[ReceiverData], _: object = None) -> Iterator[Effect]:
    data = room.data
    for peer in data.untold():
        if not data.sources:
            yield _find(room)
        if data.sources or not data.group:  # the leader is in group 0
            yield Send(peer, "sender", room.key, _abort_of(room))


def _sources_awaited(room: Entity[ReceiverData]) -> Sequence[str]:
    data = room.data
    if room.state == SUCCESS or not (data.sources or is_peer(data.address)):
        return ()
    return data.untold() if room.state == FAILED else data.sources or (data.address,)


def _acknowledge(room: Entity[ReceiverData], event: Abort) -> tuple[Effect]:
    return (Send(event.sender, "sender", room.key, AbortHeard(event.ticket)),)


def _repeat_success(room: Entity[ReceiverData], event: Sent) -> tuple[Effect]:
    return (Send(event.sender, "sender", room.key, Received(event.ticket)),)


def _repeat_failure(room: Entity[ReceiverData], event: Sent) -> tuple[Effect]:
    return (Send(event.sender, "sender", room.key, _abort_of(room)),)


def _disown(room: Entity[ReceiverData], event: Met | Sent) -> tuple[Effect]:
    failure = Failure("stale", "the receiver no longer knows this room")
    return (Send(event.sender, "sender", room.key, Abort(event.ticket, failure)),)


def _meet(room: Entity[ReceiverData]) -> float:
    return deadlines_of(room.data.terms).meet


def _queued(room: Entity[ReceiverData]) -> float:
    return deadlines_of(room.data.terms).queued


def _next_chunk(room: Entity[ReceiverData]) -> float:
    return _queued(room) + deadlines_of(room.data.terms).progress


_UNFINISHED = (BOOTSTRAPPING, BOOTSTRAPPED, WAITING_FOR_INPUT, TRANSFERRING)
_OPENED = (*_UNFINISHED, SUCCESS, FAILED)
_STRANGER = "another ticket, or not one of its sources"
_phase = ReceiverData.phase

# fmt: off
RECEIVER: Machine[ReceiverData] = BuiltInMachine(
    "receiver",
    data=ReceiverData,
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
        edge(NEW, OpenReceiver, BOOTSTRAPPING, apply=ReceiverData.opened, react=_hold_blocks),
        reject(_OPENED, OpenReceiver, "the room exists"),
        edge(BOOTSTRAPPING, BlocksNamed, BOOTSTRAPPING, when=ReceiverData.lacks_blocks, apply=ReceiverData.with_blocks),
        edge(BOOTSTRAPPED, BlocksNamed, WAITING_FOR_INPUT, apply=ReceiverData.with_blocks),
        edge((*_UNFINISHED, SUCCESS), OwnerAborted, FAILED),
        edge(_UNFINISHED, Closed, FAILED, apply=ReceiverData.closed_by_owner, failure=closed_early),
        edge((SUCCESS, FAILED), Closed, STAY, apply=ReceiverData.closed_by_owner),

        # The sources, on the way to success
        edge(BOOTSTRAPPING, Found, BOOTSTRAPPING, when=ReceiverData.is_looking_for, apply=ReceiverData.found),
        edge(BOOTSTRAPPING, Found, STAY, when=ReceiverData.learns_who_is_missing, apply=ReceiverData.found_missing),
        ignore(BOOTSTRAPPING, Found, "repeated"),
        ignore(NEW, Met, "no such room", react=_disown),
        ignore(NEW, Sent, "no such room", react=_disown),
        ignore(_OPENED, Met, _STRANGER, when=ReceiverData.is_stranger, react=_disown),
        ignore(_OPENED, Sent, _STRANGER, when=ReceiverData.is_stranger, react=_disown),
        ignore(_OPENED, Writing, _STRANGER, when=ReceiverData.is_stranger),
        reject(_UNFINISHED, Writing, "no blocks were named", when=ReceiverData.lacks_blocks),
        reject(_UNFINISHED, Sent, "no blocks were named", when=ReceiverData.lacks_blocks),
        edge(BOOTSTRAPPING, Met, (STAY, BOOTSTRAPPED, WAITING_FOR_INPUT, TRANSFERRING),
             apply=ReceiverData.met, choose=_phase),
        edge((WAITING_FOR_INPUT, TRANSFERRING), Met, STAY, apply=ReceiverData.met),
        edge((BOOTSTRAPPING, WAITING_FOR_INPUT), Writing, (STAY, TRANSFERRING),
             apply=ReceiverData.writing, choose=_phase),
        edge(TRANSFERRING, Writing, TRANSFERRING, apply=ReceiverData.writing),
        edge((BOOTSTRAPPING, WAITING_FOR_INPUT), Sent, (STAY, TRANSFERRING, SUCCESS, FAILED),
             apply=ReceiverData.sent, choose=_phase, failure=_gap),
        edge(TRANSFERRING, Sent, (STAY, SUCCESS, FAILED), apply=ReceiverData.sent, choose=_phase, failure=_gap),
        ignore(SUCCESS, Sent, "already success", react=_repeat_success),
        ignore(FAILED, Sent, "already failed", react=_repeat_failure),

        # Failure
        edge((BOOTSTRAPPING, FAILED), NotFound, FAILED, when=ReceiverData.is_looking_for, apply=ReceiverData.not_found),
        edge(FAILED, Found, STAY, when=ReceiverData.is_looking_for, apply=ReceiverData.found, react=_tell_failure),
        ignore(NEW, Abort, "no such room", react=_acknowledge),
        ignore(_OPENED, Abort, _STRANGER, when=ReceiverData.is_stranger, react=_acknowledge),
        edge(_UNFINISHED, Abort, FAILED, apply=ReceiverData.knows_of_failure, failure=blame_sender, react=_acknowledge),
        ignore(SUCCESS, Abort, "a peer cannot undo success", react=_acknowledge),
        edge(FAILED, Abort, STAY, apply=ReceiverData.knows_of_failure, react=_acknowledge),
        ignore(FAILED, AbortHeard, _STRANGER, when=ReceiverData.has_other_ticket),
        edge(FAILED, AbortHeard, STAY, apply=ReceiverData.knows_of_failure),
        edge(BOOTSTRAPPING, Expired, FAILED, failure=_never_met),
        edge(FAILED, Expired, STAY, apply=ReceiverData.given_up_telling),
        edge(_UNFINISHED, PeerSilent, FAILED),
        edge(_UNFINISHED, PeerGone, FAILED),
        edge(FAILED, PeerGone, STAY, apply=ReceiverData.given_up_on),
    ],
    keep_open=lambda room: not room.data.closed or (room.state == FAILED and bool(room.data.untold())),
    shed=lambda room: replace(room, metadata=None),
    watched_peers=_sources_awaited,
    survives_restart=False,
    tombstone_s=TOMBSTONE_S,
    max_tombstones=MAX_TOMBSTONES,
)
# fmt: on
