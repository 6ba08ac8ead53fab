"""The `attempt` machine, on the coordinator: one try at a request, with one worker for each role.

A retry is a new attempt. Reports come from the workers, if the task was assigned to them, and from the router.

States:
    dispatched: The workers are chosen, and there is no output yet. A failure may be retried.
    decoding: The last worker has produced a token. A failure is no longer retried.
    done, failed: The attempt has ended. `Cancel` is re-sent to each worker that has not reported its own end.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

from ...events.event import Event, Failure
from .. import (
    FAILED,
    NEW,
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
from .reservation import ACCEPTED, ENDED, OFFERED, PRODUCING, Reservation
from .router_protocol import Abandon, Answer, Call, Complete, Delivered, Outcome, Release, call_id
from .worker_protocol import (
    MAX_TOMBSTONES,
    NOT_REGISTERED,
    NOTIFY_OUTCOME_S,
    TOMBSTONE_S,
    WORKER_ERROR,
    Accepted,
    Assign,
    Cancel,
    Finished,
    GaveUp,
    Noted,
    Producing,
    Report,
    Role,
    SendTask,
    Task,
    assignment_key,
)

DISPATCHED, DECODING, DONE = "dispatched", "decoding", "done"

_NOT_NEEDED = Failure("cancelled", "the request is done")
_NO_TASK = Task()
_stage = attrgetter("stage")


class Begin(Event):
    """The request opens an attempt on the workers that were chosen for it."""

    _skip_validation = True
    request: str
    """The request's key."""
    task: Task
    """What the request asks for."""
    legs: tuple[Reservation, ...]
    """One reservation for each role, in the order in which the workers run. The last worker produces the output."""
    timeout_s: float
    """The time allowed for the first token, and again for the last."""


class WorkerLost(Event):
    """One of the attempt's workers has gone silent, stalled or left."""

    role: Role
    """The lost worker's role."""
    failure: Failure
    """How the worker was lost."""


class AttemptEvent(Event):
    """An event by which a request learns how one of its attempts is going."""

    attempt: str
    """The attempt's key."""


class OutputBegan(AttemptEvent):
    """To a request: output of one of its attempts may have reached the client."""

    _skip_validation = True


class AttemptDone(AttemptEvent, omit_defaults=True):
    """To a request: one of its attempts has succeeded."""

    _skip_validation = True
    result: bytes = b""
    """The request's result."""


class AttemptFailed(AttemptEvent, omit_defaults=True):
    """To a request: one of its attempts has failed."""

    failure: Failure
    """The cause."""
    retry: bool
    """Whether the failure allows another attempt."""
    suspects: tuple[str, ...] = ()
    """The keys of the workers that may be at fault."""


_STAGE_OF: dict[type[Event], int] = {Accepted: ACCEPTED, Producing: PRODUCING, Finished: ENDED, GaveUp: ENDED}


class AttemptData(Data, omit_defaults=True):
    """The data of an `attempt` entity."""

    request: str = ""
    """The request's key."""
    task: Task = _NO_TASK
    """What the request asks for. A tombstone has an empty task."""
    legs: tuple[Reservation, ...] = ()
    """One reservation for each role, in the order in which the workers run."""
    timeout_s: float = 0.0
    """The time allowed for the first token, and again for the last."""
    retry: bool = False
    """Whether the attempt's failure allows another attempt."""
    at_fault: Role | None = None
    """The role that caused the failure, or None if it may be any of them, as when a room fails."""

    def begun(self, event: Begin) -> "AttemptData":
        return AttemptData(event.request, event.task, event.legs, event.timeout_s)

    def reported(self, event: Report) -> "AttemptData":
        """Advance the reporting worker's reservation to the stage that the report shows."""
        stage = _STAGE_OF[type(event)]
        return replace(
            self, legs=tuple([each.reached(stage) if each.role == event.role else each for each in self.legs])
        )

    def output_began(self, _: Producing | Delivered) -> "AttemptData":
        """Free every reservation but the last, whose worker is now producing."""
        return replace(self, legs=(*map(Reservation.freed, self.legs[:-1]), self.legs[-1].reached(PRODUCING)))

    def released(self, event: Release) -> "AttemptData":
        """Free the tokens, the KV or both of one role. The last worker stays needed even with nothing reserved."""
        reservations = list(self.legs)
        for index, reservation in enumerate(reservations):
            if reservation.role == event.role:
                tokens, kv = 0 if event.tokens else reservation.tokens, 0 if event.kv else reservation.kv
                held = bool(tokens or kv) or reservation is reservations[-1]
                reservations[index] = Reservation(
                    reservation.role,
                    reservation.worker,
                    reservation.peer,
                    tokens,
                    kv,
                    held,
                    reservation.stage,
                    reservation.source,
                )
        return replace(self, legs=tuple(reservations))

    def given_up(self, event: GaveUp) -> "AttemptData":
        is_workers_fault = event.failure.code in (WORKER_ERROR, NOT_REGISTERED)
        return replace(self.reported(event), retry=event.retry, at_fault=event.role if is_workers_fault else None)

    def lost(self, event: WorkerLost) -> "AttemptData":
        return replace(self, retry=True, at_fault=event.role)

    def abandoned(self, event: Abandon) -> "AttemptData":
        return replace(self, retry=event.retry, at_fault=None if self.lacks_role(event) else event.role)

    def stop_notifying(self, _: Expired) -> "AttemptData":
        """Treat every worker as ended, so that `Cancel` is no longer re-sent."""
        return replace(self, legs=tuple([reservation.reached(ENDED) for reservation in self.legs]))

    def suspects(self) -> tuple[str, ...]:
        """Return the keys of the workers that may have caused the attempt's failure."""
        return tuple([reservation.worker for reservation in self.legs if self.at_fault in (None, reservation.role)])

    def is_last_role(self, event: Report | WorkerLost) -> bool:
        return event.role == self.legs[-1].role

    def frees_any(self, event: Release) -> bool:
        """Return whether the release would change a reservation."""
        for reservation in self.legs:
            if reservation.role == event.role:
                if reservation.tokens or reservation.kv:
                    return bool((event.tokens and reservation.tokens) or (event.kv and reservation.kv))
                return reservation.held and reservation is not self.legs[-1]
        return False

    def lacks_role(self, event: Release | Abandon) -> bool:
        return all(reservation.role != event.role for reservation in self.legs)


def _has_workers_to_stop(attempt: Entity[AttemptData]) -> bool:
    return attempt.data.task.assign and min(map(_stage, attempt.data.legs)) != ENDED


def _assign(attempt: Entity[AttemptData]) -> Sequence[Effect]:
    """Send `Assign` to each worker that has not reported yet."""
    key, task = attempt.key, attempt.data.task
    if not task.assign:
        return ()
    sends = [
        Send(
            reservation.peer,
            "assignment",
            assignment_key(key, reservation.role),
            Assign(key, reservation.role, reservation.worker, task, reservation.source),
        )
        for reservation in attempt.data.legs
        if reservation.stage == OFFERED
    ]
    return [SendTask("request", attempt.data.request, send) for send in sends] if task.payload_bytes else sends


def _cancel(attempt: Entity[AttemptData]) -> Iterator[Effect]:
    """Send `Cancel` to each worker that has not reported its end."""
    for reservation in attempt.data.legs:
        if reservation.stage != ENDED:
            cancel = Cancel(attempt.key, reservation.role, attempt.failure or _NOT_NEEDED)
            yield Send(reservation.peer, "assignment", assignment_key(attempt.key, reservation.role), cancel)


def _acknowledge(attempt: Entity[AttemptData], event: Producing | Finished | GaveUp) -> tuple[Effect]:
    noted = Noted(outcome=type(event) is not Producing)
    return (Send(event.sender, "assignment", assignment_key(attempt.key, event.role), noted),)


def _acknowledge_failure(attempt: Entity[AttemptData], event: GaveUp) -> Iterator[Effect]:
    """Acknowledge `GaveUp`. If the worker says that its registration has ended, end it here too."""
    yield from _acknowledge(attempt, event)
    if event.failure.code == NOT_REGISTERED:
        for reservation in attempt.data.legs:
            if reservation.role == event.role:
                yield Submit("worker", reservation.worker, Fail(event.failure))


def _answer(outcome: Outcome) -> Callable[[Entity[AttemptData], Call], tuple[Effect, ...]]:
    """Return a reaction that sends this outcome to a remote router. An embedded router reads the verdict instead."""

    def answer(attempt: Entity[AttemptData], call: Call) -> tuple[Effect, ...]:
        return (Send(call.sender, "router_call", call_id(attempt.key, call), Answer(outcome)),) if call.sender else ()

    return answer


_answer_applied, _answer_repeat, _answer_unknown = _answer("applied"), _answer("repeat"), _answer("unknown")


def _report_output(attempt: Entity[AttemptData]) -> tuple[Effect]:
    return (Submit("request", attempt.data.request, OutputBegan(attempt.key)),)


def _report_done(attempt: Entity[AttemptData], event: Finished | Complete) -> tuple[Effect, ...]:
    """Acknowledge the worker or router that finished the attempt, and pass the result to the request."""
    answer = _acknowledge(attempt, event) if isinstance(event, Finished) else _answer_applied(attempt, event)
    return (*answer, Submit("request", attempt.data.request, AttemptDone(attempt.key, event.result)))


def _report_failure(attempt: Entity[AttemptData]) -> Iterator[Effect]:
    assert attempt.failure is not None
    data = attempt.data
    yield Submit("request", data.request, AttemptFailed(attempt.key, attempt.failure, data.retry, data.suspects()))


def _worker_failure(_: AttemptData, event: GaveUp) -> Failure:
    """Return the reported failure. If it names no peer, name the worker that reported it."""
    return Failure(event.failure.code, event.failure.message, event.failure.peer or event.sender)


def _timeout(attempt: Entity[AttemptData]) -> float:
    return attempt.data.timeout_s


UNFINISHED = (DISPATCHED, DECODING)
_FINAL = (DONE, FAILED)
_CALLS = (Release, Delivered, Complete, Abandon)
_is_last_role = AttemptData.is_last_role
_reported = AttemptData.reported

# fmt: off
ATTEMPT: Machine[AttemptData] = BuiltInMachine(
    "attempt",
    data=AttemptData,
    states=[
        State(DISPATCHED, rank=0, deadline=_timeout, owes=_assign, waits_for="the first token"),
        State(DECODING,   rank=1, deadline=_timeout, owes=_assign, entered=_report_output, waits_for="the last token"),
        State(DONE,   final=True, owes=_cancel, deadline=NOTIFY_OUTCOME_S),
        State(FAILED, final=True, owes=_cancel, deadline=NOTIFY_OUTCOME_S, entered=_report_failure),
    ],
    edges=[
        edge(NEW, Begin, DISPATCHED, apply=AttemptData.begun),
        edge(UNFINISHED, Accepted, STAY, apply=_reported),
        edge(DISPATCHED, Producing, DECODING, when=_is_last_role, apply=AttemptData.output_began, react=_acknowledge),
        edge(UNFINISHED, Producing, STAY, apply=_reported, react=_acknowledge),
        edge(UNFINISHED, Finished, DONE, when=_is_last_role, apply=_reported, react=_report_done),
        edge((*UNFINISHED, *_FINAL), Finished, STAY, apply=_reported, react=_acknowledge),

        # Before any output, any worker's failure may be retried. After it, only the last worker matters,
        # and its failure is never retried: the client would get the start of its answer twice.
        edge(DISPATCHED, GaveUp, FAILED,
             apply=AttemptData.given_up, failure=_worker_failure, react=_acknowledge_failure),
        edge(DISPATCHED, WorkerLost, FAILED, apply=AttemptData.lost),
        edge(DECODING, GaveUp, FAILED,
             when=_is_last_role, apply=_reported, failure=_worker_failure, react=_acknowledge),
        edge(DECODING, WorkerLost, FAILED, when=_is_last_role),
        ignore(DECODING, WorkerLost, "that worker's part is over"),
        edge((DECODING, *_FINAL), GaveUp, STAY, apply=_reported, react=_acknowledge),

        # The router's calls.
        edge(UNFINISHED, Release, STAY, when=AttemptData.frees_any, apply=AttemptData.released, react=_answer_applied),
        reject((*UNFINISHED, *_FINAL), Release, "no such reservation",
               when=AttemptData.lacks_role, react=_answer_unknown),
        ignore(UNFINISHED, Release, "already released", react=_answer_repeat),
        edge(DISPATCHED, Delivered, DECODING, apply=AttemptData.output_began, react=_answer_applied),
        ignore(DECODING, Delivered, "repeated", react=_answer_repeat),
        edge(UNFINISHED, Complete, DONE, react=_report_done),
        edge(DISPATCHED, Abandon, FAILED, apply=AttemptData.abandoned, react=_answer_applied),
        edge(DECODING, Abandon, FAILED, react=_answer_applied),
        *(ignore(_FINAL, call, "the attempt is over", react=_answer_repeat) for call in _CALLS),
        *(reject(NEW, call, "no such attempt", react=_answer_unknown) for call in _CALLS),

        edge(_FINAL, Expired, STAY, apply=AttemptData.stop_notifying),
        ignore((NEW, *_FINAL), Producing, "the attempt is over", react=_acknowledge),
        ignore(NEW, Finished, "the attempt is over", react=_acknowledge),
        ignore(NEW, GaveUp, "the attempt is over", react=_acknowledge),
    ],
    keep_open=_has_workers_to_stop,
    shed=lambda attempt: replace(attempt, task=_NO_TASK),
    survives_restart="coordinator",
    tombstone_s=TOMBSTONE_S,
    max_tombstones=MAX_TOMBSTONES,
)
# fmt: on
