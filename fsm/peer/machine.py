"""The machine of a peer that is silent or gone. A healthy peer has no entity, so it costs no records.

The events whose names begin with `Peer` go to the peer's dependants: the entities whose machine's `watched_peers` names
it. The other events go to the peer's own entity.
"""

from collections.abc import Iterator

from ...events.event import Event, Failure
from ...events.peers import name_of
from ..machine import BuiltInMachine, Machine
from ..table import NEW, STAY, Data, Effect, Entity, Expired, State, edge

SUSPECT, RECOVERED, RETIRED, DEAD = "suspect", "recovered", "retired", "dead"


class Silent(Event):
    """The peer has been silent for `for_s`. It is retired unless it is heard within `retire_in_s`."""

    for_s: float
    retire_in_s: float


class Heard(Event):
    """The suspect peer has been heard again."""


class Departed(Event):
    """The peer said goodbye, or another incarnation answers at its address. Neither proves that it is dead."""

    how: str


class Unreachable(Event):
    """A setting, on this node or on the peer, keeps the two from talking."""

    failure: Failure


class DeclaredDead(Event):
    """The peer's process is known to exist no longer."""


class PeerSilent(Event):
    """A peer of this entity is suspect. It may yet be heard again."""

    failure: Failure


class PeerHeard(Event):
    """A suspect peer of this entity has been heard again."""


class PeerGone(Event):
    """Nothing more is to be expected from a peer of this entity."""

    failure: Failure


class PeersHungUp(Event):
    """The connections to these peers have closed and stay closed. That is the first sign of a death, but no proof."""

    peers: tuple[str, ...]
    failure: Failure


class PeerDied(Event):
    """The process of a peer of this entity no longer exists, so it cannot write."""

    peer: str


class Notify(Effect):
    """A query that gives `event` to every entity that depends on `peer` and has a row for the event."""

    peer: str
    event: Event


class PeerData(Data, omit_defaults=True):
    """The data of a peer's entity: how long the peer may stay suspect before it is retired."""

    retire_in_s: float = 0.0


def _suspected(peer: Entity[PeerData], event: Silent) -> Iterator[Effect]:
    message = f"{name_of(peer.key)} has been silent for {event.for_s:g} s"
    yield Notify(peer.key, PeerSilent(Failure("peer_silent", message, peer.key)))


def _recovered(peer: Entity[PeerData]) -> Iterator[Effect]:
    yield Notify(peer.key, PeerHeard())


def _timed_out(peer: Entity[PeerData], _: Expired) -> Iterator[Effect]:
    message = f"{name_of(peer.key)} was retired after a long silence"
    yield Notify(peer.key, PeerGone(Failure("peer_retired", message, peer.key)))


def _departed(peer: Entity[PeerData], event: Departed) -> Iterator[Effect]:
    yield Notify(peer.key, PeerGone(Failure("peer_gone", f"{name_of(peer.key)} {event.how}", peer.key)))


def _unreachable(peer: Entity[PeerData], event: Unreachable) -> Iterator[Effect]:
    yield Notify(peer.key, PeerGone(event.failure))


def _died(peer: Entity[PeerData]) -> Iterator[Effect]:
    yield Notify(peer.key, PeerGone(Failure("peer_gone", f"{name_of(peer.key)} was declared dead", peer.key)))
    yield Notify(peer.key, PeerDied(peer.key))


PEER: Machine[PeerData] = BuiltInMachine(
    "peer",
    data=PeerData,
    states=[
        State(SUSPECT, rank=0, deadline=lambda peer: peer.data.retire_in_s, waits_for="a sign of life"),
        State(RECOVERED, final=True, tombstone=False, entered=_recovered),
        # Everything that depended on it has failed by now, so if it does come back it starts afresh.
        State(RETIRED, final=True, tombstone=False),
        State(DEAD, final=True, entered=_died),
    ],
    edges=[
        edge(NEW, Silent, SUSPECT, apply=lambda _, event: PeerData(event.retire_in_s), react=_suspected),
        edge((SUSPECT, DEAD), Silent, STAY, react=_suspected),
        edge(SUSPECT, Heard, RECOVERED),
        edge(SUSPECT, Expired, RETIRED, react=_timed_out),
        edge((NEW, SUSPECT), Departed, RETIRED, react=_departed),
        edge((NEW, SUSPECT), Unreachable, RETIRED, react=_unreachable),
        edge((NEW, SUSPECT), DeclaredDead, DEAD),
    ],
    can_fail=False,
    survives_restart=False,
    tombstone_s=30 * 86_400,
)
