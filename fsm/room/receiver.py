"""The table of the receiver machine: the side of a room that names the destination and alone declares success.

States:
    bootstrapping: The receiver is finding its sources, or some source has not answered its `Join`.
    bootstrapped: Every source is open, and the owner has not named the blocks.
    waiting_for_input: The blocks are named, and no source has begun to write.
    transferring: Some source has begun to write, and not all have finished.
    success: Every source has reported `Sent`, and together they covered every layer and head.
    failed: The room has failed, and is telling its sources so. Its hold decides when the blocks are free.
"""

from collections.abc import Iterator, Sequence

from ...events.event import Failure
from ...events.peers import is_peer, name_of
from .. import FAILED, NEW, STAY, Effect, Entity, Expired, State, edge, ignore, reject, replace
from ..effects import NODE, Send, Submit
from ..machine import BuiltInMachine, Machine
from ..peer.machine import PeerGone, PeerSilent
from .hold import HOLD, Held, Recall, Release
from .protocol import (
    BOOTSTRAPPED,
    BOOTSTRAPPING,
    MAX_TOMBSTONES,
    NOTIFY_FAILURE_S,
    SUCCESS,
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
    deadlines_of,
    failure_from_close,
    failure_from_peer,
    hold_key,
    mark_closed,
    meet_timeout,
    queued_timeout,
)
from .receiver_data import HAS_DESTINATION, MET, SENT, BlocksNamed, OpenReceiver, ReceiverData


def _open_hold(room: Entity[ReceiverData], event: OpenReceiver) -> tuple[Effect]:
    held = Held(room.key, event.ticket, event.proof, event.drain_s)
    return (Submit(HOLD, hold_key(room.key, event.ticket), held),)


def _send_find(room: Entity[ReceiverData]) -> Effect:
    data = room.data
    heads = tuple([layout.heads for layout in data.terms.layouts])
    return Send(data.address, NODE, room.key, Find(data.ticket, data.terms.place, data.ranks, heads, data.group))


def _find_or_join(room: Entity[ReceiverData]) -> Iterator[Effect]:
    """Ask for the sources if they are unknown. Otherwise, send `Join` to each source that still lacks something."""
    data = room.data
    if not data.sources:
        yield _send_find(room)
    needed = MET if data.destination is None else HAS_DESTINATION
    for source, ranks, step in zip(data.sources, data.ranks_by_source, data.reached, strict=True):
        if step < needed:
            yield Send(source, "sender", room.key, Join(data.ticket, data.terms, data.destination, ranks))


def describe_wait(room: Entity[ReceiverData]) -> str:
    """Return what an unfinished receiver waits for, and from whom, as the words that follow "waits for"."""
    if room.state == BOOTSTRAPPING:
        return _describe_unmet(room.data)
    return f"{RECEIVER.states[room.state].waits_for}; its source is {', '.join(map(name_of, room.data.sources))}"


def _describe_unmet(room: ReceiverData) -> str:
    if room.sources:
        unmet = [name_of(source) for source, step in zip(room.sources, room.reached, strict=True) if step < MET]
        return f"{', '.join(unmet)} to open the room"
    if room.missing:
        return f"ranks {list(room.missing)} to report to their leader at {room.address}"
    return (
        f"the sender to open the room; its source is {room.address}, but nothing has answered at that address."
        " Check that a node listens there, and that it can dial this node's address"
    )


def _meet_failure(room: ReceiverData, event: Expired) -> Failure:
    return Failure("deadline", f"waited {event.after_s:g} s for {_describe_unmet(room)}")


def _coverage_failure(room: ReceiverData, _: Sent) -> Failure:
    layout = room.unfilled_pool()
    assert layout is not None
    message = f"pool {layout.pool!r}: the sending ranks do not hold each layer and head once; check their Shard(...)"
    return Failure("layout_mismatch", message)


def _on_success(room: Entity[ReceiverData]) -> Iterator[Effect]:
    yield Submit(HOLD, hold_key(room.key, room.data.ticket), Release("every byte landed"))
    for source in room.data.sources:
        yield Send(source, "sender", room.key, Received(room.data.ticket))


def _abort_of(room: Entity[ReceiverData]) -> Abort:
    assert room.failure is not None
    return Abort(room.data.ticket, room.failure, room.data.terms.place.rank)


def _recall_blocks(room: Entity[ReceiverData]) -> Iterator[Effect]:
    """On failure, give the hold the sources that may still write. If no blocks were named, release the hold."""
    data = room.data
    writers = tuple(s for s, step in zip(data.sources, data.reached, strict=True) if step < SENT)
    event = Recall(writers, _abort_of(room)) if data.destination else Release("no blocks were named")
    yield Submit(HOLD, hold_key(room.key, data.ticket), event)


def _notify_failure(room: Entity[ReceiverData], _: object = None) -> Iterator[Effect]:
    """Send `Abort` to each source that does not know of the failure, and keep looking for unknown sources."""
    data = room.data
    for peer in data.unnotified_peers():
        if not data.sources:
            yield _send_find(room)
        # The address is that of rank 0, which is a source only for group 0.
        if data.sources or not data.group:
            yield Send(peer, "sender", room.key, _abort_of(room))


def _awaited_sources(room: Entity[ReceiverData]) -> Sequence[str]:
    """Return the peers whose liveness matters to the room. A bare address names no peer, so it is not watched."""
    data = room.data
    if room.state == SUCCESS or not (data.sources or is_peer(data.address)):
        return ()
    return data.unnotified_peers() if room.state == FAILED else data.sources or (data.address,)


def _acknowledge(room: Entity[ReceiverData], event: Abort) -> tuple[Effect]:
    return (Send(event.sender, "sender", room.key, AbortHeard(event.ticket)),)


def _repeat_success(room: Entity[ReceiverData], event: Sent) -> tuple[Effect]:
    return (Send(event.sender, "sender", room.key, Received(event.ticket)),)


def _repeat_failure(room: Entity[ReceiverData], event: Sent) -> tuple[Effect]:
    return (Send(event.sender, "sender", room.key, _abort_of(room)),)


def _reply_unknown_room(room: Entity[ReceiverData], event: Met | Sent) -> tuple[Effect]:
    """Abort a sender that is serving a ticket which this receiver does not have."""
    failure = Failure("stale", "the receiver no longer knows this room")
    return (Send(event.sender, "sender", room.key, Abort(event.ticket, failure)),)


def _keep_open(room: Entity[ReceiverData]) -> bool:
    """Return whether a finished room still waits for its owner's close, or to notify a source."""
    if room.state == SUCCESS:
        return not (room.data.closed or room.data.closes_itself)
    return not room.data.closed or bool(room.data.unnotified_peers())


def _next_chunk_timeout(room: Entity[ReceiverData]) -> float:
    return queued_timeout(room) + deadlines_of(room.data.terms).progress


_UNFINISHED = (BOOTSTRAPPING, BOOTSTRAPPED, WAITING_FOR_INPUT, TRANSFERRING)
_OPENED = (*_UNFINISHED, SUCCESS, FAILED)
_FOREIGN = "another ticket, or not one of its sources"
_next_state = ReceiverData.next_state

# fmt: off
RECEIVER: Machine[ReceiverData] = BuiltInMachine(
    "receiver",
    data=ReceiverData,
    states=[
        State(BOOTSTRAPPING,     rank=1, deadline=meet_timeout,   owes=_find_or_join,
              waits_for="its source to answer, and the sender to open the room"),
        State(BOOTSTRAPPED,      rank=2, deadline=queued_timeout, waits_for="the receiving engine to name its blocks"),
        State(WAITING_FOR_INPUT, rank=3, deadline=queued_timeout, owes=_find_or_join,
              waits_for="the sender's first chunk"),
        # Only the sender knows when bytes are outstanding, so it keeps the progress deadline for both sides.
        State(TRANSFERRING,      rank=4, deadline=_next_chunk_timeout, owes=_find_or_join,
              waits_for="the sender's remaining blocks"),
        State(SUCCESS, final=True, entered=_on_success),
        State(FAILED,  final=True, entered=_recall_blocks, owes=_notify_failure, deadline=NOTIFY_FAILURE_S),
    ],
    edges=[
        # Events from the owner.
        edge(NEW, OpenReceiver, BOOTSTRAPPING, apply=ReceiverData.open, react=_open_hold),
        reject(_OPENED, OpenReceiver, "the room exists"),
        edge(BOOTSTRAPPING, BlocksNamed, BOOTSTRAPPING,
             when=ReceiverData.lacks_blocks, apply=ReceiverData.set_destination),
        edge(BOOTSTRAPPED, BlocksNamed, WAITING_FOR_INPUT, apply=ReceiverData.set_destination),
        edge((*_UNFINISHED, SUCCESS), OwnerAborted, FAILED),
        edge(_UNFINISHED, Closed, FAILED, apply=mark_closed, failure=failure_from_close),
        edge((SUCCESS, FAILED), Closed, STAY, apply=mark_closed),

        # Messages from the sources, on the way to success.
        edge(BOOTSTRAPPING, Found, BOOTSTRAPPING, when=ReceiverData.ends_lookup, apply=ReceiverData.set_sources),
        edge(BOOTSTRAPPING, Found, STAY, when=ReceiverData.changes_missing, apply=ReceiverData.set_missing),
        ignore(BOOTSTRAPPING, Found, "repeated"),
        ignore(NEW, Met, "no such room", react=_reply_unknown_room),
        ignore(NEW, Sent, "no such room", react=_reply_unknown_room),
        ignore(_OPENED, Met, _FOREIGN, when=ReceiverData.is_foreign, react=_reply_unknown_room),
        ignore(_OPENED, Sent, _FOREIGN, when=ReceiverData.is_foreign, react=_reply_unknown_room),
        ignore(_OPENED, Writing, _FOREIGN, when=ReceiverData.is_foreign),
        reject(_UNFINISHED, Writing, "no blocks were named", when=ReceiverData.lacks_blocks),
        reject(_UNFINISHED, Sent, "no blocks were named", when=ReceiverData.lacks_blocks),
        edge(BOOTSTRAPPING, Met, (STAY, BOOTSTRAPPED, WAITING_FOR_INPUT, TRANSFERRING),
             apply=ReceiverData.record_met, choose=_next_state),
        edge((WAITING_FOR_INPUT, TRANSFERRING), Met, STAY, apply=ReceiverData.record_met),
        edge(BOOTSTRAPPING, Writing, (STAY, TRANSFERRING), apply=ReceiverData.record_writing, choose=_next_state),
        edge((WAITING_FOR_INPUT, TRANSFERRING), Writing, TRANSFERRING, apply=ReceiverData.record_writing),
        edge(BOOTSTRAPPING, Sent, (STAY, TRANSFERRING, SUCCESS, FAILED),
             apply=ReceiverData.record_sent, choose=_next_state, failure=_coverage_failure),
        edge(WAITING_FOR_INPUT, Sent, (TRANSFERRING, SUCCESS, FAILED),
             apply=ReceiverData.record_sent, choose=_next_state, failure=_coverage_failure),
        edge(TRANSFERRING, Sent, (STAY, SUCCESS, FAILED),
             apply=ReceiverData.record_sent, choose=_next_state, failure=_coverage_failure),
        ignore(SUCCESS, Sent, "already success", react=_repeat_success),
        ignore(FAILED, Sent, "already failed", react=_repeat_failure),

        # Failures.
        edge((BOOTSTRAPPING, FAILED), NotFound, FAILED,
             when=ReceiverData.ends_lookup, apply=ReceiverData.mark_not_found),
        edge(FAILED, Found, STAY, when=ReceiverData.ends_lookup, apply=ReceiverData.set_sources, react=_notify_failure),
        ignore(NEW, Abort, "no such room", react=_acknowledge),
        ignore(_OPENED, Abort, _FOREIGN, when=ReceiverData.is_foreign, react=_acknowledge),
        edge(_UNFINISHED, Abort, FAILED,
             apply=ReceiverData.mark_notified, failure=failure_from_peer, react=_acknowledge),
        ignore(SUCCESS, Abort, "a peer cannot undo success", react=_acknowledge),
        edge(FAILED, Abort, STAY, apply=ReceiverData.mark_notified, react=_acknowledge),
        ignore(FAILED, AbortHeard, _FOREIGN, when=ReceiverData.has_other_ticket),
        edge(FAILED, AbortHeard, STAY, apply=ReceiverData.mark_notified),
        edge(BOOTSTRAPPING, Expired, FAILED, failure=_meet_failure),
        edge(FAILED, Expired, STAY, apply=ReceiverData.stop_notifying),
        edge(_UNFINISHED, PeerSilent, FAILED),
        edge(_UNFINISHED, PeerGone, FAILED),
        edge(FAILED, PeerGone, STAY, apply=ReceiverData.stop_notifying_peer),
    ],
    keep_open=_keep_open,
    shed=lambda room: replace(room, metadata=None),
    watched_peers=_awaited_sources,
    survives_restart=False,
    tombstone_s=TOMBSTONE_S,
    max_tombstones=MAX_TOMBSTONES,
)
# fmt: on
