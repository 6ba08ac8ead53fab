"""The `router` machine, on the coordinator: one registration of a remote router. Its requests fail when it ends.

States:
    live: The router may submit requests.
    stopped: The router has closed.
    failed: The router has gone silent, is gone, or has registered anew.
"""

from collections.abc import Iterator

from ...events.event import Failure
from ...events.peers import name_of
from ..machine import BuiltInMachine, Machine
from ..peer.machine import PeerGone, PeerSilent
from ..table import FAILED, NEW, NO_DEADLINE, STAY, Effect, Entity, Expired, Fail, State, edge, ignore
from .membership import NOTIFY_DROPPED_S, STOPPED, MembershipData, accept_registration, dismiss, notify_dropped, welcome
from .router_protocol import Book
from .worker_protocol import Leave, Register

LIVE = "live"


class Admit(Effect):
    """Opens the request in a `Book` message, with the coordinator's retry policy."""

    registration: str
    book: Book


class RouterUnavailable(Effect):
    """Fails the requests of a router's registration that has ended."""

    registration: str
    failure: Failure


def _registered(_: MembershipData, event: Register) -> MembershipData:
    return MembershipData(event.sender)


def _admit(router: Entity[MembershipData], event: Book) -> tuple[Effect]:
    return (Admit(router.key, event),)


def _unavailable(router: Entity[MembershipData]) -> Iterator[Effect]:
    why = router.failure.message if router.failure else "it closed"
    peer = router.data.peer
    yield RouterUnavailable(router.key, Failure("router_gone", f"its router {name_of(peer)} is gone: {why}", peer))


# fmt: off
ROUTER: Machine[MembershipData] = BuiltInMachine(
    "router",
    data=MembershipData,
    states=[
        State(LIVE, rank=0, deadline=NO_DEADLINE, waits_for="requests"),
        State(STOPPED, final=True, entered=_unavailable),
        State(FAILED,  final=True, entered=_unavailable, owes=notify_dropped, deadline=NOTIFY_DROPPED_S),
    ],
    edges=[
        edge(NEW, Register, LIVE, apply=_registered, react=accept_registration("router")),
        ignore(LIVE, Register, "repeated", react=welcome),
        ignore((STOPPED, FAILED), Register, "this registration has ended", react=dismiss),
        edge(LIVE, Book, STAY, react=_admit),
        ignore((NEW, STOPPED, FAILED), Book, "this registration has ended", react=dismiss),
        edge(LIVE, PeerSilent, FAILED, apply=MembershipData.dropped),
        edge(LIVE, PeerGone, FAILED, apply=MembershipData.dropped),
        edge((NEW, LIVE), Leave, STOPPED, react=dismiss),
        ignore(STOPPED, Leave, "repeated", react=dismiss),
        edge(FAILED, Leave, STAY, apply=MembershipData.stop_notifying, react=dismiss),
        edge(FAILED, Fail, STAY, apply=MembershipData.stop_notifying),
        edge(FAILED, Expired, STAY, apply=MembershipData.stop_notifying),
    ],
    keep_open=lambda router: router.data.must_be_told,
    watched_peers=lambda router: (router.data.peer,) if router.state == LIVE else (),
    survives_restart="coordinator",
)
# fmt: on
