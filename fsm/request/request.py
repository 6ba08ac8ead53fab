"""A client's request: queued, then tried until an attempt is done or none is left."""

from collections.abc import Iterator

from msgspec.structs import replace

from ...events.event import Event, Failure, Value
from ..effects import Effect, Submit
from ..machine import Machine
from ..table import FAILED, NEW, NO_DEADLINE, Data, Entity, Expired, Fail, State, edge, reject
from ..worker.protocol import MAX_TOMBSTONES, TOMBSTONE_S, Task
from .attempt import ATTEMPT, AttemptDone, AttemptFailed, Begin, Leg

QUEUED, RUNNING, BACKING_OFF, DONE = "queued", "running", "backing_off", "done"


class Patience(Value):
    retries: int = 5
    backoff_s: float = 0.2
    """Before the first retry. It doubles with each one."""
    queue_s: float = 120.0
    """For a worker of each role to be available."""
    attempt_s: float = 3600.0
    """For the first token, and again for the last."""


class Submitted(Event):
    task: Task
    patience: Patience = Patience()


class Dispatched(Event):
    """The router's choice, recorded so that a log replays under any policy."""

    attempt: str
    legs: tuple[Leg, ...]


class Route(Effect):
    request: str


class Request(Data):
    task: Task = Task()
    patience: Patience = Patience()
    attempts: int = 0
    attempt: str | None = None
    """The one under way."""
    avoid: tuple[str, ...] = ()
    """Peers that earlier attempts' failures point to."""
    result: bytes = b""

    def submitted(self, event: Submitted) -> "Request":
        return Request(event.task, event.patience)

    def dispatched(self, event: Dispatched) -> "Request":
        return replace(self, attempts=self.attempts + 1, attempt=event.attempt)

    def done(self, event: AttemptDone) -> "Request":
        return replace(self, attempt=None, result=event.result)

    def attempt_failed(self, event: AttemptFailed) -> "Request":
        peer = event.failure.peer
        return replace(self, attempt=None, avoid=(*self.avoid, peer) if peer else self.avoid)

    def is_current(self, event: AttemptDone | AttemptFailed) -> bool:
        return event.attempt == self.attempt

    def may_retry(self, event: AttemptFailed) -> bool:
        return self.is_current(event) and event.retry and self.attempts <= self.patience.retries


def _route(request: Entity[Request]) -> tuple[Effect]:
    return (Route(request.key),)


def _begin(request: Entity[Request], event: Dispatched) -> tuple[Effect]:
    data = request.data
    return (Submit(ATTEMPT, event.attempt, Begin(request.key, data.task, event.legs, data.patience.attempt_s)),)


def _end_attempt(request: Entity[Request]) -> Iterator[Effect]:
    if request.data.attempt is not None and request.failure is not None:
        yield Submit(ATTEMPT, request.data.attempt, Fail(request.failure))


def _last_cause(request: Request, event: AttemptFailed) -> Failure:
    if request.attempts == 1:
        return event.failure
    return replace(event.failure, message=f"{event.failure.message} (attempt {request.attempts})")


def _queue_time(request: Entity[Request]) -> float:
    return request.data.patience.queue_s


def _backoff(request: Entity[Request]) -> float:
    return request.data.patience.backoff_s * 2 ** min(request.data.attempts - 1, 8)


# fmt: off
REQUEST: Machine[Request] = Machine(
    "request",
    data=Request,
    states=[
        State(QUEUED,      rank=0, deadline=_queue_time, entered=_route, waits_for="a prefill and a decode worker"),
        State(RUNNING,     rank=0, deadline=NO_DEADLINE, waits_for="its attempt, which has the deadline"),
        State(BACKING_OFF, rank=0, deadline=_backoff, waits_for="the time to retry"),
        State(DONE,   final=True),
        State(FAILED, final=True, entered=_end_attempt),
    ],
    edges=[
        edge(NEW, Submitted, QUEUED, apply=Request.submitted),
        reject((QUEUED, RUNNING, BACKING_OFF, DONE, FAILED), Submitted, "the id is in use"),
        edge(QUEUED, Dispatched, RUNNING, apply=Request.dispatched, react=_begin),
        edge(RUNNING, AttemptDone, DONE, when=Request.is_current, apply=Request.done),
        edge(RUNNING, AttemptFailed, BACKING_OFF, when=Request.may_retry, apply=Request.attempt_failed),
        edge(RUNNING, AttemptFailed, FAILED,
             when=Request.is_current, apply=Request.attempt_failed, failure=_last_cause),
        edge(BACKING_OFF, Expired, QUEUED),
    ],
    shed=lambda request: replace(request, task=Task(), result=b""),
    survives_restart=False,
    tombstone_s=TOMBSTONE_S,
    max_tombstones=MAX_TOMBSTONES,
)
# fmt: on
