"""The `request` machine, on the coordinator: a client's request, which is tried until it succeeds or cannot be retried.

States:
    queued: The request waits for workers. One that finds free workers at once skips this state.
    running: An attempt is under way, and has no output yet.
    backing_off: An attempt has failed, and the request waits before it is queued again.
    streaming: The attempt has produced output, so there will be no other attempt. `resumption.py` continues an answer.
    done, failed: The request has ended. A remote router is notified until it acknowledges that.
"""

from collections.abc import Iterator
from typing import cast

from ...events.event import Event, Failure, Value
from .. import (
    FAILED,
    NEW,
    NO_DEADLINE,
    STAY,
    Data,
    Effect,
    Entity,
    Expired,
    Fail,
    Send,
    State,
    Submit,
    edge,
    ignore,
    reject,
    replace,
)
from ..machine import BuiltInMachine, Machine
from .attempt import ATTEMPT, AttemptDone, AttemptEvent, AttemptFailed, Begin, OutputBegan
from .reservation import Reservation
from .router_protocol import RequestState, Standing, StandingSeen, Withdraw
from .worker_protocol import MAX_TOMBSTONES, NOTIFY_OUTCOME_S, TOMBSTONE_S, Endpoint, Task

QUEUED, RUNNING, BACKING_OFF, STREAMING, DONE = "queued", "running", "backing_off", "streaming", "done"


class RetryPolicy(Value):
    """A request's limits on retries and waiting. They are logged with it, so replay does not depend on settings."""

    retries: int = 5
    """The most attempts that may follow the first."""
    backoff_s: float = 0.2
    """The pause before the first retry. It doubles with each retry, up to 256 times this value."""
    queue_s: float = 120.0
    """How long the request may wait for workers, each time that it is queued."""
    attempt_s: float = 3600.0
    """The time that an attempt has for its first token, and again for its last."""


class Submitted(Event, omit_defaults=True):
    """A router has submitted the request. If workers were free, this also has the fields of `Dispatched`."""

    _skip_validation = True
    task: Task
    """What the request asks for."""
    patience: RetryPolicy
    """The coordinator's retry policy at that time."""
    router: str = ""
    """The remote router's peer id, or empty if the router is embedded."""
    registration: str = ""
    """The key of the remote router's registration."""
    attempt: str | None = None
    """The first attempt's key, or None if the request is queued."""
    legs: tuple[Reservation, ...] = ()
    """That attempt's reservations."""
    endpoints: tuple[Endpoint, ...] = ()
    """Its workers' endpoints."""


class Dispatched(Event):
    """Workers were chosen for a queued request. The choice is recorded so that a log replays under any policy."""

    _skip_validation = True
    attempt: str
    """The new attempt's key."""
    legs: tuple[Reservation, ...]
    """One reservation for each role, in the order in which the workers run."""
    endpoints: tuple[Endpoint, ...]
    """The workers' endpoints, in the same order."""


class RouterLost(Event):
    """The registration of the request's remote router has ended."""

    failure: Failure
    """Why it ended."""


class Route(Effect):
    """Asks the dispatcher to choose workers for a queued request."""

    request: str


class RequestView(Data, omit_defaults=True):
    """The fields that a request and a remote router's copy of it share."""

    task: Task = Task()
    """What the request asks for."""
    attempts: int = 0
    """The number of attempts so far."""
    attempt: str | None = None
    """The key of the attempt that is under way or that gave the result, if any."""
    endpoints: tuple[Endpoint, ...] = ()
    """The workers of that attempt, in the order in which they run."""
    result: bytes = b""
    """The result, once the request is done."""

    def is_current(self, event: AttemptEvent) -> bool:
        return event.attempt == self.attempt


class RequestData(RequestView):
    """The data of a `request` entity."""

    patience: RetryPolicy = RetryPolicy()
    """The request's retry policy."""
    router: str = ""
    """The peer id of the remote router to notify, or empty if there is none to notify."""
    registration: str = ""
    """The key of the remote router's registration."""
    seen: int = 0
    """The version of the latest `Standing` that the router has acknowledged."""
    suspects: tuple[tuple[str, ...], ...] = ()
    """For each failed attempt, the keys of the workers that may be at fault."""

    def submitted(self, event: Submitted) -> "RequestData":
        attempts = 0 if event.attempt is None else 1
        return RequestData(
            event.task, attempts, event.attempt, event.endpoints, b"", event.patience, event.router, event.registration
        )

    def is_routed(self, event: Submitted) -> bool:
        return event.attempt is not None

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

    def stop_notifying(self, _: Event) -> "RequestData":
        return replace(self, router="")

    def may_retry(self, event: AttemptFailed) -> bool:
        return self.is_current(event) and event.retry and self.attempts <= self.patience.retries

    def is_retry(self) -> bool:
        """Return whether the request was accepted once before, so that it is not refused now."""
        return bool(self.attempts or self.task.resumptions)

    def is_from_remote_router(self, event: Submitted) -> bool:
        return bool(event.router)


def _is_router_behind(request: Entity[RequestData]) -> bool:
    """Return whether a remote router has yet to acknowledge the request's latest state."""
    return request.data.router != "" and request.data.seen < request.seq


def _send_state(request: Entity[RequestData], router: str) -> tuple[Effect]:
    data, state = request.data, cast(RequestState, request.state)
    standing = Standing(request.seq, state, data.attempts, data.attempt, data.endpoints, request.failure, data.result)
    return (Send(router, "router_booking", request.key, standing),)


def _update_router(request: Entity[RequestData]) -> tuple[Effect, ...]:
    return _send_state(request, request.data.router) if request.data.router and _is_router_behind(request) else ()


def _confirm_end(request: Entity[RequestData], event: Withdraw) -> tuple[Effect]:
    """Answer a late `Withdraw` with the request's final state."""
    return _send_state(request, event.sender)


def _route(request: Entity[RequestData]) -> tuple[Effect]:
    return (Route(request.key),)


def _begin_attempt(request: Entity[RequestData], event: Submitted | Dispatched) -> tuple[Effect]:
    data = request.data
    assert event.attempt is not None
    return (Submit(ATTEMPT, event.attempt, Begin(request.key, data.task, event.legs, data.patience.attempt_s)),)


def _end_attempt(request: Entity[RequestData]) -> Iterator[Effect]:
    if request.data.attempt is not None and request.failure is not None:
        yield Submit(ATTEMPT, request.data.attempt, Fail(request.failure))


def _last_failure(request: RequestData, event: AttemptFailed) -> Failure:
    """Return the last attempt's failure, with the attempt's number if there were several."""
    if request.attempts == 1:
        return event.failure
    return replace(event.failure, message=f"{event.failure.message} (attempt {request.attempts})")


def output_began_failure(*_: object) -> Failure:
    """Return the failure of a request whose client has output from an attempt that has failed."""
    return Failure("output_began", "its attempt failed after output had reached the client")


def _queue_time(request: Entity[RequestData]) -> float:
    data = request.data
    if data.task.max_wait_s is None or data.is_retry():
        return data.patience.queue_s
    return min(data.task.max_wait_s, data.patience.queue_s)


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
        State(QUEUED,      rank=0, deadline=_queue_time, owes=_update_router, entered=_route,
              waits_for="a prefill and a decode worker, or a union worker, to be serving and not full"),
        State(RUNNING,     rank=0, deadline=NO_DEADLINE, owes=_update_router, waits_for="its workers' first token"),
        State(BACKING_OFF, rank=0, deadline=_backoff,    owes=_update_router, waits_for="the time to retry"),
        State(STREAMING,   rank=1, deadline=NO_DEADLINE, owes=_update_router, waits_for="its last worker to finish"),
        State(DONE,   final=True, deadline=NOTIFY_OUTCOME_S, owes=_update_router),
        State(FAILED, final=True, deadline=NOTIFY_OUTCOME_S, owes=_update_router, entered=_end_attempt),
    ],
    edges=[
        edge(NEW, Submitted, RUNNING, when=RequestData.is_routed, apply=RequestData.submitted, react=_begin_attempt),
        edge(NEW, Submitted, QUEUED, apply=RequestData.submitted),
        ignore((*UNFINISHED, *_FINAL), Submitted, "repeated", when=RequestData.is_from_remote_router),
        reject((*UNFINISHED, *_FINAL), Submitted, "the id is in use"),
        edge(QUEUED, Dispatched, RUNNING, apply=RequestData.dispatched, react=_begin_attempt),
        edge(RUNNING, OutputBegan, STREAMING, when=_current),
        ignore(STREAMING, OutputBegan, "repeated", when=_current),
        edge(UNFINISHED, OutputBegan, FAILED, failure=output_began_failure),
        edge((RUNNING, STREAMING), AttemptDone, DONE, when=_current, apply=RequestData.done),
        edge(RUNNING, AttemptFailed, BACKING_OFF, when=RequestData.may_retry, apply=RequestData.attempt_failed),
        edge((RUNNING, STREAMING), AttemptFailed, FAILED,
             when=_current, apply=RequestData.attempt_failed, failure=_last_failure),
        edge(BACKING_OFF, Expired, QUEUED),

        # These rows serve a remote router. A Withdraw that arrives before its Book opens the request as failed.
        edge((*UNFINISHED, *_FINAL), StandingSeen, STAY, apply=RequestData.acknowledged),
        edge((NEW, *UNFINISHED), Withdraw, FAILED, apply=RequestData.withdrawn),
        ignore(_FINAL, Withdraw, "it has ended", react=_confirm_end),
        edge(UNFINISHED, RouterLost, FAILED, apply=RequestData.stop_notifying),
        edge(_FINAL, RouterLost, STAY, apply=RequestData.stop_notifying),
        edge(_FINAL, Expired, STAY, apply=RequestData.stop_notifying),
    ],
    keep_open=_is_router_behind,
    shed=lambda _: _CLOSED,
    survives_restart="coordinator",
    tombstone_s=TOMBSTONE_S,
    max_tombstones=MAX_TOMBSTONES,
)
# fmt: on
