"""The leader's machine for one opening of a barrier.

States:
    joining: Some member has not joined.
    gathering: Every member has joined, and some have not arrived with their data.
    confirming: Every member has arrived, and the leader is checking that each is still alive.
    met: Every member has confirmed, and the leader's user has not released the barrier.
    released: The barrier has been passed, and the members are sent the leader's data.
    failed: The barrier has failed, and the members are sent the cause.
"""

from collections.abc import Iterator

from ...events.event import Event, Failure, Message, Value
from ...events.peers import incarnation_of
from .. import Send, replace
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
    """From the user: it has opened the barrier as its leader."""

    members: tuple[str, ...]
    """The names of the members to wait for."""
    patience_s: Seconds
    """The timeout, in seconds, for members to join, to make progress and to confirm, and for the user to release."""


class Release(Event):
    """From the user: the members may pass, once all of them have arrived and confirmed."""

    data: bytes
    """The leader's data, which every member gets."""


class MemberSlot(Value):
    """What the leader knows of one expected member."""

    member: str
    """The member's name."""
    peer: str = ""
    """The peer that has joined under that name, or an empty string until one has."""
    key: str = ""
    """The key of the member's entity on that peer."""
    data: bytes | None = None
    """The member's data, or None until it has arrived."""
    confirmed: bool = False
    """Whether the member has answered `RollCall`."""


PeerLoss = PeerSilent | PeerGone | PeersHungUp


class BarrierLeaderData(Data, omit_defaults=True):
    """What the leader remembers of one opening."""

    seats: tuple[MemberSlot, ...] = ()
    """A slot for each expected member, in the order of `Lead.members`."""
    patience_s: float = 0.0
    """The leader's timeout, in seconds."""
    answer: bytes | None = None
    """The leader's data, or None until the user releases the barrier."""
    lost: tuple[str, ...] = ()
    """The members that failed the barrier: they withdrew, became unreachable or did not confirm."""

    def open(self, event: Lead) -> "BarrierLeaderData":
        return BarrierLeaderData(tuple(map(MemberSlot, event.members)), event.patience_s)

    def record_report(self, event: Report) -> "BarrierLeaderData":
        return self._replace_slot(MemberSlot(event.member, event.sender, event.seat, event.data))

    def confirm(self, event: Here) -> "BarrierLeaderData":
        return self._replace_slot(replace(self._slot_of(event), confirmed=True))

    def set_answer(self, event: Release) -> "BarrierLeaderData":
        return replace(self, answer=event.data)

    def mark_withdrawn(self, event: Withdraw) -> "BarrierLeaderData":
        return replace(self, lost=(event.member,))

    def mark_lost(self, event: PeerLoss) -> "BarrierLeaderData":
        peers = event.peers if isinstance(event, PeersHungUp) else (event.failure.peer,)
        return replace(self, lost=tuple(slot.member for slot in self.seats if slot.peer in peers))

    def mark_unconfirmed_lost(self, _: Expired) -> "BarrierLeaderData":
        return replace(self, lost=tuple(slot.member for slot in self.seats if not slot.confirmed))

    def refusal(self, event: FromMember) -> Failure | None:
        """Return why the message is refused, or None. Its member must be listed, and not have joined from elsewhere."""
        if not any(slot.member == event.member for slot in self.seats):
            return Failure("not_a_member", f"{event.member} is not one of its {len(self.seats)} members")
        slot = self._slot_of(event)
        if slot.peer and (slot.peer, slot.key) != (event.sender, event.seat):
            return Failure(
                "duplicate", f"{event.member} has already joined, from {incarnation_of(slot.peer)}", slot.peer
            )
        return None

    def is_refused(self, event: FromMember) -> bool:
        return self.refusal(event) is not None

    def is_repeat(self, event: Report) -> bool:
        """Return whether the member has already joined, and this report brings no data that the leader lacks."""
        slot = self._slot_of(event)
        return bool(slot.peer) and (event.data is None or slot.data is not None)

    def has_no_answer(self, _: Release) -> bool:
        return self.answer is None

    def missing(self) -> tuple[str, ...]:
        """Return the members that were lost or have not arrived."""
        return tuple(slot.member for slot in self.seats if slot.data is None or slot.member in self.lost)

    def next_state(self) -> str:
        """Return the state that this data calls for."""
        if not all(slot.peer for slot in self.seats):
            return JOINING
        if any(slot.data is None for slot in self.seats):
            return GATHERING
        if not all(slot.confirmed for slot in self.seats):
            return CONFIRMING
        return MET if self.answer is None else RELEASED

    def drop_member_data(self) -> "BarrierLeaderData":
        """Empty the members' data for the tombstone, which only needs to know who had arrived."""
        return replace(self, seats=tuple(replace(slot, data=slot.data and b"") for slot in self.seats))

    def _slot_of(self, event: FromMember) -> MemberSlot:
        return next(slot for slot in self.seats if slot.member == event.member)

    def _replace_slot(self, changed: MemberSlot) -> "BarrierLeaderData":
        return replace(self, seats=tuple(changed if slot.member == changed.member else slot for slot in self.seats))


def _join_failure(barrier: BarrierLeaderData, event: Expired) -> Failure:
    absent = ", ".join(slot.member for slot in barrier.seats if not slot.peer)
    return Failure("deadline", f"{absent} did not join within {event.after_s:g} s")


def _confirm_failure(barrier: BarrierLeaderData, event: Expired) -> Failure:
    unconfirmed = ", ".join(barrier.lost)
    return Failure("deadline", f"the timeout of {event.after_s:g} s ran out before {unconfirmed} had answered")


def _withdraw_failure(_: BarrierLeaderData, event: Withdraw) -> Failure:
    return Failure(event.failure.code, f"{event.member} gave up: {event.failure.message}", event.sender)


def _outcome(barrier: Entity[BarrierLeaderData]) -> Message:
    """Return the message that tells a member how the barrier ended."""
    if barrier.state == RELEASED:
        return Released(barrier.data.answer or b"")
    return Broken(barrier.failure or _FORGOTTEN, barrier.data.missing())


def _announce_outcome(barrier: Entity[BarrierLeaderData]) -> Iterator[Effect]:
    outcome = _outcome(barrier)
    return (Send(slot.peer, MEMBER_MACHINE, slot.key, outcome) for slot in barrier.data.seats if slot.peer)


def _ask_to_confirm(barrier: Entity[BarrierLeaderData]) -> Iterator[Effect]:
    return (Send(slot.peer, MEMBER_MACHINE, slot.key, RollCall()) for slot in barrier.data.seats if not slot.confirmed)


def _acknowledge(_: Entity[BarrierLeaderData], event: Report) -> Iterator[Effect]:
    yield Send(event.sender, MEMBER_MACHINE, event.seat, Seated(event.data is not None))


def _refuse(barrier: Entity[BarrierLeaderData], event: FromMember) -> Iterator[Effect]:
    yield Send(event.sender, MEMBER_MACHINE, event.seat, Broken(barrier.data.refusal(event) or _FORGOTTEN))


def _reply_with_outcome(barrier: Entity[BarrierLeaderData], event: FromMember) -> Iterator[Effect]:
    yield Send(event.sender, MEMBER_MACHINE, event.seat, _outcome(barrier))


def _timeout(barrier: Entity[BarrierLeaderData]) -> float:
    return barrier.data.patience_s


def _refused_or_late_rows(event: type[FromMember]) -> list[Row[BarrierLeaderData]]:
    """Return the rows for a member's message that is refused, or that comes after the barrier has ended."""
    return [
        reject((*UNFINISHED, RELEASED), event, "it has no seat", when=BarrierLeaderData.is_refused, react=_refuse),
        ignore((NEW, RELEASED, FAILED), event, "the barrier has ended", react=_reply_with_outcome),
    ]


UNFINISHED = (JOINING, GATHERING, CONFIRMING, MET)
_next_state = BarrierLeaderData.next_state

# fmt: off
BARRIER_LEADER: Machine[BarrierLeaderData] = BuiltInMachine(
    LEADER_MACHINE,
    data=BarrierLeaderData,
    states=[
        State(JOINING,    rank=0, deadline=_timeout, waits_for="every member to join"),
        # Each member keeps its own deadline for arriving.
        State(GATHERING,  rank=1, deadline=NO_DEADLINE, waits_for="every member to arrive"),
        State(CONFIRMING, rank=2, deadline=_timeout, owes=_ask_to_confirm,
              waits_for="every member to confirm that it is still alive"),
        State(MET,        rank=3, deadline=_timeout, waits_for="its leader to release it"),
        State(RELEASED, final=True, entered=_announce_outcome),
        State(FAILED,   final=True, entered=_announce_outcome),
    ],
    edges=[
        edge(NEW, Lead, JOINING, apply=BarrierLeaderData.open),
        *(row for event in (Report, Here, Withdraw) for row in _refused_or_late_rows(event)),

        ignore(UNFINISHED, Report, "repeated", when=BarrierLeaderData.is_repeat, react=_acknowledge),
        edge(JOINING, Report, (STAY, GATHERING, CONFIRMING),
             apply=BarrierLeaderData.record_report, choose=_next_state, react=_acknowledge),
        edge(GATHERING, Report, (STAY, CONFIRMING),
             apply=BarrierLeaderData.record_report, choose=_next_state, react=_acknowledge),
        edge(CONFIRMING, Here, (STAY, MET, RELEASED), apply=BarrierLeaderData.confirm, choose=_next_state),
        edge((JOINING, GATHERING, CONFIRMING), Release, STAY,
             when=BarrierLeaderData.has_no_answer, apply=BarrierLeaderData.set_answer),
        edge(MET, Release, RELEASED, apply=BarrierLeaderData.set_answer),
        edge(JOINING, Progress, JOINING),
        edge(MET, Progress, MET),

        edge(JOINING, Expired, FAILED, failure=_join_failure),
        edge(CONFIRMING, Expired, FAILED, apply=BarrierLeaderData.mark_unconfirmed_lost, failure=_confirm_failure),
        edge(UNFINISHED, Withdraw, FAILED,
             apply=BarrierLeaderData.mark_withdrawn, failure=_withdraw_failure, react=_reply_with_outcome),
        *(edge(UNFINISHED, loss, FAILED, apply=BarrierLeaderData.mark_lost)
          for loss in (PeerSilent, PeerGone, PeersHungUp)),
    ],
    shed=BarrierLeaderData.drop_member_data,
    watched_peers=lambda barrier: [slot.peer for slot in barrier.data.seats if slot.peer],
    survives_restart=False,
    max_tombstones=1000,
)
# fmt: on
