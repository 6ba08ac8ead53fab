"""A worker's standing with its coordinator. When one fails, the next begins under a new key."""

from collections.abc import Iterator

from msgspec.structs import replace

from ...events.event import Event, Failure
from ..effects import Effect, Send, Submit
from ..machine import Machine
from ..peer.machine import PeerGone
from ..table import FAILED, NEW, NO_DEADLINE, Data, Entity, Expired, State, edge
from .protocol import Dismiss, Leave, Register, Role, Welcome

REGISTERING, REGISTERED, LEAVING, STOPPED = "registering", "registered", "leaving", "stopped"

_LEAVE_S = 60


class Enlist(Event):
    worker: str
    address: str
    role: Role
    generation: int = 0


class Stop(Event):
    pass


class DropAssignments(Effect):
    worker: str
    failure: Failure


def registration_key(worker: str, generation: int) -> str:
    return f"{worker}.{generation}"


class Registration(Data):
    worker: str = ""
    address: str = ""
    role: Role = "prefill"
    generation: int = 0
    coordinator: str | None = None

    def enlisted(self, event: Enlist) -> "Registration":
        return Registration(event.worker, event.address, event.role, event.generation)

    def welcomed(self, event: Welcome) -> "Registration":
        return replace(self, coordinator=event.sender)


def _register(registration: Entity[Registration]) -> Iterator[Effect]:
    data = registration.data
    replaces = registration_key(data.worker, data.generation - 1) if data.generation else None
    yield Send(data.address, "worker", registration.key, Register(data.role, replaces))


def _leave(registration: Entity[Registration]) -> Iterator[Effect]:
    data = registration.data
    yield Send(data.coordinator or data.address, "worker", registration.key, Leave())


def _stop_work(registration: Entity[Registration]) -> Iterator[Effect]:
    yield DropAssignments(registration.key, Failure("worker_stopped", "the worker stopped"))


def _begin_again(registration: Entity[Registration]) -> Iterator[Effect]:
    assert registration.failure is not None
    yield DropAssignments(registration.key, registration.failure)
    data = registration.data
    enlist = Enlist(data.worker, data.address, data.role, data.generation + 1)
    yield Submit(REGISTRATION, registration_key(data.worker, enlist.generation), enlist)


ACTIVE = (REGISTERING, REGISTERED)

REGISTRATION: Machine[Registration] = Machine(
    "registration",
    data=Registration,
    states=[
        State(REGISTERING, rank=0, deadline=NO_DEADLINE, owes=_register, waits_for="a coordinator to answer"),
        State(REGISTERED, rank=1, deadline=NO_DEADLINE, waits_for="assignments"),
        State(LEAVING, rank=2, deadline=_LEAVE_S, owes=_leave, entered=_stop_work, waits_for="its dismissal"),
        State(STOPPED, final=True),
        State(FAILED, final=True, entered=_begin_again),
    ],
    edges=[
        edge(NEW, Enlist, REGISTERING, apply=Registration.enlisted),
        edge(REGISTERING, Welcome, REGISTERED, apply=Registration.welcomed),
        edge(ACTIVE, Dismiss, FAILED),
        edge(REGISTERED, PeerGone, FAILED),
        edge(ACTIVE, Stop, LEAVING),
        edge(LEAVING, Dismiss, STOPPED),
        edge(LEAVING, PeerGone, STOPPED),
        edge(LEAVING, Expired, STOPPED),
    ],
    peers=lambda registration: [peer] if (peer := registration.data.coordinator) else [],
    survives_restart=False,
)
