"""A release, or another call about an attempt, which its router keeps until the coordinator has answered."""

from msgspec.structs import replace

from ...events.event import Event
from ..effects import Send
from ..machine import BuiltInMachine, Machine
from ..table import NEW, NO_DEADLINE, Data, Effect, Entity, State, edge, ignore
from .router_protocol import Answer, Call, Outcome
from .worker_protocol import MAX_TOMBSTONES, TOMBSTONE_S

PENDING, ANSWERED = "pending", "answered"


class Make(Event):
    registration: str
    coordinator: str
    attempt: str
    call: Call


class RouterCallData(Data):
    made: Make | None = None
    outcome: Outcome = "unknown"

    def begun(self, event: Make) -> "RouterCallData":
        return RouterCallData(event)

    def answered(self, event: Answer) -> "RouterCallData":
        return replace(self, made=None, outcome=event.outcome)


def _send(call: Entity[RouterCallData]) -> tuple[Effect]:
    made = call.data.made
    assert made is not None
    return (Send(made.coordinator, "attempt", made.attempt, made.call),)


ROUTER_CALL: Machine[RouterCallData] = BuiltInMachine(
    "router_call",
    data=RouterCallData,
    states=[
        # It fails with its registration, which takes all of the router's reservations with it.
        State(PENDING, rank=0, deadline=NO_DEADLINE, owes=_send, waits_for="the coordinator's answer"),
        State(ANSWERED, final=True),
    ],
    edges=[
        edge(NEW, Make, PENDING, apply=RouterCallData.begun),
        ignore(PENDING, Make, "repeated"),
        edge(PENDING, Answer, ANSWERED, apply=RouterCallData.answered),
    ],
    shed=lambda call: replace(call, made=None),
    survives_restart=False,
    tombstone_s=TOMBSTONE_S,
    max_tombstones=MAX_TOMBSTONES,
)
