"""Trouble with a peer. A healthy peer has no entity, so it costs no records."""

from collections.abc import Iterator

from ...events.event import Event, Failure
from ...events.peers import name_of
from ..machine import BuiltInMachine, Machine
from ..table import NEW, STAY, Data, Effect, Entity, Expired, State, edge

SUSPECT, RECOVERED, RETIRED, DEAD = "suspect", "recovered", "retired", "dead"


class Silent(Event):
    for_s: float
    retire_in_s: float


class Heard(Event):
    pass


class Departed(Event):
    """It said goodbye, or another incarnation answers at its address. Neither proves that it is dead."""

    how: str


class Unreachable(Event):
    """A setting, ours or its own, keeps us from talking to it."""

    failure: Failure


class DeclaredDead(Event):
    pass


class PeerSilent(Event):
    """To dependants: the peer is suspect. It may yet be heard again."""

    failure: Failure


class PeerHeard(Event):
    """To dependants: the suspect peer is back."""


class PeerGone(Event):
    """To dependants: expect nothing more from the peer."""

    failure: Failure


class PeersHungUp(Event):
    """To dependants: their connections have closed and stay so. It is the first sign of a death, but no proof."""

    peers: tuple[str, ...]
    failure: Failure


class PeerDied(Event):
    """To dependants: the peer's process no longer exists, so it cannot write."""

    peer: str


class Notify(Effect):
    """Gives `event` to every entity that depends on `peer` and has a row for it."""

    peer: str
    event: Event


class PeerData(Data):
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
