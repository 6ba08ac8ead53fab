"""A worker's or a router's standing with its coordinator. When one fails, the next begins under a new key."""

from collections.abc import Iterator

from msgspec.structs import replace

from ...events.event import Event, Failure, Message
from ..effects import Send, Submit
from ..machine import BuiltInMachine, Machine
from ..peer.machine import PeerGone
from ..table import FAILED, NEW, NO_DEADLINE, STAY, Data, Effect, Entity, Expired, State, edge
from .membership import STOPPED
from .worker import LEFT
from .worker_protocol import Dismiss, Endpoint, Leave, MayLeave, Register, Update, UpdateSeen, Welcome, WorkerStatus

REGISTERING, REGISTERED, LEAVING = "registering", "registered", "leaving"

_LEAVE_S = 60
_ROUTER_CLOSED = Failure("cancelled", "the router closed")


class Enlist(Event):
    member: str
    address: str
    endpoint: Endpoint | None = None
    """None for a router."""
    condition: WorkerStatus = WorkerStatus()
    generation: int = 0


class Change(Event):
    condition: WorkerStatus


class Stop(Event):
    pass


class DropAssignments(Effect):
    registration: str
    failure: Failure


class DropRouterRequests(Effect):
    registration: str
    failure: Failure


class SendRouterRequests(Effect):
    registration: str


def registration_key(member: str, generation: int) -> str:
    return f"{member}.{generation}"


def member_of(registration: str) -> str:
    return registration.rpartition(".")[0]


class RegistrationData(Data):
    member: str = ""
    address: str = ""
    endpoint: Endpoint | None = None
    condition: WorkerStatus = WorkerStatus()
    generation: int = 0
    coordinator: str | None = None
    seen: int = 0
    """The latest condition that the coordinator is known to have."""

    def enlisted(self, event: Enlist) -> "RegistrationData":
        return RegistrationData(event.member, event.address, event.endpoint, event.condition, event.generation)

    def welcomed(self, event: Welcome) -> "RegistrationData":
        return replace(self, coordinator=event.sender)

    def changed(self, event: Change) -> "RegistrationData":
        return replace(self, condition=event.condition)

    def acknowledged(self, event: UpdateSeen) -> "RegistrationData":
        return replace(self, seen=max(self.seen, event.serial))

    def begins_draining(self, event: Change) -> bool:
        return event.condition.draining


def _to_coordinator(registration: Entity[RegistrationData], message: Message) -> Effect:
    data = registration.data
    return Send(data.coordinator or data.address, "worker" if data.endpoint else "router", registration.key, message)


def _register(registration: Entity[RegistrationData]) -> Iterator[Effect]:
    data = registration.data
    replaces = registration_key(data.member, data.generation - 1) if data.generation else None
    yield _to_coordinator(registration, Register(data.endpoint, replaces))


def _update(registration: Entity[RegistrationData]) -> Iterator[Effect]:
    if registration.data.seen < registration.data.condition.serial:
        yield _to_coordinator(registration, Update(registration.data.condition))


def _leave(registration: Entity[RegistrationData]) -> Iterator[Effect]:
    yield _to_coordinator(registration, Leave())


def _start_work(registration: Entity[RegistrationData]) -> Iterator[Effect]:
    if registration.data.endpoint is None:
        yield SendRouterRequests(registration.key)


def _stop_work(registration: Entity[RegistrationData]) -> Iterator[Effect]:
    if registration.data.endpoint is None:
        yield DropRouterRequests(registration.key, registration.failure or _ROUTER_CLOSED)
    else:
        yield DropAssignments(registration.key, registration.failure or LEFT)


def _begin_again(registration: Entity[RegistrationData]) -> Iterator[Effect]:
    yield from _stop_work(registration)
    data = registration.data
    if not data.condition.draining:
        enlist = Enlist(data.member, data.address, data.endpoint, data.condition, data.generation + 1)
        yield Submit(REGISTRATION, registration_key(data.member, enlist.generation), enlist)


ACTIVE = (REGISTERING, REGISTERED)

# fmt: off
REGISTRATION: Machine[RegistrationData] = BuiltInMachine(
    "registration",
    data=RegistrationData,
    states=[
        State(REGISTERING, rank=0, deadline=NO_DEADLINE, owes=_register, waits_for="a coordinator to answer"),
        State(REGISTERED,  rank=1, deadline=NO_DEADLINE, owes=_update, entered=_start_work, waits_for="work"),
        State(LEAVING,     rank=2, deadline=_LEAVE_S, owes=_leave, entered=_stop_work, waits_for="its dismissal"),
        State(STOPPED, final=True),
        State(FAILED,  final=True, entered=_begin_again),
    ],
    edges=[
        edge(NEW, Enlist, REGISTERING, apply=RegistrationData.enlisted),
        edge(REGISTERING, Welcome, REGISTERED, apply=RegistrationData.welcomed),
        edge(REGISTERING, Change, LEAVING, when=RegistrationData.begins_draining, apply=RegistrationData.changed),
        edge(REGISTERING, Change, STAY, apply=RegistrationData.changed),
        edge(REGISTERED, Change, REGISTERED, apply=RegistrationData.changed),
        edge(REGISTERED, UpdateSeen, STAY, apply=RegistrationData.acknowledged),
        edge(ACTIVE, Dismiss, FAILED),
        edge(REGISTERED, PeerGone, FAILED),
        edge(REGISTERED, MayLeave, LEAVING),
        edge(ACTIVE, Stop, LEAVING),
        edge(LEAVING, Dismiss, STOPPED),
        edge(LEAVING, PeerGone, STOPPED),
        edge(LEAVING, Expired, STOPPED),
    ],
    watched_peers=lambda registration: [peer] if (peer := registration.data.coordinator) else [],
    survives_restart=False,
)
# fmt: on
