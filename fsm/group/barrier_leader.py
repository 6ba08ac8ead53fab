"""One opening of a barrier, on its leader."""

from collections.abc import Iterator

from msgspec.structs import replace

from ...events.event import Event, Failure, Message, Value
from ...events.peers import incarnation_of
from ..effects import Send
from ..machine import BuiltInMachine, Machine
from ..peer.machine import PeerGone, PeersHungUp, PeerSilent
from ..table import FAILED, NEW, NO_DEADLINE, STAY, Data, Effect, Entity, Expired, Row, State, edge, ignore, reject
from .barrier_protocol import (
    LEADER_MACHINE,
    MEMBER_MACHINE,
    Broken,
    FromMember,
    Here,
    Progress,
    Released,
    Report,
    RollCall,
    Seated,
    Seconds,
    Withdraw,
)

JOINING, GATHERING, CONFIRMING, MET, RELEASED = "joining", "gathering", "confirming", "met", "released"

_FORGOTTEN = Failure("forgotten", "it ended so long ago that its leader has forgotten how")


class Lead(Event):
    members: tuple[str, ...]
    patience_s: Seconds


class Release(Event):
    data: bytes


class MemberSlot(Value):
    member: str
    peer: str = ""
    key: str = ""
    data: bytes | None = None
    confirmed: bool = False


Loss = PeerSilent | PeerGone | PeersHungUp


class BarrierLeaderData(Data):
    seats: tuple[MemberSlot, ...] = ()
    patience_s: float = 0.0
    answer: bytes | None = None
    lost: tuple[str, ...] = ()

    def led(self, event: Lead) -> "BarrierLeaderData":
        return BarrierLeaderData(tuple(map(MemberSlot, event.members)), event.patience_s)

    def reported(self, event: Report) -> "BarrierLeaderData":
        return self._with(MemberSlot(event.member, event.sender, event.seat, event.data))

    def confirmed(self, event: Here) -> "BarrierLeaderData":
        return self._with(replace(self._seat(event), confirmed=True))

    def answered(self, event: Release) -> "BarrierLeaderData":
        return replace(self, answer=event.data)

    def deserted(self, event: Withdraw) -> "BarrierLeaderData":
        return replace(self, lost=(event.member,))

    def bereft(self, event: Loss) -> "BarrierLeaderData":
        peers = event.peers if isinstance(event, PeersHungUp) else (event.failure.peer,)
        return replace(self, lost=tuple(seat.member for seat in self.seats if seat.peer in peers))

    def unconfirmed(self, _: Expired) -> "BarrierLeaderData":
        return replace(self, lost=tuple(seat.member for seat in self.seats if not seat.confirmed))

    def refusal(self, event: FromMember) -> Failure | None:
        if not any(seat.member == event.member for seat in self.seats):
            return Failure("not_a_member", f"{event.member} is not one of its {len(self.seats)} members")
        seat = self._seat(event)
        if seat.peer and (seat.peer, seat.key) != (event.sender, event.seat):
            return Failure(
                "duplicate", f"{event.member} has already joined, from {incarnation_of(seat.peer)}", seat.peer
            )
        return None

    def refuses(self, event: FromMember) -> bool:
        return self.refusal(event) is not None

    def is_old_news(self, event: Report) -> bool:
        seat = self._seat(event)
        return bool(seat.peer) and (event.data is None or seat.data is not None)

    def has_no_answer(self, _: Release) -> bool:
        return self.answer is None

    def missing(self) -> tuple[str, ...]:
        return tuple(seat.member for seat in self.seats if seat.data is None or seat.member in self.lost)

    def stage(self) -> str:
        if not all(seat.peer for seat in self.seats):
            return JOINING
        if any(seat.data is None for seat in self.seats):
            return GATHERING
        if not all(seat.confirmed for seat in self.seats):
            return CONFIRMING
        return MET if self.answer is None else RELEASED

    def without_arrivals(self) -> "BarrierLeaderData":
        return replace(self, seats=tuple(replace(seat, data=seat.data and b"") for seat in self.seats))

    def _seat(self, event: FromMember) -> MemberSlot:
        return next(seat for seat in self.seats if seat.member == event.member)

    def _with(self, changed: MemberSlot) -> "BarrierLeaderData":
        return replace(self, seats=tuple(changed if seat.member == changed.member else seat for seat in self.seats))


def _absent(barrier: BarrierLeaderData, event: Expired) -> Failure:
    absent = ", ".join(seat.member for seat in barrier.seats if not seat.peer)
    return Failure("deadline", f"{absent} did not join within {event.after_s:g} s")


def _unanswered(barrier: BarrierLeaderData, event: Expired) -> Failure:
    return Failure("deadline", f"{', '.join(barrier.lost)} did not answer within {event.after_s:g} s")


def _withdrawal(_: BarrierLeaderData, event: Withdraw) -> Failure:
    return Failure(event.failure.code, f"{event.member} gave up: {event.failure.message}", event.sender)


def _outcome(barrier: Entity[BarrierLeaderData]) -> Message:
    if barrier.state == RELEASED:
        return Released(barrier.data.answer or b"")
    return Broken(barrier.failure or _FORGOTTEN, barrier.data.missing())


def _announce(barrier: Entity[BarrierLeaderData]) -> Iterator[Effect]:
    outcome = _outcome(barrier)
    return (Send(seat.peer, MEMBER_MACHINE, seat.key, outcome) for seat in barrier.data.seats if seat.peer)


def _call_roll(barrier: Entity[BarrierLeaderData]) -> Iterator[Effect]:
    return (Send(seat.peer, MEMBER_MACHINE, seat.key, RollCall()) for seat in barrier.data.seats if not seat.confirmed)


def _seat(_: Entity[BarrierLeaderData], event: Report) -> Iterator[Effect]:
    yield Send(event.sender, MEMBER_MACHINE, event.seat, Seated(event.data is not None))


def _refuse(barrier: Entity[BarrierLeaderData], event: FromMember) -> Iterator[Effect]:
    yield Send(event.sender, MEMBER_MACHINE, event.seat, Broken(barrier.data.refusal(event) or _FORGOTTEN))


def _tell_outcome(barrier: Entity[BarrierLeaderData], event: FromMember) -> Iterator[Effect]:
    yield Send(event.sender, MEMBER_MACHINE, event.seat, _outcome(barrier))


def _patience(barrier: Entity[BarrierLeaderData]) -> float:
    return barrier.data.patience_s


def _strangers_and_latecomers(event: type[FromMember]) -> list[Row[BarrierLeaderData]]:
    return [
        reject((*UNFINISHED, RELEASED), event, "it has no seat", when=BarrierLeaderData.refuses, react=_refuse),
        ignore((NEW, RELEASED, FAILED), event, "the barrier has ended", react=_tell_outcome),
    ]


UNFINISHED = (JOINING, GATHERING, CONFIRMING, MET)
_stage = BarrierLeaderData.stage

# fmt: off
BARRIER_LEADER: Machine[BarrierLeaderData] = BuiltInMachine(
    LEADER_MACHINE,
    data=BarrierLeaderData,
    states=[
        State(JOINING,    rank=0, deadline=_patience, waits_for="every member to join"),
        State(GATHERING,  rank=1, deadline=NO_DEADLINE, waits_for="arrivals, for which the members keep deadlines"),
        State(CONFIRMING, rank=2, deadline=_patience, owes=_call_roll, waits_for="every member to answer the roll"),
        State(MET,        rank=3, deadline=_patience, waits_for="its leader to release it"),
        State(RELEASED, final=True, entered=_announce),
        State(FAILED,   final=True, entered=_announce),
    ],
    edges=[
        edge(NEW, Lead, JOINING, apply=BarrierLeaderData.led),
        *(row for event in (Report, Here, Withdraw) for row in _strangers_and_latecomers(event)),

        ignore(UNFINISHED, Report, "repeated", when=BarrierLeaderData.is_old_news, react=_seat),
        edge(JOINING, Report, (STAY, GATHERING, CONFIRMING), apply=BarrierLeaderData.reported, choose=_stage, react=_seat),
        edge(GATHERING, Report, (STAY, CONFIRMING), apply=BarrierLeaderData.reported, choose=_stage, react=_seat),
        edge(CONFIRMING, Here, (STAY, MET, RELEASED), apply=BarrierLeaderData.confirmed, choose=_stage),
        edge((JOINING, GATHERING, CONFIRMING), Release, STAY, when=BarrierLeaderData.has_no_answer, apply=BarrierLeaderData.answered),
        edge(MET, Release, RELEASED, apply=BarrierLeaderData.answered),
        edge(JOINING, Progress, JOINING),
        edge(MET, Progress, MET),

        edge(JOINING, Expired, FAILED, failure=_absent),
        edge(CONFIRMING, Expired, FAILED, apply=BarrierLeaderData.unconfirmed, failure=_unanswered),
        edge(UNFINISHED, Withdraw, FAILED, apply=BarrierLeaderData.deserted, failure=_withdrawal, react=_tell_outcome),
        *(edge(UNFINISHED, loss, FAILED, apply=BarrierLeaderData.bereft) for loss in (PeerSilent, PeerGone, PeersHungUp)),
    ],
    shed=BarrierLeaderData.without_arrivals,
    watched_peers=lambda barrier: [seat.peer for seat in barrier.data.seats if seat.peer],
    survives_restart=False,
    max_tombstones=1000,
)
# fmt: on
