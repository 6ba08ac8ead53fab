"""A router, as its coordinator sees it. Its requests last only as long as this does."""

from collections.abc import Iterator

from ...events.event import Failure
from ...events.peers import name_of
from ..effects import Effect
from ..machine import Machine
from ..peer.machine import PeerGone, PeerSilent
from ..table import FAILED, NEW, NO_DEADLINE, STAY, Entity, Expired, Fail, State, edge, ignore
from ..worker.membership import STOPPED, TELL_DROPPED_S, Member, admit_to, dismiss, tell_dropped, welcome
from ..worker.protocol import Leave, Register
from .protocol import Book

LIVE = "live"


class Admit(Effect):
    """Opens the booked request, with the coordinator's settings."""

    registration: str
    book: Book


class RouterUnavailable(Effect):
    registration: str
    failure: Failure


def _registered(_: Member, event: Register) -> Member:
    return Member(event.sender)


def _admit(router: Entity[Member], event: Book) -> tuple[Effect]:
    return (Admit(router.key, event),)


def _unavailable(router: Entity[Member]) -> Iterator[Effect]:
    why = router.failure.message if router.failure else "it closed"
    peer = router.data.peer
    yield RouterUnavailable(router.key, Failure("router_gone", f"its router {name_of(peer)} is gone: {why}", peer))


# fmt: off
ROUTER: Machine[Member] = Machine(
    "router",
    data=Member,
    states=[
        State(LIVE, rank=0, deadline=NO_DEADLINE, waits_for="requests"),
        State(STOPPED, final=True, entered=_unavailable),
        State(FAILED,  final=True, entered=_unavailable, owes=tell_dropped, deadline=TELL_DROPPED_S),
    ],
    edges=[
        edge(NEW, Register, LIVE, apply=_registered, react=admit_to("router")),
        ignore(LIVE, Register, "repeated", react=welcome),
        ignore((STOPPED, FAILED), Register, "this registration has ended", react=dismiss),
        edge(LIVE, Book, STAY, react=_admit),
        ignore((NEW, STOPPED, FAILED), Book, "this registration has ended", react=dismiss),
        edge(LIVE, PeerSilent, FAILED, apply=Member.dropped),
        edge(LIVE, PeerGone, FAILED, apply=Member.dropped),
        edge((NEW, LIVE), Leave, STOPPED, react=dismiss),
        ignore(STOPPED, Leave, "repeated", react=dismiss),
        edge(FAILED, Leave, STAY, apply=Member.told, react=dismiss),
        edge(FAILED, Fail, STAY, apply=Member.told),
        edge(FAILED, Expired, STAY, apply=Member.told),
    ],
    keep_open=lambda router: router.data.must_be_told,
    _peers=lambda router: (router.data.peer,) if router.state == LIVE else (),
    survives_restart="coordinator",
)
# fmt: on
