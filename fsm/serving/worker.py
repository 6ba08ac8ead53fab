"""The `worker` machine, on the coordinator: one registration of a worker. A restarted worker is a new entity.

States:
    initial: The worker has registered, but has not yet shown that it can hear the coordinator.
    wait2start: Its engine has not started.
    normal: It may get requests. No other state does.
    abnormal: It is silent, stalled, failing requests, or reporting trouble.
    paused: It has asked for no new requests.
    draining: It finishes its attempts, and is then allowed to leave.
    stopped: It has left.
    failed: It is gone, was silent for too long, or has registered anew.
"""

from collections.abc import Iterator

from ...events.event import Event, Failure
from .. import FAILED, NEW, NO_DEADLINE, STAY, Effect, Entity, Expired, Fail, Send, State, edge, ignore, replace
from ..machine import BuiltInMachine, Machine
from ..peer.machine import PeerGone, PeerHeard, PeerSilent
from .membership import NOTIFY_DROPPED_S, STOPPED, MembershipData, accept_registration, dismiss, notify_dropped, welcome
from .worker_protocol import Endpoint, Leave, MayLeave, Register, Update, UpdateSeen, WorkerStatus

INITIAL, WAIT2START, NORMAL, ABNORMAL, PAUSED, DRAINING = (
    "initial", "wait2start", "normal", "abnormal", "paused", "draining",
)  # fmt: skip

LEFT = Failure("worker_stopped", "the worker stopped")
"""The failure of the work that a worker still had when it stopped."""

_FIRST_UPDATE_S = 60


class Stalled(Event):
    """The worker answers probes, but has made no progress on its work."""

    failure: Failure
    """The failure that its attempts end with."""


class Moving(Event):
    """The stalled worker has made progress, or gets another chance."""


class Failing(Event):
    """The worker has failed several requests in a row, so it gets none for a while."""

    reason: str
    """A description of the failures."""
    for_s: float
    """How long the worker is taken out."""


class Reinstated(Event):
    """The worker's failures no longer count against it, or no other worker can serve."""


class Idle(Event):
    """Nothing is reserved on the draining worker any more."""


class WorkerUnavailable(Effect):
    """Reports `WorkerLost` to the attempts that depend on this worker."""

    worker: str
    failure: Failure


class WorkerData(MembershipData):
    """The data of a `worker` entity."""

    endpoint: Endpoint | None = None
    """The worker's identity and address."""
    condition: WorkerStatus = WorkerStatus()
    """The status that the worker last reported."""
    silence: Failure | None = None
    """The failure that describes the worker's silence, while it is silent."""
    stall: Failure | None = None
    """The failure that describes the worker's stall, while it is stalled."""
    idle: bool = False
    """Whether the worker is draining and has no reservations left."""
    failing: Failing | None = None
    """The event that took the worker out for failing requests, while that lasts."""

    def registered(self, event: Register) -> "WorkerData":
        return WorkerData(event.sender, endpoint=event.endpoint)

    def updated(self, event: Update) -> "WorkerData":
        """Store the reported status. A worker that has started stays started."""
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

    def has_endpoint(self, event: Register) -> bool:
        return event.endpoint is not None

    def is_stale(self, event: Update) -> bool:
        return event.condition.serial <= self.condition.serial

    def is_silent(self, _: PeerSilent) -> bool:
        return self.silence is not None

    def trouble(self) -> str | None:
        """Return why the worker is unhealthy, or None if it is healthy."""
        failure = self.silence or self.stall
        if failure is not None:
            return failure.message
        return self.condition.trouble or (self.failing.reason if self.failing else None)

    def status(self) -> str:
        """Return the state that this data calls for."""
        if self.condition.draining:
            return DRAINING
        if not self.condition.started:
            return WAIT2START
        if self.trouble() is not None:
            return ABNORMAL
        return PAUSED if self.condition.paused else NORMAL


def _acknowledge(worker: Entity[WorkerData], event: Update) -> Iterator[Effect]:
    yield Send(event.sender, "registration", worker.key, UpdateSeen(event.condition.serial))


def _permit_leaving(worker: Entity[WorkerData]) -> Iterator[Effect]:
    if worker.data.idle:
        yield Send(worker.data.peer, "registration", worker.key, MayLeave())


def _unavailable(worker: Entity[WorkerData], event: PeerSilent | Stalled | None = None) -> Iterator[Effect]:
    yield WorkerUnavailable(worker.key, event.failure if event else worker.failure or LEFT)


def _pause_s(worker: Entity[WorkerData]) -> float:
    """Return the deadline of `abnormal`. Only a worker that was taken out for failing requests has one."""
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
        State(ABNORMAL,   rank=2, deadline=_pause_s,    waits_for="its silence, stall, trouble or failures to end"),
        State(PAUSED,     rank=2, deadline=NO_DEADLINE, waits_for="its engine to resume"),
        State(DRAINING,   rank=3, deadline=NO_DEADLINE, owes=_permit_leaving,
              waits_for="its attempts, which have deadlines"),
        State(STOPPED, final=True, entered=_unavailable),
        State(FAILED,  final=True, entered=_unavailable, owes=notify_dropped, deadline=NOTIFY_DROPPED_S),
    ],
    edges=[
        edge(NEW, Register, INITIAL,
             when=WorkerData.has_endpoint, apply=WorkerData.registered, react=accept_registration("worker")),
        ignore(REGISTERED, Register, "repeated", react=welcome),
        ignore((STOPPED, FAILED), Register, "this registration has ended", react=dismiss),

        # The worker's own reports.
        ignore(REGISTERED, Update, "late or repeated", when=WorkerData.is_stale, react=_acknowledge),
        edge(_STARTING, Update, (WAIT2START, *_UP, DRAINING),
             apply=WorkerData.updated, choose=_status, react=_acknowledge),
        edge(_UP, Update, (*_UP, DRAINING), apply=WorkerData.updated, choose=_status, react=_acknowledge),
        edge(DRAINING, Update, STAY, apply=WorkerData.updated, react=_acknowledge),
        ignore((NEW, STOPPED, FAILED), Update, "this registration has ended", react=dismiss),

        # The coordinator's observations.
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

        # Draining, leaving and being dropped.
        edge(DRAINING, Idle, DRAINING, apply=WorkerData.idled),
        edge(REGISTERED, PeerGone, FAILED, apply=WorkerData.dropped),
        edge((NEW, *REGISTERED), Leave, STOPPED, react=dismiss),
        ignore(STOPPED, Leave, "repeated", react=dismiss),
        edge(FAILED, Leave, STAY, apply=WorkerData.stop_notifying, react=dismiss),
        edge(FAILED, Fail, STAY, apply=WorkerData.stop_notifying),
        edge(FAILED, Expired, STAY, apply=WorkerData.stop_notifying),
    ],
    keep_open=lambda worker: worker.data.must_be_told,
    watched_peers=lambda worker: (worker.data.peer,) if worker.state in REGISTERED else (),
    survives_restart="coordinator",
)
# fmt: on
