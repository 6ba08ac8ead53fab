"""A worker, as its coordinator sees it. The key is the registration's, so a restart is a new entity."""

from collections.abc import Iterator

from msgspec.structs import replace

from ...events.event import Event, Failure
from ..effects import Effect, Send, Submit
from ..machine import Machine
from ..peer.machine import PeerGone, PeerHeard, PeerSilent
from ..table import FAILED, NEW, NO_DEADLINE, STAY, Data, Entity, Expired, Fail, State, edge, ignore
from .protocol import Dismiss, Leave, Register, Role, Welcome

NORMAL, ABNORMAL, STOPPED = "normal", "abnormal", "stopped"

_TELL_RETIRED_S = 3600
_LEFT = Failure("worker_stopped", "the worker stopped")


class WorkerAvailable(Effect):
    """Queued requests may now have somewhere to go."""


class WorkerUnavailable(Effect):
    """Attempts on this worker should not wait for it."""

    worker: str
    failure: Failure


class Member(Data):
    peer: str = ""
    role: Role = "prefill"
    must_be_told: bool = False
    """It was retired for silence, and may wake believing that it is still registered."""

    def registered(self, event: Register) -> "Member":
        return Member(event.sender, event.role)

    def gone(self, event: PeerGone) -> "Member":
        return replace(self, must_be_told=event.failure.code == "peer_retired")

    def told(self, _: Event) -> "Member":
        return replace(self, must_be_told=False)


def _welcome(worker: Entity[Member], event: Register) -> Iterator[Effect]:
    yield Send(event.sender, "registration", worker.key, Welcome())


def _admit(worker: Entity[Member], event: Register) -> Iterator[Effect]:
    yield from _welcome(worker, event)
    if event.replaces is not None:
        yield Submit(WORKER, event.replaces, Fail(Failure("replaced", "it registered anew", event.sender)))


def _dismiss(worker: Entity[Member], event: Register | Leave) -> Iterator[Effect]:
    yield Send(event.sender, "registration", worker.key, Dismiss(worker.failure or _LEFT))


def _tell_retired(worker: Entity[Member]) -> Iterator[Effect]:
    if worker.data.must_be_told and worker.failure is not None:
        yield Send(worker.data.peer, "registration", worker.key, Dismiss(worker.failure))


def _available(_: Entity[Member]) -> Iterator[Effect]:
    yield WorkerAvailable()


def _suspected(worker: Entity[Member], event: PeerSilent) -> Iterator[Effect]:
    yield WorkerUnavailable(worker.key, event.failure)


def _ended(worker: Entity[Member]) -> Iterator[Effect]:
    yield WorkerUnavailable(worker.key, worker.failure or _LEFT)


_REGISTERED = (NORMAL, ABNORMAL)

WORKER: Machine[Member] = Machine(
    "worker",
    data=Member,
    states=[
        State(NORMAL, rank=0, deadline=NO_DEADLINE, entered=_available, waits_for="work"),
        State(ABNORMAL, rank=0, deadline=NO_DEADLINE, waits_for="its node to be heard again, or retired"),
        State(STOPPED, final=True, entered=_ended),
        State(FAILED, final=True, entered=_ended, owes=_tell_retired, deadline=_TELL_RETIRED_S),
    ],
    edges=[
        edge(NEW, Register, NORMAL, apply=Member.registered, react=_admit),
        ignore(_REGISTERED, Register, "repeated", react=_welcome),
        ignore((STOPPED, FAILED), Register, "this registration has ended", react=_dismiss),
        edge(NORMAL, PeerSilent, ABNORMAL, react=_suspected),
        edge(ABNORMAL, PeerHeard, NORMAL),
        edge(_REGISTERED, PeerGone, FAILED, apply=Member.gone),
        edge((NEW, *_REGISTERED), Leave, STOPPED, react=_dismiss),
        ignore(STOPPED, Leave, "repeated", react=_dismiss),
        edge(FAILED, Leave, STAY, apply=Member.told, react=_dismiss),
        edge(FAILED, Fail, STAY, apply=Member.told),
        edge(FAILED, Expired, STAY, apply=Member.told),
    ],
    keep_open=lambda worker: worker.data.must_be_told,
    peers=lambda worker: (worker.data.peer,) if worker.state in _REGISTERED else (),
    survives_restart=False,
)
