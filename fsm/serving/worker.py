"""A worker, as its coordinator sees it. The key is the registration's, so a restart is a new entity."""

from collections.abc import Iterator

from msgspec.structs import replace

from ...events.event import Event, Failure
from ..effects import Send
from ..machine import BuiltInMachine, Machine
from ..peer.machine import PeerGone, PeerHeard, PeerSilent
from ..table import FAILED, NEW, NO_DEADLINE, STAY, Effect, Entity, Expired, Fail, State, edge, ignore
from .membership import STOPPED, TELL_DROPPED_S, MembershipData, admit_to, dismiss, tell_dropped, welcome
from .worker_protocol import Endpoint, Leave, MayLeave, Register, Update, UpdateSeen, WorkerStatus

INITIAL, WAIT2START, NORMAL, ABNORMAL, PAUSED, DRAINING = (
    "initial", "wait2start", "normal", "abnormal", "paused", "draining",
)  # fmt: skip

LEFT = Failure("worker_stopped", "the worker stopped")

_FIRST_UPDATE_S = 60


class Stalled(Event):
    """It answers, but its work stands still."""

    failure: Failure


class Moving(Event):
    """The stalled worker's engine has shown life."""


class Failing(Event):
    """It fails one request after another, so it gets none for this long."""

    reason: str
    for_s: float


class Reinstated(Event):
    """Its failures no longer count against it, or no other worker can serve."""


class Idle(Event):
    """Nothing is reserved on the draining worker any more."""


class WorkerUnavailable(Effect):
    """Attempts on this worker should not wait for it."""

    worker: str
    failure: Failure


class WorkerData(MembershipData):
    endpoint: Endpoint | None = None
    condition: WorkerStatus = WorkerStatus()
    silence: Failure | None = None
    stall: Failure | None = None
    idle: bool = False
    failing: Failing | None = None

    def registered(self, event: Register) -> "WorkerData":
        return WorkerData(event.sender, endpoint=event.endpoint)

    def updated(self, event: Update) -> "WorkerData":
        started = self.condition.started or event.condition.started
        return replace(self, condition=replace(event.condition, started=started))

    def silent(self, event: PeerSilent) -> "WorkerData":
        return replace(self, silence=event.failure)

    def heard(self, _: PeerHeard) -> "WorkerData":
        return replace(self, silence=None)

    def stalled(self, event: Stalled) -> "WorkerData":
        return replace(self, stall=event.failure)

    def moving(self, _: Moving) -> "WorkerData":
        return replace(self, stall=None)

    def taken_out(self, event: Failing) -> "WorkerData":
        return replace(self, failing=event)

    def reinstated(self, _: Reinstated | Expired) -> "WorkerData":
        return replace(self, failing=None)

    def idled(self, _: Idle) -> "WorkerData":
        return replace(self, idle=True)

    def names_endpoint(self, event: Register) -> bool:
        return event.endpoint is not None

    def is_old_news(self, event: Update) -> bool:
        return event.condition.serial <= self.condition.serial

    def is_silent(self, _: PeerSilent) -> bool:
        return self.silence is not None

    def trouble(self) -> str | None:
        failure = self.silence or self.stall
        if failure is not None:
            return failure.message
        return self.condition.trouble or (self.failing.reason if self.failing else None)

    def status(self) -> str:
        if self.condition.draining:
            return DRAINING
        if not self.condition.started:
            return WAIT2START
        if self.trouble() is not None:
            return ABNORMAL
        return PAUSED if self.condition.paused else NORMAL


def _acknowledge(worker: Entity[WorkerData], event: Update) -> Iterator[Effect]:
    yield Send(event.sender, "registration", worker.key, UpdateSeen(event.condition.serial))


def _let_go(worker: Entity[WorkerData]) -> Iterator[Effect]:
    if worker.data.idle:
        yield Send(worker.data.peer, "registration", worker.key, MayLeave())


def _unavailable(worker: Entity[WorkerData], event: PeerSilent | Stalled | None = None) -> Iterator[Effect]:
    yield WorkerUnavailable(worker.key, event.failure if event else worker.failure or LEFT)


def _pause(worker: Entity[WorkerData]) -> float:
    return worker.data.failing.for_s if worker.data.failing else NO_DEADLINE


_STARTING = (INITIAL, WAIT2START)
_UP = (NORMAL, ABNORMAL, PAUSED)
REGISTERED = (*_STARTING, *_UP, DRAINING)
_status = WorkerData.status

# fmt: off
WORKER: Machine[WorkerData] = BuiltInMachine(
    "worker",
    data=WorkerData,
    states=[
        State(INITIAL,    rank=0, deadline=_FIRST_UPDATE_S, waits_for="word that it has heard its welcome"),
        State(WAIT2START, rank=1, deadline=NO_DEADLINE, waits_for="its engine to start"),
        State(NORMAL,     rank=2, deadline=NO_DEADLINE, waits_for="work"),
        State(ABNORMAL,   rank=2, deadline=_pause,      waits_for="its silence, stall, trouble or failures to end"),
        State(PAUSED,     rank=2, deadline=NO_DEADLINE, waits_for="its engine to resume"),
        State(DRAINING,   rank=3, deadline=NO_DEADLINE, owes=_let_go, waits_for="its attempts, which have deadlines"),
        State(STOPPED, final=True, entered=_unavailable),
        State(FAILED,  final=True, entered=_unavailable, owes=tell_dropped, deadline=TELL_DROPPED_S),
    ],
    edges=[
        edge(NEW, Register, INITIAL, when=WorkerData.names_endpoint, apply=WorkerData.registered, react=admit_to("worker")),
        ignore(REGISTERED, Register, "repeated", react=welcome),
        ignore((STOPPED, FAILED), Register, "this registration has ended", react=dismiss),

        # What it says of itself.
        ignore(REGISTERED, Update, "late or repeated", when=WorkerData.is_old_news, react=_acknowledge),
        edge(_STARTING, Update, (WAIT2START, *_UP, DRAINING), apply=WorkerData.updated, choose=_status, react=_acknowledge),
        edge(_UP, Update, (*_UP, DRAINING), apply=WorkerData.updated, choose=_status, react=_acknowledge),
        edge(DRAINING, Update, STAY, apply=WorkerData.updated, react=_acknowledge),
        ignore((NEW, STOPPED, FAILED), Update, "this registration has ended", react=dismiss),

        # What we see of it.
        ignore(REGISTERED, PeerSilent, "repeated", when=WorkerData.is_silent),
        edge(_UP, PeerSilent, ABNORMAL, apply=WorkerData.silent, react=_unavailable),
        edge((*_STARTING, DRAINING), PeerSilent, STAY, apply=WorkerData.silent, react=_unavailable),
        edge(ABNORMAL, PeerHeard, _UP, apply=WorkerData.heard, choose=_status),
        edge((*_STARTING, DRAINING), PeerHeard, STAY, apply=WorkerData.heard),
        edge(_UP, Stalled, ABNORMAL, apply=WorkerData.stalled, react=_unavailable),
        edge(DRAINING, Stalled, STAY, apply=WorkerData.stalled, react=_unavailable),
        edge(ABNORMAL, Moving, _UP, apply=WorkerData.moving, choose=_status),
        edge(DRAINING, Moving, STAY, apply=WorkerData.moving),
        edge(NORMAL, Failing, ABNORMAL, apply=WorkerData.taken_out),
        edge(ABNORMAL, Reinstated, _UP, apply=WorkerData.reinstated, choose=_status),
        edge(ABNORMAL, Expired, _UP, apply=WorkerData.reinstated, choose=_status),

        # The end.
        edge(DRAINING, Idle, DRAINING, apply=WorkerData.idled),
        edge(REGISTERED, PeerGone, FAILED, apply=WorkerData.dropped),
        edge((NEW, *REGISTERED), Leave, STOPPED, react=dismiss),
        ignore(STOPPED, Leave, "repeated", react=dismiss),
        edge(FAILED, Leave, STAY, apply=WorkerData.told, react=dismiss),
        edge(FAILED, Fail, STAY, apply=WorkerData.told),
        edge(FAILED, Expired, STAY, apply=WorkerData.told),
    ],
    keep_open=lambda worker: worker.data.must_be_told,
    watched_peers=lambda worker: (worker.data.peer,) if worker.state in REGISTERED else (),
    survives_restart="coordinator",
)
# fmt: on
