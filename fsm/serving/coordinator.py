"""The `coordinator` machine: the identity of a durable coordinator.

Workers and routers address this identity and not the node, so it outlasts restarts and changes of address. The
coordinator's other machines survive a restart only if this entity is open.

States:
    held: The identity exists. This is the only normal state.
"""

from ...events.event import Event
from ...events.peers import address_of, name_of
from ..machine import BuiltInMachine, Machine
from ..table import NEW, NO_DEADLINE, STAY, Data, State, edge

HELD = "held"


class Founded(Event):
    """A durable coordinator has started for the first time on this log."""


class TookOver(Event, omit_defaults=True):
    """A process has resumed the coordinator from its log, after a restart or a failover."""

    peer: str
    """The peer id of the node that took over."""
    epoch: int = 0
    """The epoch of that node's lease on a shared log."""


class Reconciled(Event, omit_defaults=True):
    """Requests are routed again, to the workers that have answered since the take-over."""

    missing: int = 0
    """The number of workers that have not answered yet."""


def coordinator_id_for(founder: str) -> str:
    """Return the coordinator's stable id, given the peer id of the node that first runs it.

    The id is also the entity's key. It has the form of a peer id, but no node has it, since no incarnation begins with
    0.
    """
    return f"{name_of(founder)}#0{founder.partition('#')[2].partition('@')[0]}@{address_of(founder)}"


COORDINATOR: Machine[Data] = BuiltInMachine(
    "coordinator",
    states=[State(HELD, rank=0, deadline=NO_DEADLINE, waits_for="requests")],
    edges=[edge(NEW, Founded, HELD), edge(HELD, TookOver, STAY), edge(HELD, Reconciled, STAY)],
    survives_restart="coordinator",
)
