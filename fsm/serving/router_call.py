"""The `router_call` machine, on a remote router: one call about an attempt, such as a release.

States:
    pending: The call is re-sent until the coordinator answers.
    answered: The outcome is known.
    failed: The router's registration ended first.
"""

from ...events.event import Event
from .. import NEW, NO_DEADLINE, Data, Effect, Entity, Send, State, edge, ignore, replace
from ..machine import BuiltInMachine, Machine
from .router_protocol import Answer, Call, Outcome
from .worker_protocol import MAX_TOMBSTONES, TOMBSTONE_S

PENDING, ANSWERED = "pending", "answered"


class Make(Event):
    """The router makes a call."""

    registration: str
    """The key of the router's registration."""
    coordinator: str
    """The coordinator's peer id."""
    attempt: str
    """The key of the attempt that the call is about."""
    call: Call
    """The message to send."""


class RouterCallData(Data, omit_defaults=True):
    """The data of a `router_call` entity."""

    made: Make | None = None
    """The event that opened the call. It is dropped when the call ends."""
    outcome: Outcome = "unknown"
    """The coordinator's answer, once there is one."""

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
        # A call needs no deadline. It fails when the registration ends, which frees all of the router's reservations.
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
