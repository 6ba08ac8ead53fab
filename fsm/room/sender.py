"""The table of the sender machine: the side of a room that has the blocks and does the writing.

States:
    parked: A receiver has joined, but the local owner has not opened the room.
    bootstrapping: The owner has opened the room, and some receiving rank has not joined.
    bootstrapped: Every receiving rank has joined, and some have not sent a destination.
    waiting_for_input: Every destination is known, and nothing has been written yet.
    transferring: At least one write is outstanding.
    between_chunks: Every write so far has landed, and the owner has more chunks to give.
    sent: Every write has landed. The source blocks are released, and the receivers' verdicts are awaited.
    success: Every receiving rank has answered `Received`.
    failed: The room has failed. It stays open until its writes have ended and the receivers know.
"""

from collections.abc import Iterable, Iterator

from ...events.event import Failure
from .. import FAILED, NEW, STAY, Effect, Entity, Expired, Send, State, Submit, edge, ignore, reject, replace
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
    Announce,
    Closed,
    Drained,
    Join,
    Met,
    OwnerAborted,
    Received,
    Sent,
    Write,
    Writing,
    deadlines_of,
    failure_from_close,
    failure_from_peer,
    hold_key,
    mark_closed,
    meet_timeout,
    queued_timeout,
)
from .sender_data import BETWEEN_CHUNKS, PARKED, SENT, Chunk, Declined, OpenSender, SenderData, WriteFailed, Written

OUT_OF_STEP = "its layers have not all come equally far"
"""The reason for rejecting a chunk whose layers are at different positions in the request."""
_CLASH = Failure("id_clash", "another receiver already has this room id and attempt")


def _submit_to_hold(room: Entity[SenderData], event: Held | Release | Recall) -> Effect:
    return Submit(HOLD, hold_key(room.key, room.data.ticket), event)


def _send_met(room: Entity[SenderData], join: Join) -> Effect:
    return Send(join.sender, "receiver", room.key, Met(join.ticket, join.destination is not None))


def _on_open(room: Entity[SenderData], event: OpenSender) -> Iterator[Effect]:
    """Open the hold, and answer the receivers that joined while the room was parked."""
    yield _submit_to_hold(room, Held(room.key, event.ticket, "writes_ended", event.drain_s))
    if room.state == FAILED:
        yield _submit_to_hold(room, Release("it failed as it opened"))
    else:
        for joined in room.data.seats:
            yield _send_met(room, joined.join)


def _answer_join(room: Entity[SenderData], event: Join) -> Iterator[Effect]:
    joined = room.data.joined_rank(event)
    if joined is not None and room.state not in (PARKED, FAILED):
        yield _send_met(room, joined.join)


def _answer_unless_writing(room: Entity[SenderData], event: Join) -> Iterable[Effect]:
    """Answer a `Join` with `Met`, unless the room has just sent `Writing` or `Sent`, which imply it."""
    return () if room.state in (TRANSFERRING, SENT) else _answer_join(room, event)


def _send_abort(room: Entity[SenderData], event: Join) -> Iterator[Effect]:
    """Answer a `Join` with the room's failure. A healthy room refuses only a receiver that clashes with another."""
    yield Send(event.sender, "receiver", room.key, Abort(event.ticket, room.failure or _CLASH))


def announce_writing(room: Entity[SenderData], _: object = None) -> Iterator[Effect]:
    """Tell the receivers that bytes are moving, which restarts their deadlines."""
    if room.state != SENT:
        for joined in room.data.seats:
            yield Send(joined.join.sender, "receiver", room.key, Writing(joined.join.ticket))


def _start_writing(room: Entity[SenderData]) -> Iterator[Effect]:
    """Issue the outstanding writes, and announce them if they are the room's first.

    A write is never re-sent, because the transport is local and no room survives a restart.
    """
    yield from (writes := room.data.all_writes())
    if len(writes) == room.data.writes_issued:
        for joined in room.data.seats:
            yield Announce(joined.join.sender, "receiver", room.key, Writing(joined.join.ticket), room.data.ticket)


def _write_chunk(room: Entity[SenderData], _: Chunk) -> list[Write]:
    return room.data.writes_of_last_chunk()


def _release_source(room: Entity[SenderData]) -> tuple[Effect]:
    return (_submit_to_hold(room, Release("every write ended")),)


def _notify_sent(room: Entity[SenderData]) -> Iterator[Effect]:
    for joined in room.data.seats:
        if not joined.ended:
            sent = Sent(joined.join.ticket, room.data.metadata, room.data.shares_for(joined.join))
            yield Send(joined.join.sender, "receiver", room.key, sent)


def _notify_failure(room: Entity[SenderData]) -> Iterator[Effect]:
    for joined in room.data.seats:
        if not joined.ended:
            yield from _send_abort(room, joined.join)


def _stop_writing(room: Entity[SenderData]) -> Iterator[Effect]:
    """On failure, have the hold cancel the outstanding writes. If there are none, the room has already drained."""
    if room.data.writes:
        yield _submit_to_hold(room, Recall())
    else:
        yield from _release_if_drained(room)


def _release_if_drained(room: Entity[SenderData], _: object = None) -> Iterator[Effect]:
    """If a failed room has no write left, release its source blocks and tell the receivers."""
    if not room.data.writes:
        if room.data.ticket:
            yield from _release_source(room)
        for joined in room.data.seats:
            yield from _notify_drained(room, joined.join)


def _notify_drained(room: Entity[SenderData], message: Join | Abort) -> Iterator[Effect]:
    """Send `Drained` to that receiver's hold, unless a write to that receiver may still land."""
    joined = room.data.joined_rank(message)
    if joined is None or not (room.data.writes or joined.in_doubt):
        yield Send(message.sender, HOLD, hold_key(room.key, message.ticket), Drained())


def _acknowledge(room: Entity[SenderData], event: Abort) -> Iterator[Effect]:
    yield Send(event.sender, "receiver", room.key, AbortHeard(event.ticket))


def _acknowledge_and_drain(room: Entity[SenderData], event: Abort) -> Iterator[Effect]:
    yield from _acknowledge(room, event)
    yield from _notify_drained(room, event)


def _parked_timeout(room: Entity[SenderData]) -> float:
    return deadlines_of(room.data.seats[0].join.terms).meet


def _progress_timeout(room: Entity[SenderData]) -> float:
    theirs = [deadlines_of(joined.join.terms).progress for joined in room.data.seats]
    return min(deadlines_of(room.data.terms).progress, *theirs)


def _mismatch(room: SenderData, _: object) -> Failure:
    assert room.problem is not None
    return room.problem


def _meet_failure(room: SenderData, event: Expired) -> Failure:
    absent = sorted(set(room.seats[0].join.ranks if room.seats else ()) - {j.join.rank for j in room.seats})
    who = f"receiving ranks {absent}" if absent else "the receiver"
    return Failure("deadline", f"waited {event.after_s:g} s for {who} to open the room")


def _state_after_received(room: SenderData) -> str:
    return SUCCESS if all(joined.ended for joined in room.seats) else STAY


def _keep_open(room: Entity[SenderData]) -> bool:
    """Return whether a finished room still waits for a write, for its owner's close, or to notify a receiver."""
    data = room.data
    if data.writes or (data.ticket and not (data.closed or (data.closes_itself and room.state == SUCCESS))):
        return True
    return room.state == FAILED and not all(joined.ended for joined in data.seats)


def _awaited_receivers(room: Entity[SenderData]) -> list[str]:
    return [joined.join.sender for joined in room.data.seats if not joined.ended]


_TAKING_INPUT = (BOOTSTRAPPING, BOOTSTRAPPED, WAITING_FOR_INPUT, TRANSFERRING, BETWEEN_CHUNKS)
_OWNED = (*_TAKING_INPUT, SENT)
_UNFINISHED = (PARKED, *_OWNED)
_FINAL = (SUCCESS, FAILED)
_WITH_DESTINATIONS = (WAITING_FOR_INPUT, TRANSFERRING, SENT, FAILED)
_next_state = SenderData.next_state

# A missed deadline puts `waits_for` into the failure that both sides get, so each text names the side that it means.
# fmt: off
SENDER: Machine[SenderData] = BuiltInMachine(
    "sender",
    data=SenderData,
    states=[
        State(PARKED,            rank=0, deadline=_parked_timeout,
              waits_for="the sending engine to open a room that a receiver has asked for"),
        State(BOOTSTRAPPING,     rank=1, deadline=meet_timeout,   waits_for="the receiver to open the room"),
        State(BOOTSTRAPPED,      rank=2, deadline=queued_timeout, waits_for="the receiver to name its blocks"),
        State(WAITING_FOR_INPUT, rank=3, deadline=queued_timeout, waits_for="the sending engine's first chunk"),
        State(TRANSFERRING,      rank=4, deadline=_progress_timeout, waits_for="a write to land",
              entered=_start_writing),
        State(BETWEEN_CHUNKS,    rank=4, deadline=queued_timeout, waits_for="the sending engine's next chunk"),
        State(SENT,              rank=5, deadline=queued_timeout, waits_for="the receiver to confirm the transfer",
              owes=_notify_sent, entered=_release_source),
        State(SUCCESS, final=True),
        State(FAILED,  final=True, entered=_stop_writing, owes=_notify_failure, deadline=NOTIFY_FAILURE_S),
    ],
    edges=[
        # Events from the owner.
        edge(NEW, OpenSender, BOOTSTRAPPING, apply=SenderData.open, react=_on_open),
        edge(PARKED, OpenSender, (BOOTSTRAPPING, BOOTSTRAPPED, WAITING_FOR_INPUT, FAILED),
             apply=SenderData.open, choose=_next_state, failure=_mismatch, react=_on_open),
        edge(FAILED, OpenSender, STAY, when=SenderData.is_unopened, apply=SenderData.record_opening, react=_on_open),
        reject((*_OWNED, *_FINAL), OpenSender, "the room exists"),
        edge((NEW, PARKED), Declined, FAILED),
        reject((*_OWNED, SUCCESS), Chunk, "the last chunk was already sent", when=SenderData.has_last_chunk),
        reject(_TAKING_INPUT, Chunk, OUT_OF_STEP, when=SenderData.is_out_of_step),
        edge((BOOTSTRAPPING, BOOTSTRAPPED), Chunk, STAY, apply=SenderData.add_chunk),
        edge(WAITING_FOR_INPUT, Chunk, (WAITING_FOR_INPUT, TRANSFERRING, SENT, FAILED),
             apply=SenderData.add_chunk, choose=_next_state, failure=_mismatch),
        edge(BETWEEN_CHUNKS, Chunk, (BETWEEN_CHUNKS, TRANSFERRING, SENT, FAILED),
             apply=SenderData.add_chunk, choose=_next_state, failure=_mismatch),
        # A new chunk does not show that bytes are moving, so STAY leaves the progress deadline running.
        edge(TRANSFERRING, Chunk, (STAY, FAILED),
             apply=SenderData.add_chunk, choose=_next_state, failure=_mismatch, react=_write_chunk),
        edge((*_OWNED, SUCCESS), OwnerAborted, FAILED),
        edge(_OWNED, Closed, FAILED, apply=mark_closed, failure=failure_from_close),
        edge(_FINAL, Closed, STAY, apply=mark_closed),

        # Reports from the transport.
        edge(TRANSFERRING, Written, (TRANSFERRING, BETWEEN_CHUNKS, SENT),
             when=SenderData.is_outstanding, apply=SenderData.end_write, choose=_next_state, react=announce_writing),
        edge(TRANSFERRING, WriteFailed, FAILED, when=SenderData.is_outstanding, apply=SenderData.fail_write),
        edge(FAILED, Written, STAY,
             when=SenderData.is_outstanding, apply=SenderData.end_write, react=_release_if_drained),
        edge(FAILED, WriteFailed, STAY,
             when=SenderData.is_outstanding, apply=SenderData.fail_write, react=_release_if_drained),

        # Messages from the receivers, on the way to success.
        edge(NEW, Join, PARKED, apply=SenderData.add_join),
        edge(PARKED, Join, STAY, when=SenderData.is_new_join, apply=SenderData.add_join),
        edge(BOOTSTRAPPING, Join, (STAY, BOOTSTRAPPED, *_WITH_DESTINATIONS),
             when=SenderData.is_new_join, apply=SenderData.add_join, choose=_next_state, failure=_mismatch,
             react=_answer_unless_writing),
        edge(BOOTSTRAPPED, Join, (STAY, *_WITH_DESTINATIONS),
             when=SenderData.is_new_join, apply=SenderData.add_join, choose=_next_state, failure=_mismatch,
             react=_answer_unless_writing),
        ignore((*_UNFINISHED, SUCCESS), Join, "repeated", when=SenderData.has_joined, react=_answer_join),
        ignore(FAILED, Join, "already failed", when=SenderData.has_joined, react=_send_abort),
        edge((*_UNFINISHED, *_FINAL), Join, STAY, apply=SenderData.refuse_ticket, react=_send_abort),
        edge(SENT, Received, (STAY, SUCCESS),
             when=SenderData.has_joined, apply=SenderData.mark_ended, choose=_state_after_received),

        # Failures. An `Abort` that overtakes its `Join` creates the room as failed, so that the `Join` is refused.
        edge(_UNFINISHED, Abort, FAILED,
             when=SenderData.has_joined, apply=SenderData.mark_ended, failure=failure_from_peer, react=_acknowledge),
        edge((NEW, PARKED, BOOTSTRAPPING), Abort, FAILED,
             when=SenderData.can_join, apply=SenderData.refuse_ticket, failure=failure_from_peer,
             react=_acknowledge_and_drain),
        ignore(SUCCESS, Abort, "a peer cannot undo success", when=SenderData.has_joined, react=_acknowledge_and_drain),
        edge(FAILED, Abort, STAY,
             when=SenderData.has_joined, apply=SenderData.mark_ended, react=_acknowledge_and_drain),
        edge((*_UNFINISHED, *_FINAL), Abort, STAY, apply=SenderData.refuse_ticket, react=_acknowledge_and_drain),
        edge(FAILED, AbortHeard, STAY, when=SenderData.has_joined, apply=SenderData.mark_ended),
        edge(BOOTSTRAPPING, Expired, FAILED, failure=_meet_failure),
        edge(FAILED, Expired, STAY, apply=SenderData.stop_notifying),
        edge(FAILED, PeerGone, STAY, apply=SenderData.stop_notifying_peer),
        edge(_UNFINISHED, PeerSilent, FAILED),
        edge(_UNFINISHED, PeerGone, FAILED),
    ],
    keep_open=_keep_open,
    shed=lambda room: replace(room, sent=(), rows=(), unissued=(), more_unissued=(), metadata=None),
    watched_peers=_awaited_receivers,
    survives_restart=False,
    tombstone_s=TOMBSTONE_S,
    max_tombstones=MAX_TOMBSTONES,
)
# fmt: on
