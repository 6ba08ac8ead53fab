"""The sending side of a room. It always does the writing."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from ...events.event import Failure
from ..effects import Send, Submit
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
    Drained,
    Join,
    Met,
    OwnerAborted,
    Received,
    Sent,
    Write,
    Writing,
    blame_sender,
    closed_early,
    deadlines_of,
    hold_key,
)
from .sender_data import BETWEEN_CHUNKS, PARKED, SENT, Chunk, Declined, OpenSender, SenderData, WriteFailed, Written

OUT_OF_STEP = "its layers have not all come equally far"
_CLASH = Failure("id_clash", "another receiver already has this room id and attempt")


def _tell_hold(room: Entity[SenderData], event: Held | Release | Recall) -> Effect:
    return Submit(HOLD, hold_key(room.key, room.data.ticket), event)


def _met(room: Entity[SenderData], join: Join) -> Effect:
    return Send(join.sender, "receiver", room.key, Met(join.ticket, join.destination is not None))


def _open(room: Entity[SenderData], event: OpenSender) -> Iterator[Effect]:
    yield _tell_hold(room, Held(room.key, event.ticket, "writes_ended", event.drain_s))
    if room.state == FAILED:
        yield _tell_hold(room, Release("it failed as it opened"))
    else:
        for seat in room.data.seats:
            yield _met(room, seat.join)


def _welcome(room: Entity[SenderData], event: Join) -> Iterator[Effect]:
    seat = room.data.seat_of(event)
    if seat is not None and room.state not in (PARKED, FAILED):
        yield _met(room, seat.join)


def _welcome_unless_writing(room: Entity[SenderData], event: Join) -> Iterable[Effect]:
    """Entering those states has just told the receiver more than `Met` would."""
    return () if room.state in (TRANSFERRING, SENT) else _welcome(room, event)


def _refuse(room: Entity[SenderData], event: Join) -> Iterator[Effect]:
    yield Send(event.sender, "receiver", room.key, Abort(event.ticket, room.failure or _CLASH))


def announce_writing(room: Entity[SenderData], _: object = None) -> Iterator[Effect]:
    """Tells the receivers that bytes are moving, so that their deadlines start afresh."""
    if room.state != SENT:
        for seat in room.data.seats:
            yield Send(seat.join.sender, "receiver", room.key, Writing(seat.join.ticket))


def _start_writing(room: Entity[SenderData]) -> Iterator[Effect]:
    """Each write is issued once. It needs no re-send, because the transport is local and no room survives a restart."""
    yield from (writes := room.data.all_writes())
    if len(writes) == room.data.writes_issued:
        yield from announce_writing(room)


def _write_chunk(room: Entity[SenderData], _: Chunk) -> list[Write]:
    return room.data.writes_of_last_chunk()


def _release_source(room: Entity[SenderData]) -> tuple[Effect]:
    return (_tell_hold(room, Release("every write ended")),)


def _tell_sent(room: Entity[SenderData]) -> Iterator[Effect]:
    for seat in room.data.seats:
        if not seat.ended:
            sent = Sent(seat.join.ticket, room.data.metadata, room.data.shares_for(seat.join))
            yield Send(seat.join.sender, "receiver", room.key, sent)


def _tell_failure(room: Entity[SenderData]) -> Iterator[Effect]:
    for seat in room.data.seats:
        if not seat.ended:
            yield from _refuse(room, seat.join)


def _stop_writing(room: Entity[SenderData]) -> Iterator[Effect]:
    if room.data.writes:
        yield _tell_hold(room, Recall())
    else:
        yield from _release_if_drained(room)


def _release_if_drained(room: Entity[SenderData], _: object = None) -> Iterator[Effect]:
    if not room.data.writes:
        if room.data.ticket:
            yield from _release_source(room)
        for seat in room.data.seats:
            yield from _tell_drained(room, seat.join)


def _tell_drained(room: Entity[SenderData], about: Join | Abort) -> Iterator[Effect]:
    seat = room.data.seat_of(about)
    if seat is None or not (room.data.writes or seat.in_doubt):
        yield Send(about.sender, HOLD, hold_key(room.key, about.ticket), Drained())


def _acknowledge(room: Entity[SenderData], event: Abort) -> Iterator[Effect]:
    yield Send(event.sender, "receiver", room.key, AbortHeard(event.ticket))


def _acknowledge_and_drain(room: Entity[SenderData], event: Abort) -> Iterator[Effect]:
    yield from _acknowledge(room, event)
    yield from _tell_drained(room, event)


def _parked(room: Entity[SenderData]) -> float:
    return deadlines_of(room.data.seats[0].join.terms).meet


def _meet(room: Entity[SenderData]) -> float:
    return deadlines_of(room.data.terms).meet


def _queued(room: Entity[SenderData]) -> float:
    return deadlines_of(room.data.terms).queued


def _progress(room: Entity[SenderData]) -> float:
    theirs = [deadlines_of(seat.join.terms).progress for seat in room.data.seats]
    return min(deadlines_of(room.data.terms).progress, *theirs)


def _problem(room: SenderData, _: object) -> Failure:
    assert room.problem is not None
    return room.problem


def _never_met(room: SenderData, event: Expired) -> Failure:
    absent = sorted(set(room.seats[0].join.ranks if room.seats else ()) - {seat.join.rank for seat in room.seats})
    who = f"receiving ranks {absent}" if absent else "the receiver"
    return Failure("deadline", f"waited {event.after_s:g} s for {who} to open the room")


def _after_receipt(room: SenderData) -> str:
    return SUCCESS if all(seat.ended for seat in room.seats) else STAY


def _keep_open(room: Entity[SenderData]) -> bool:
    data = room.data
    if data.writes or (data.ticket and not data.closed):
        return True
    return room.state == FAILED and not all(seat.ended for seat in data.seats)


def _receivers(room: Entity[SenderData]) -> list[str]:
    return [s.join.sender for s in room.data.seats if not s.ended]


_TAKING_INPUT = (BOOTSTRAPPING, BOOTSTRAPPED, WAITING_FOR_INPUT, TRANSFERRING, BETWEEN_CHUNKS)
_OWNED = (*_TAKING_INPUT, SENT)
_UNFINISHED = (PARKED, *_OWNED)
_FINAL = (SUCCESS, FAILED)
_DESTINED = (WAITING_FOR_INPUT, TRANSFERRING, SENT, FAILED)
_phase = SenderData.phase

# fmt: off
SENDER: Machine[SenderData] = BuiltInMachine(
    "sender",
    data=SenderData,
    states=[
        State(PARKED,            rank=0, deadline=_parked, waits_for="the sender to open the room"),
        State(BOOTSTRAPPING,     rank=1, deadline=_meet,   waits_for="the receiver to open the room"),
        State(BOOTSTRAPPED,      rank=2, deadline=_queued, waits_for="the receiver to name its blocks"),
        State(WAITING_FOR_INPUT, rank=3, deadline=_queued, waits_for="its own engine's first chunk"),
        State(TRANSFERRING,      rank=4, deadline=_progress, waits_for="a write to land", entered=_start_writing),
        State(BETWEEN_CHUNKS,    rank=4, deadline=_queued, waits_for="its own engine's next chunk"),
        State(SENT,              rank=5, deadline=_queued, waits_for="the receiver's verdict",
              owes=_tell_sent, entered=_release_source),
        State(SUCCESS, final=True),
        State(FAILED,  final=True, entered=_stop_writing, owes=_tell_failure, deadline=TELL_FAILURE_S),
    ],
    edges=[
        # The owner
        edge(NEW, OpenSender, BOOTSTRAPPING, apply=SenderData.opened, react=_open),
        edge(PARKED, OpenSender, (BOOTSTRAPPING, BOOTSTRAPPED, WAITING_FOR_INPUT, FAILED),
             apply=SenderData.opened, choose=_phase, failure=_problem, react=_open),
        edge(FAILED, OpenSender, STAY, when=SenderData.is_unopened, apply=SenderData.opened_failed, react=_open),
        reject((*_OWNED, *_FINAL), OpenSender, "the room exists"),
        edge((NEW, PARKED), Declined, FAILED),
        reject((*_OWNED, SUCCESS), Chunk, "the last chunk was already sent", when=SenderData.has_ended_input),
        reject(_TAKING_INPUT, Chunk, OUT_OF_STEP, when=SenderData.is_out_of_step),
        edge((BOOTSTRAPPING, BOOTSTRAPPED), Chunk, STAY, apply=SenderData.with_chunk),
        edge(WAITING_FOR_INPUT, Chunk, (WAITING_FOR_INPUT, TRANSFERRING, SENT, FAILED),
             apply=SenderData.with_chunk, choose=_phase, failure=_problem),
        edge(BETWEEN_CHUNKS, Chunk, (BETWEEN_CHUNKS, TRANSFERRING, SENT, FAILED),
             apply=SenderData.with_chunk, choose=_phase, failure=_problem),
        # More input is not progress, so this edge leaves the deadline running.
        edge(TRANSFERRING, Chunk, (STAY, FAILED),
             apply=SenderData.with_chunk, choose=_phase, failure=_problem, react=_write_chunk),
        edge((*_OWNED, SUCCESS), OwnerAborted, FAILED),
        edge(_OWNED, Closed, FAILED, apply=SenderData.closed_by_owner, failure=closed_early),
        edge(_FINAL, Closed, STAY, apply=SenderData.closed_by_owner),

        # The transport
        edge(TRANSFERRING, Written, (TRANSFERRING, BETWEEN_CHUNKS, SENT),
             when=SenderData.awaits, apply=SenderData.written, choose=_phase, react=announce_writing),
        edge(TRANSFERRING, WriteFailed, FAILED, when=SenderData.awaits, apply=SenderData.write_failed),
        edge(FAILED, Written, STAY, when=SenderData.awaits, apply=SenderData.written, react=_release_if_drained),
        edge(FAILED, WriteFailed, STAY, when=SenderData.awaits, apply=SenderData.write_failed, react=_release_if_drained),

        # The receivers, on the way to success
        edge(NEW, Join, PARKED, apply=SenderData.joined),
        edge(PARKED, Join, STAY, when=SenderData.learns_from, apply=SenderData.joined),
        edge(BOOTSTRAPPING, Join, (STAY, BOOTSTRAPPED, *_DESTINED),
             when=SenderData.learns_from, apply=SenderData.joined, choose=_phase, failure=_problem,
             react=_welcome_unless_writing),
        edge(BOOTSTRAPPED, Join, (STAY, *_DESTINED),
             when=SenderData.learns_from, apply=SenderData.joined, choose=_phase, failure=_problem,
             react=_welcome_unless_writing),
        ignore((*_UNFINISHED, SUCCESS), Join, "repeated", when=SenderData.is_seated, react=_welcome),
        ignore(FAILED, Join, "already failed", when=SenderData.is_seated, react=_refuse),
        edge((*_UNFINISHED, *_FINAL), Join, STAY, apply=SenderData.turning_away, react=_refuse),
        edge(SENT, Received, (STAY, SUCCESS), when=SenderData.is_seated, apply=SenderData.heard_end, choose=_after_receipt),

        # Failure. An abort that overtakes its Join opens the room, so that the Join finds it failed.
        edge(_UNFINISHED, Abort, FAILED,
             when=SenderData.is_seated, apply=SenderData.heard_end, failure=blame_sender, react=_acknowledge),
        edge((NEW, PARKED, BOOTSTRAPPING), Abort, FAILED,
             when=SenderData.has_vacancy_for, apply=SenderData.turning_away, failure=blame_sender,
             react=_acknowledge_and_drain),
        ignore(SUCCESS, Abort, "a peer cannot undo success", when=SenderData.is_seated, react=_acknowledge_and_drain),
        edge(FAILED, Abort, STAY, when=SenderData.is_seated, apply=SenderData.heard_end, react=_acknowledge_and_drain),
        edge((*_UNFINISHED, *_FINAL), Abort, STAY, apply=SenderData.turning_away, react=_acknowledge_and_drain),
        edge(FAILED, AbortHeard, STAY, when=SenderData.is_seated, apply=SenderData.heard_end),
        edge(BOOTSTRAPPING, Expired, FAILED, failure=_never_met),
        edge(FAILED, Expired, STAY, apply=SenderData.given_up_telling),
        edge(FAILED, PeerGone, STAY, apply=SenderData.given_up_on),
        edge(_UNFINISHED, PeerSilent, FAILED),
        edge(_UNFINISHED, PeerGone, FAILED),
    ],
    keep_open=_keep_open,
    shed=lambda room: replace(room, sent=(), rows=(), unissued=(), more_unissued=(), metadata=None),
    watched_peers=_receivers,
    survives_restart=False,
    tombstone_s=TOMBSTONE_S,
    max_tombstones=MAX_TOMBSTONES,
)
# fmt: on
