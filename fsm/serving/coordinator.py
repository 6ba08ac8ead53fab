"""A durable coordinator's identity. Workers and routers deal with that, so it outlasts restarts and moves."""

from ...events.event import Event
from ...events.peers import address_of, name_of
from ..machine import BuiltInMachine, Machine
from ..table import NEW, NO_DEADLINE, STAY, Data, State, edge

HELD = "held"


class Founded(Event):
    pass


class TookOver(Event):
    peer: str
    epoch: int = 0


class Reconciled(Event):
    """Requests are routed again, to the workers that have answered since the take-over."""

    missing: int = 0


def coordinator_id_for(founder: str) -> str:
    """A peer id that no node has, since no incarnation begins with 0. It is the entity's key."""
    return f"{name_of(founder)}#0{founder.partition('#')[2].partition('@')[0]}@{address_of(founder)}"


COORDINATOR: Machine[Data] = BuiltInMachine(
    "coordinator",
    states=[State(HELD, rank=0, deadline=NO_DEADLINE, waits_for="requests")],
    edges=[edge(NEW, Founded, HELD), edge(HELD, TookOver, STAY), edge(HELD, Reconciled, STAY)],
    survives_restart="coordinator",
)
