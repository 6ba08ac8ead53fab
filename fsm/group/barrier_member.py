"""The machine for one member's part in a barrier.

States:
    knocking: The member is asking the leader's node for the barrier, which may not be open yet.
    preparing: The member has found the leader, and its user has not arrived.
    arrived: The user has arrived, and the member waits for the barrier's outcome.
    passed: The leader has released the barrier.
    failed: The member or the barrier has failed. The entity stays open while the leader still has to be told.
"""

from collections.abc import Iterator

from ...events.event import Event, Failure, Message
from .. import FAILED, NEW, NO_DEADLINE, STAY, Data, Effect, Entity, Expired, State, edge, replace
from ..effects import NODE, Send
from ..machine import BuiltInMachine, Machine
from ..peer.machine import PeerGone, PeersHungUp, PeerSilent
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

_NOTIFY_S = 600
"""How long a failed member keeps trying to tell the leader."""


class Attend(Event):
    """From the user: it takes part in a barrier as a member."""

    barrier: str
    """The barrier's name and generation, as `barrier_id` joins them."""
    member: str
    """This member's name."""
    address: str
    """The address of the leader's node."""
    patience_s: Seconds
    """How many seconds to look for the leader."""


class Arrive(Event):
    """From the user: it has reached the barrier."""

    data: bytes
    """The member's data for the leader."""


class Refrain(Event):
    """From the user: it will not arrive. The leader must be told, even if it has not been found yet."""

    failure: Failure
    """The cause, which fails the barrier for everyone."""


class BarrierMemberData(Data, omit_defaults=True):
    """What a member remembers."""

    barrier: str = ""
    """The barrier's name and generation. Once the leader is found, the key of the leader's entity."""
    member: str = ""
    """This member's name."""
    address: str = ""
    """The address of the leader's node."""
    patience_s: float = 0.0
    """The timeout in seconds: the member's own, and the leader's once the leader is found."""
    leader: str | None = None
    """The leader's peer id, or None until it is found."""
    data: bytes | None = None
    """The member's data. None before it arrives, and again after it has passed."""
    note: str = ""
    """The note of the latest `Progress`."""
    seated: bool = False
    """Whether the leader has acknowledged that the member joined."""
    delivered: bool = False
    """Whether the leader has acknowledged the member's data."""
    answer: bytes = b""
    """The leader's data, once the barrier has been passed."""
    missing: tuple[str, ...] = ()
    """The members that the leader named as lost or not arrived when the barrier failed."""
    insists: bool = False
    """Whether the user failed the barrier, so that the member keeps looking for a leader to tell."""
    told: bool = False
    """Whether the leader needs no more `Withdraw`: it knows that the barrier has ended, or was given up."""

    def open(self, event: Attend) -> "BarrierMemberData":
        return BarrierMemberData(event.barrier, event.member, event.address, event.patience_s)

    def set_leader(self, event: Opened) -> "BarrierMemberData":
        return replace(self, barrier=event.barrier, patience_s=event.patience_s, leader=event.sender)

    def set_note(self, event: Progress) -> "BarrierMemberData":
        return replace(self, note=event.note)

    def arrive(self, event: Arrive) -> "BarrierMemberData":
        return replace(self, data=event.data)

    def record_ack(self, event: Seated) -> "BarrierMemberData":
        return replace(self, seated=True, delivered=self.delivered or event.arrived)

    def set_answer(self, event: Released) -> "BarrierMemberData":
        return replace(self, answer=event.data, data=None)

    def mark_broken(self, event: Broken) -> "BarrierMemberData":
        return replace(self, missing=event.missing, told=True)

    def require_notifying(self, _: Refrain) -> "BarrierMemberData":
        return replace(self, insists=True)

    def stop_notifying(self, _: Event) -> "BarrierMemberData":
        return replace(self, told=True)

    def has_not_arrived(self, _: Arrive) -> bool:
        return self.data is None

    def lacks_leader(self, _: Opened) -> bool:
        return self.leader is None

    def next_state(self) -> str:
        """Return the state of a member that has just found its leader."""
        return PREPARING if self.data is None else ARRIVED

    def must_notify_leader(self) -> bool:
        """Return whether a failed member still has to tell the leader."""
        return not self.told and (self.insists or self.leader is not None)


def _to_leader(member: Entity[BarrierMemberData], message: Message) -> Effect:
    return Send(member.data.leader or member.data.address, LEADER_MACHINE, member.data.barrier, message)


def _find_leader(member: Entity[BarrierMemberData]) -> Iterator[Effect]:
    yield Send(member.data.address, NODE, member.data.barrier, Knock(member.key))


def _report(member: Entity[BarrierMemberData]) -> Iterator[Effect]:
    """Send `Report` until the leader acknowledges it. After arrival, keep sending it in case the outcome was lost."""
    data = member.data
    if member.state == ARRIVED or not data.seated:
        yield _to_leader(member, Report(data.member, member.key, None if data.delivered else data.data))


def _confirm(member: Entity[BarrierMemberData], _: RollCall) -> Iterator[Effect]:
    yield _to_leader(member, Here(member.data.member, member.key))


def _withdraw(member: Entity[BarrierMemberData]) -> Iterator[Effect]:
    """Tell the leader of this member's failure, or keep looking for the leader in order to do so."""
    if member.data.must_notify_leader() and member.failure is not None:
        withdraw = Withdraw(member.data.member, member.key, member.failure)
        yield from _find_leader(member) if member.data.leader is None else [_to_leader(member, withdraw)]


def _no_leader_failure(member: BarrierMemberData, event: Expired) -> Failure:
    return Failure("deadline", f"no leader at {member.address} opened it within {event.after_s:g} s")


def _no_progress_failure(member: BarrierMemberData, event: Expired) -> Failure:
    since = f" after {member.note!r}" if member.note else ""
    return Failure("deadline", f"it made no progress for {event.after_s:g} s{since}: call arrive() or progress()")


def _timeout(member: Entity[BarrierMemberData]) -> float:
    return member.data.patience_s


UNFINISHED = (KNOCKING, PREPARING, ARRIVED)
_WITH_LEADER = (PREPARING, ARRIVED)

# fmt: off
BARRIER_MEMBER: Machine[BarrierMemberData] = BuiltInMachine(
    MEMBER_MACHINE,
    data=BarrierMemberData,
    states=[
        State(KNOCKING,  rank=0, deadline=_timeout, owes=_find_leader, waits_for="a leader to open the barrier"),
        State(PREPARING, rank=1, deadline=_timeout, owes=_report, waits_for="its user to arrive, or to make progress"),
        # The other members and the leader have deadlines of their own.
        State(ARRIVED,   rank=2, deadline=NO_DEADLINE, owes=_report,
              waits_for="the others to arrive, and the leader to release the barrier"),
        State(PASSED, final=True),
        State(FAILED, final=True, deadline=_NOTIFY_S, owes=_withdraw),
    ],
    edges=[
        edge(NEW, Attend, KNOCKING, apply=BarrierMemberData.open),
        edge(KNOCKING, Opened, _WITH_LEADER, apply=BarrierMemberData.set_leader, choose=BarrierMemberData.next_state),
        edge(KNOCKING, Progress, KNOCKING, apply=BarrierMemberData.set_note),
        edge(PREPARING, Progress, PREPARING, apply=BarrierMemberData.set_note),
        edge(KNOCKING, Arrive, STAY, when=BarrierMemberData.has_not_arrived, apply=BarrierMemberData.arrive),
        edge(PREPARING, Arrive, ARRIVED, apply=BarrierMemberData.arrive),
        edge(_WITH_LEADER, Seated, STAY, apply=BarrierMemberData.record_ack),
        edge(ARRIVED, RollCall, STAY, react=_confirm),
        edge(ARRIVED, Released, PASSED, apply=BarrierMemberData.set_answer),

        edge(KNOCKING, Expired, FAILED, failure=_no_leader_failure),
        edge(PREPARING, Expired, FAILED, failure=_no_progress_failure),
        edge(UNFINISHED, Refrain, FAILED, apply=BarrierMemberData.require_notifying),
        edge(_WITH_LEADER, Broken, FAILED, apply=BarrierMemberData.mark_broken),
        edge(_WITH_LEADER, PeerSilent, FAILED),
        edge(UNFINISHED, PeerGone, FAILED, apply=BarrierMemberData.stop_notifying),
        edge(_WITH_LEADER, PeersHungUp, FAILED, apply=BarrierMemberData.stop_notifying),

        # A failed member still has to tell the leader.
        edge(FAILED, Opened, FAILED, when=BarrierMemberData.lacks_leader, apply=BarrierMemberData.set_leader),
        edge(FAILED, Broken, STAY, apply=BarrierMemberData.mark_broken),
        *(edge(FAILED, end, STAY, apply=BarrierMemberData.stop_notifying) for end in (Released, Expired)),
    ],
    keep_open=lambda member: member.state == FAILED and member.data.must_notify_leader(),
    shed=lambda member: replace(member, data=None, answer=b""),
    watched_peers=lambda member: [member.data.leader] if member.data.leader and member.state != FAILED else [],
    survives_restart=False,
    max_tombstones=1000,
)
# fmt: on
