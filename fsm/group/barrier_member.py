"""One member's part in a barrier."""

from collections.abc import Iterator

from msgspec.structs import replace

from ...events.event import Event, Failure, Message
from ..effects import NODE, Send
from ..machine import BuiltInMachine, Machine
from ..peer.machine import PeerGone, PeersHungUp, PeerSilent
from ..table import FAILED, NEW, NO_DEADLINE, STAY, Data, Effect, Entity, Expired, State, edge
from .barrier_protocol import (
    LEADER_MACHINE,
    MEMBER_MACHINE,
    Broken,
    Here,
    Knock,
    Opened,
    Progress,
    Released,
    Report,
    RollCall,
    Seated,
    Seconds,
    Withdraw,
)

KNOCKING, PREPARING, ARRIVED, PASSED = "knocking", "preparing", "arrived", "passed"

_TELL_S = 600


class Attend(Event):
    barrier: str
    member: str
    address: str
    patience_s: Seconds


class Arrive(Event):
    data: bytes


class Refrain(Event):
    """Its user cannot arrive. The leader is to be told, even if it has yet to be found."""

    failure: Failure


class BarrierMemberData(Data):
    barrier: str = ""
    """The name and generation, and then the key of the leader's opening."""
    member: str = ""
    address: str = ""
    patience_s: float = 0.0
    leader: str | None = None
    data: bytes | None = None
    note: str = ""
    seated: bool = False
    delivered: bool = False
    answer: bytes = b""
    missing: tuple[str, ...] = ()
    insists: bool = False
    told: bool = False
    """The leader knows that it has failed, or never will."""

    def begun(self, event: Attend) -> "BarrierMemberData":
        return BarrierMemberData(event.barrier, event.member, event.address, event.patience_s)

    def admitted(self, event: Opened) -> "BarrierMemberData":
        return replace(self, barrier=event.barrier, patience_s=event.patience_s, leader=event.sender)

    def progressed(self, event: Progress) -> "BarrierMemberData":
        return replace(self, note=event.note)

    def arrived(self, event: Arrive) -> "BarrierMemberData":
        return replace(self, data=event.data)

    def acknowledged(self, event: Seated) -> "BarrierMemberData":
        return replace(self, seated=True, delivered=self.delivered or event.arrived)

    def released(self, event: Released) -> "BarrierMemberData":
        return replace(self, answer=event.data, data=None)

    def broken(self, event: Broken) -> "BarrierMemberData":
        return replace(self, missing=event.missing, told=True)

    def refrained(self, _: Refrain) -> "BarrierMemberData":
        return replace(self, insists=True)

    def let_go(self, _: Event) -> "BarrierMemberData":
        return replace(self, told=True)

    def has_not_arrived(self, _: Arrive) -> bool:
        return self.data is None

    def lacks_leader(self, _: Opened) -> bool:
        return self.leader is None

    def stage(self) -> str:
        return PREPARING if self.data is None else ARRIVED

    def must_tell(self) -> bool:
        return not self.told and (self.insists or self.leader is not None)


def _to_leader(seat: Entity[BarrierMemberData], message: Message) -> Effect:
    return Send(seat.data.leader or seat.data.address, LEADER_MACHINE, seat.data.barrier, message)


def _knock(seat: Entity[BarrierMemberData]) -> Iterator[Effect]:
    yield Send(seat.data.address, NODE, seat.data.barrier, Knock(seat.key))


def _report(seat: Entity[BarrierMemberData]) -> Iterator[Effect]:
    """Once it has arrived, this also asks for an outcome that may have been lost."""
    data = seat.data
    if seat.state == ARRIVED or not data.seated:
        yield _to_leader(seat, Report(data.member, seat.key, None if data.delivered else data.data))


def _answer_roll(seat: Entity[BarrierMemberData], _: RollCall) -> Iterator[Effect]:
    yield _to_leader(seat, Here(seat.data.member, seat.key))


def _withdraw(seat: Entity[BarrierMemberData]) -> Iterator[Effect]:
    if seat.data.must_tell() and seat.failure is not None:
        withdraw = Withdraw(seat.data.member, seat.key, seat.failure)
        yield from _knock(seat) if seat.data.leader is None else [_to_leader(seat, withdraw)]


def _no_leader(seat: BarrierMemberData, event: Expired) -> Failure:
    return Failure("deadline", f"no leader at {seat.address} opened it within {event.after_s:g} s")


def _stuck(seat: BarrierMemberData, event: Expired) -> Failure:
    since = f" after {seat.note!r}" if seat.note else ""
    return Failure("deadline", f"it made no progress for {event.after_s:g} s{since}: call arrive() or progress()")


def _patience(seat: Entity[BarrierMemberData]) -> float:
    return seat.data.patience_s


UNFINISHED = (KNOCKING, PREPARING, ARRIVED)
_ADMITTED = (PREPARING, ARRIVED)

# fmt: off
BARRIER_MEMBER: Machine[BarrierMemberData] = BuiltInMachine(
    MEMBER_MACHINE,
    data=BarrierMemberData,
    states=[
        State(KNOCKING,  rank=0, deadline=_patience, owes=_knock, waits_for="a leader to open the barrier"),
        State(PREPARING, rank=1, deadline=_patience, owes=_report, waits_for="its user to arrive, or to make progress"),
        State(ARRIVED,   rank=2, deadline=NO_DEADLINE, owes=_report, waits_for="the others, who have deadlines"),
        State(PASSED, final=True),
        State(FAILED, final=True, deadline=_TELL_S, owes=_withdraw),
    ],
    edges=[
        edge(NEW, Attend, KNOCKING, apply=BarrierMemberData.begun),
        edge(KNOCKING, Opened, _ADMITTED, apply=BarrierMemberData.admitted, choose=BarrierMemberData.stage),
        edge(KNOCKING, Progress, KNOCKING, apply=BarrierMemberData.progressed),
        edge(PREPARING, Progress, PREPARING, apply=BarrierMemberData.progressed),
        edge(KNOCKING, Arrive, STAY, when=BarrierMemberData.has_not_arrived, apply=BarrierMemberData.arrived),
        edge(PREPARING, Arrive, ARRIVED, apply=BarrierMemberData.arrived),
        edge(_ADMITTED, Seated, STAY, apply=BarrierMemberData.acknowledged),
        edge(ARRIVED, RollCall, STAY, react=_answer_roll),
        edge(ARRIVED, Released, PASSED, apply=BarrierMemberData.released),

        edge(KNOCKING, Expired, FAILED, failure=_no_leader),
        edge(PREPARING, Expired, FAILED, failure=_stuck),
        edge(UNFINISHED, Refrain, FAILED, apply=BarrierMemberData.refrained),
        edge(_ADMITTED, Broken, FAILED, apply=BarrierMemberData.broken),
        edge(_ADMITTED, PeerSilent, FAILED),
        *(edge(UNFINISHED, loss, FAILED, apply=BarrierMemberData.let_go) for loss in (PeerGone, PeersHungUp)),

        # Telling the leader.
        edge(FAILED, Opened, FAILED, when=BarrierMemberData.lacks_leader, apply=BarrierMemberData.admitted),
        edge(FAILED, Broken, STAY, apply=BarrierMemberData.broken),
        *(edge(FAILED, end, STAY, apply=BarrierMemberData.let_go) for end in (Released, Expired)),
    ],
    keep_open=lambda seat: seat.state == FAILED and seat.data.must_tell(),
    shed=lambda seat: replace(seat, data=None, answer=b""),
    watched_peers=lambda seat: [seat.data.leader] if seat.data.leader and seat.state != FAILED else [],
    survives_restart=False,
    max_tombstones=1000,
)
# fmt: on
