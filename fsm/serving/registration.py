"""The `registration` machine, on a worker or a remote router: its registration with the coordinator.

When a registration fails, the next one begins under a new key, unless the worker is draining.

States:
    registering: `Register` is re-sent until a coordinator answers.
    registered: The coordinator has accepted it. Each change of status is re-sent until it is acknowledged.
    leaving: `Leave` is re-sent until the coordinator confirms it, for at most a minute.
    stopped: The worker or router has left.
    failed: The coordinator has dropped the registration, or is gone.
"""

from collections.abc import Iterator

from ...events.event import Event, Failure, Message
from .. import FAILED, NEW, NO_DEADLINE, STAY, Data, Effect, Entity, Expired, Send, State, Submit, edge, replace
from ..machine import BuiltInMachine, Machine
from ..peer.machine import PeerGone
from .membership import STOPPED
from .worker import LEFT
from .worker_protocol import Dismiss, Endpoint, Leave, MayLeave, Register, Update, UpdateSeen, Welcome, WorkerStatus

REGISTERING, REGISTERED, LEAVING = "registering", "registered", "leaving"

_LEAVE_S = 60
_ROUTER_CLOSED = Failure("cancelled", "the router closed")


class Enlist(Event, omit_defaults=True):
    """A worker or a remote router begins to register."""

    member: str
    """The id of the worker or router, which all of its registrations share."""
    address: str
    """The coordinator's address or name."""
    endpoint: Endpoint | None = None
    """The worker's endpoint, or None for a router."""
    condition: WorkerStatus = WorkerStatus()
    """The status to report first."""
    generation: int = 0
    """The number of earlier registrations of this member."""


class Change(Event):
    """The worker's status has changed."""

    condition: WorkerStatus
    """The whole new status."""


class Stop(Event):
    """The worker or router is closing."""


class DropAssignments(Effect):
    """Fails the unfinished assignments of a worker's registration that has ended."""

    registration: str
    failure: Failure


class DropRouterRequests(Effect):
    """Detaches the requests and fails the calls of a router's registration that has ended."""

    registration: str
    failure: Failure


class SendRouterRequests(Effect):
    """Sends the requests that were waiting for this registration of a router."""

    registration: str


def registration_key(member: str, generation: int) -> str:
    return f"{member}.{generation}"


def member_of(registration: str) -> str:
    """Return the id of the worker or router that a registration's key belongs to."""
    return registration.rpartition(".")[0]


class RegistrationData(Data, omit_defaults=True):
    """The data of a `registration` entity."""

    member: str = ""
    """The id of the worker or router, which all of its registrations share."""
    address: str = ""
    """The coordinator's address or name."""
    endpoint: Endpoint | None = None
    """The worker's endpoint, or None for a router."""
    condition: WorkerStatus = WorkerStatus()
    """The latest status."""
    generation: int = 0
    """The number of earlier registrations of this member."""
    coordinator: str | None = None
    """The peer id of the coordinator that accepted the registration, once one has."""
    seen: int = 0
    """The serial of the latest status that the coordinator has acknowledged."""

    def opened(self, event: Enlist) -> "RegistrationData":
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


def _register_again(registration: Entity[RegistrationData]) -> Iterator[Effect]:
    """Drop the failed registration's work, and open the next registration unless the worker is draining."""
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
        State(FAILED,  final=True, entered=_register_again),
    ],
    edges=[
        edge(NEW, Enlist, REGISTERING, apply=RegistrationData.opened),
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
