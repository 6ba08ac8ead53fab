"""A release, or another call about an attempt, which its router keeps until the coordinator has answered."""

from msgspec.structs import replace

from ...events.event import Event
from ..effects import Effect, Send
from ..machine import Machine
from ..table import NEW, NO_DEADLINE, Data, Entity, State, edge, ignore
from ..worker.protocol import MAX_TOMBSTONES, TOMBSTONE_S
from .protocol import Answer, Call, Outcome

PENDING, ANSWERED = "pending", "answered"


class Make(Event):
    registration: str
    coordinator: str
    attempt: str
    call: Call


class Pending(Data):
    made: Make | None = None
    outcome: Outcome = "unknown"

    def begun(self, event: Make) -> "Pending":
        return Pending(event)

    def answered(self, event: Answer) -> "Pending":
        return replace(self, made=None, outcome=event.outcome)


def _send(call: Entity[Pending]) -> tuple[Effect]:
    made = call.data.made
    assert made is not None
    return (Send(made.coordinator, "attempt", made.attempt, made.call),)


CALL: Machine[Pending] = Machine(
    "router_call",
    data=Pending,
    states=[
        # It fails with its registration, which takes all of the router's reservations with it.
        State(PENDING, rank=0, deadline=NO_DEADLINE, owes=_send, waits_for="the coordinator's answer"),
        State(ANSWERED, final=True),
    ],
    edges=[
        edge(NEW, Make, PENDING, apply=Pending.begun),
        ignore(PENDING, Make, "repeated"),
        edge(PENDING, Answer, ANSWERED, apply=Pending.answered),
    ],
    shed=lambda call: replace(call, made=None),
    survives_restart=False,
    tombstone_s=TOMBSTONE_S,
    max_tombstones=MAX_TOMBSTONES,
)
