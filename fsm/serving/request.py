"""A client's request: queued, then tried until an attempt is done or none is left."""

from collections.abc import Iterator
from typing import cast

from msgspec.structs import replace

from ...events.event import Event, Failure, Value
from ..effects import Send, Submit
from ..machine import BuiltInMachine, Machine
from ..table import FAILED, NEW, NO_DEADLINE, STAY, Data, Effect, Entity, Expired, Fail, State, edge, ignore, reject
from .attempt import ATTEMPT, AttemptDone, AttemptFailed, Begin, OutputBegan
from .reservation import Reservation
from .router_protocol import RequestState, Standing, StandingSeen, Withdraw
from .worker_protocol import MAX_TOMBSTONES, TELL_OUTCOME_S, TOMBSTONE_S, Endpoint, Task

QUEUED, RUNNING, BACKING_OFF, STREAMING, DONE = "queued", "running", "backing_off", "streaming", "done"


class RetryPolicy(Value):
    retries: int = 5
    backoff_s: float = 0.2
    """Before the first retry. It doubles with each one."""
    queue_s: float = 120.0
    """For workers to be available."""
    attempt_s: float = 3600.0
    """For the first token, and again for the last."""


class Submitted(Event):
    _skip_validation = True
    task: Task
    patience: RetryPolicy
    router: str = ""
    """The peer to keep informed, unless the router is embedded."""
    registration: str = ""


class Dispatched(Event):
    """The choice of workers, recorded so that a log replays under any policy."""

    _skip_validation = True
    attempt: str
    legs: tuple[Reservation, ...]
    endpoints: tuple[Endpoint, ...]


class RouterLost(Event):
    failure: Failure


class Route(Effect):
    request: str


class RequestView(Data):
    """What a request and its booking at a remote router both know."""

    task: Task = Task()
    attempts: int = 0
    attempt: str | None = None
    """The one under way, or that gave the result."""
    endpoints: tuple[Endpoint, ...] = ()
    result: bytes = b""

    def is_current(self, event: OutputBegan | AttemptDone | AttemptFailed) -> bool:
        return event.attempt == self.attempt


class RequestData(RequestView):
    patience: RetryPolicy = RetryPolicy()
    router: str = ""
    registration: str = ""
    seen: int = 0
    """The latest standing that the router is known to have."""
    suspects: tuple[tuple[str, ...], ...] = ()
    """For each attempt that failed, the workers that may be to blame."""

    def submitted(self, event: Submitted) -> "RequestData":
        return RequestData(event.task, 0, None, (), b"", event.patience, event.router, event.registration)

    def dispatched(self, event: Dispatched) -> "RequestData":
        return replace(self, attempts=self.attempts + 1, attempt=event.attempt, endpoints=event.endpoints)

    def done(self, event: AttemptDone) -> "RequestData":
        return replace(self, result=event.result) if event.result else self

    def attempt_failed(self, event: AttemptFailed) -> "RequestData":
        return replace(self, attempt=None, endpoints=(), suspects=(*self.suspects, event.suspects))

    def withdrawn(self, event: Withdraw) -> "RequestData":
        return replace(self, router=event.sender)

    def acknowledged(self, event: StandingSeen) -> "RequestData":
        return replace(self, seen=max(self.seen, event.version))

    def given_up_telling(self, _: Event) -> "RequestData":
        return replace(self, router="")

    def may_retry(self, event: AttemptFailed) -> bool:
        return self.is_current(event) and event.retry and self.attempts <= self.patience.retries

    def is_booked_again(self, event: Submitted) -> bool:
        return bool(event.router)


def _is_router_behind(request: Entity[RequestData]) -> bool:
    return request.data.router != "" and request.data.seen < request.seq


def _standing(request: Entity[RequestData], router: str) -> tuple[Effect]:
    data, state = request.data, cast(RequestState, request.state)
    standing = Standing(request.seq, state, data.attempts, data.attempt, data.endpoints, request.failure, data.result)
    return (Send(router, "router_booking", request.key, standing),)


def _inform(request: Entity[RequestData]) -> tuple[Effect, ...]:
    return _standing(request, request.data.router) if request.data.router and _is_router_behind(request) else ()


def _confirm_end(request: Entity[RequestData], event: Withdraw) -> tuple[Effect]:
    return _standing(request, event.sender)


def _route(request: Entity[RequestData]) -> tuple[Effect]:
    return (Route(request.key),)


def _begin(request: Entity[RequestData], event: Dispatched) -> tuple[Effect]:
    data = request.data
    return (Submit(ATTEMPT, event.attempt, Begin(request.key, data.task, event.legs, data.patience.attempt_s)),)


def _end_attempt(request: Entity[RequestData]) -> Iterator[Effect]:
    if request.data.attempt is not None and request.failure is not None:
        yield Submit(ATTEMPT, request.data.attempt, Fail(request.failure))


def _last_cause(request: RequestData, event: AttemptFailed) -> Failure:
    if request.attempts == 1:
        return event.failure
    return replace(event.failure, message=f"{event.failure.message} (attempt {request.attempts})")


def no_second_answer(*_: object) -> Failure:
    return Failure("output_began", "its attempt failed after output had reached the client")


def _queue_time(request: Entity[RequestData]) -> float:
    return request.data.patience.queue_s


def _backoff(request: Entity[RequestData]) -> float:
    return request.data.patience.backoff_s * 2 ** min(request.data.attempts - 1, 8)


TRYING = (QUEUED, RUNNING, BACKING_OFF)
UNFINISHED = (*TRYING, STREAMING)
_FINAL = (DONE, FAILED)
_current = RequestData.is_current
_CLOSED = RequestData()

# fmt: off
REQUEST: Machine[RequestData] = BuiltInMachine(
    "request",
    data=RequestData,
    states=[
        State(QUEUED,      rank=0, deadline=_queue_time, owes=_inform, entered=_route,
              waits_for="a prefill and a decode worker, or a union worker, to be serving and not full"),
        State(RUNNING,     rank=0, deadline=NO_DEADLINE, owes=_inform, waits_for="its workers' first token"),
        State(BACKING_OFF, rank=0, deadline=_backoff,    owes=_inform, waits_for="the time to retry"),
        State(STREAMING,   rank=1, deadline=NO_DEADLINE, owes=_inform, waits_for="its last worker to finish"),
        State(DONE,   final=True, deadline=TELL_OUTCOME_S, owes=_inform),
        State(FAILED, final=True, deadline=TELL_OUTCOME_S, owes=_inform, entered=_end_attempt),
    ],
    edges=[
        edge(NEW, Submitted, QUEUED, apply=RequestData.submitted),
        ignore((*UNFINISHED, *_FINAL), Submitted, "repeated", when=RequestData.is_booked_again),
        reject((*UNFINISHED, *_FINAL), Submitted, "the id is in use"),
        edge(QUEUED, Dispatched, RUNNING, apply=RequestData.dispatched, react=_begin),
        edge(RUNNING, OutputBegan, STREAMING, when=_current),
        ignore(STREAMING, OutputBegan, "repeated", when=_current),
        edge(UNFINISHED, OutputBegan, FAILED, failure=no_second_answer),
        edge((RUNNING, STREAMING), AttemptDone, DONE, when=_current, apply=RequestData.done),
        edge(RUNNING, AttemptFailed, BACKING_OFF, when=RequestData.may_retry, apply=RequestData.attempt_failed),
        edge((RUNNING, STREAMING), AttemptFailed, FAILED,
             when=_current, apply=RequestData.attempt_failed, failure=_last_cause),
        edge(BACKING_OFF, Expired, QUEUED),

        # With a remote router. A withdrawal that overtakes its booking opens the request, as failed.
        edge((*UNFINISHED, *_FINAL), StandingSeen, STAY, apply=RequestData.acknowledged),
        edge((NEW, *UNFINISHED), Withdraw, FAILED, apply=RequestData.withdrawn),
        ignore(_FINAL, Withdraw, "it has ended", react=_confirm_end),
        edge(UNFINISHED, RouterLost, FAILED, apply=RequestData.given_up_telling),
        edge(_FINAL, RouterLost, STAY, apply=RequestData.given_up_telling),
        edge(_FINAL, Expired, STAY, apply=RequestData.given_up_telling),
    ],
    keep_open=_is_router_behind,
    shed=lambda _: _CLOSED,
    survives_restart="coordinator",
    tombstone_s=TOMBSTONE_S,
    max_tombstones=MAX_TOMBSTONES,
)
# fmt: on
