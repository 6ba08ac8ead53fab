"""One try at a request, on one worker for each role. A retry is a new attempt.

Its workers report on it, if it was assigned to them, and so may its router.
"""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from ...events.event import Event, Failure
from ..effects import Send, Submit
from ..machine import BuiltInMachine, Machine
from ..table import FAILED, NEW, STAY, Data, Effect, Entity, Expired, Fail, State, edge, ignore, reject
from .reservation import ACCEPTED, ENDED, OFFERED, PRODUCING, Reservation
from .router_protocol import Abandon, Answer, Call, Complete, Delivered, Outcome, Release, call_id
from .worker_protocol import (
    MAX_TOMBSTONES,
    NOT_REGISTERED,
    TELL_OUTCOME_S,
    TOMBSTONE_S,
    WORKER_ERROR,
    Accepted,
    Assign,
    Cancel,
    Finished,
    GaveUp,
    Noted,
    Producing,
    Role,
    SendTask,
    Task,
    assignment_key,
)

DISPATCHED, DECODING, DONE = "dispatched", "decoding", "done"

_NOT_NEEDED = Failure("cancelled", "the request is done")
_NO_TASK = Task()


class Begin(Event):
    _skip_validation = True
    request: str
    task: Task
    legs: tuple[Reservation, ...]
    """In the order in which they work; the last one produces the output."""
    timeout_s: float


class WorkerLost(Event):
    role: Role
    failure: Failure


class OutputBegan(Event):
    _skip_validation = True
    attempt: str


class AttemptDone(Event):
    _skip_validation = True
    attempt: str
    result: bytes = b""


class AttemptFailed(Event):
    attempt: str
    failure: Failure
    retry: bool
    suspects: tuple[str, ...] = ()


Report = Accepted | Producing | Finished | GaveUp
_STAGE_OF: dict[type[Event], int] = {Accepted: ACCEPTED, Producing: PRODUCING, Finished: ENDED, GaveUp: ENDED}


class AttemptData(Data):
    request: str = ""
    task: Task = _NO_TASK
    legs: tuple[Reservation, ...] = ()
    timeout_s: float = 0.0
    retry: bool = False
    """Whether its failure is worth another attempt."""
    at_fault: Role | None = None
    """None where it may be any of them, as when a room fails."""

    def begun(self, event: Begin) -> "AttemptData":
        return AttemptData(event.request, event.task, event.legs, event.timeout_s)

    def reported(self, event: Report) -> "AttemptData":
        stage = _STAGE_OF[type(event)]
        return replace(self, legs=tuple([leg.reached(stage) if leg.role == event.role else leg for leg in self.legs]))

    def output_began(self, _: Producing | Delivered) -> "AttemptData":
        return replace(self, legs=(*map(Reservation.freed, self.legs[:-1]), self.legs[-1].reached(PRODUCING)))

    def released(self, event: Release) -> "AttemptData":
        legs = list(self.legs)
        for index, leg in enumerate(legs):
            if leg.role == event.role:
                tokens, kv = 0 if event.tokens else leg.tokens, 0 if event.kv else leg.kv
                held = bool(tokens or kv) or leg is legs[-1]
                legs[index] = Reservation(leg.role, leg.worker, leg.peer, tokens, kv, held, leg.stage, leg.source)
        return replace(self, legs=tuple(legs))

    def given_up(self, event: GaveUp) -> "AttemptData":
        its_own_fault = event.failure.code in (WORKER_ERROR, NOT_REGISTERED)
        return replace(self.reported(event), retry=event.retry, at_fault=event.role if its_own_fault else None)

    def lost(self, event: WorkerLost) -> "AttemptData":
        return replace(self, retry=True, at_fault=event.role)

    def abandoned(self, event: Abandon) -> "AttemptData":
        return replace(self, retry=event.retry, at_fault=None if self.lacks_role(event) else event.role)

    def given_up_telling(self, _: Expired) -> "AttemptData":
        return replace(self, legs=tuple([leg.reached(ENDED) for leg in self.legs]))

    def is_last_leg(self, event: Report | WorkerLost) -> bool:
        return event.role == self.legs[-1].role

    def frees_any(self, event: Release) -> bool:
        for leg in self.legs:
            if leg.role == event.role:
                if leg.tokens or leg.kv:
                    return bool((event.tokens and leg.tokens) or (event.kv and leg.kv))
                return leg.held and leg is not self.legs[-1]
        return False

    def lacks_role(self, event: Release | Abandon) -> bool:
        return all(leg.role != event.role for leg in self.legs)


def _has_workers_to_stop(attempt: Entity[AttemptData]) -> bool:
    return attempt.data.task.assign and any(leg.stage != ENDED for leg in attempt.data.legs)


def _assign(attempt: Entity[AttemptData]) -> Sequence[Effect]:
    key, task = attempt.key, attempt.data.task
    if not task.assign:
        return ()
    sends = [
        Send(leg.peer, "assignment", assignment_key(key, leg.role), Assign(key, leg.role, leg.worker, task, leg.source))
        for leg in attempt.data.legs
        if leg.stage == OFFERED
    ]
    return [SendTask("request", attempt.data.request, send) for send in sends] if task.payload_bytes else sends


def _cancel(attempt: Entity[AttemptData]) -> Iterator[Effect]:
    for leg in attempt.data.legs:
        if leg.stage != ENDED:
            cancel = Cancel(attempt.key, leg.role, attempt.failure or _NOT_NEEDED)
            yield Send(leg.peer, "assignment", assignment_key(attempt.key, leg.role), cancel)


def _note(attempt: Entity[AttemptData], event: Producing | Finished | GaveUp) -> tuple[Effect]:
    noted = Noted(outcome=type(event) is not Producing)
    return (Send(event.sender, "assignment", assignment_key(attempt.key, event.role), noted),)


def _note_giving_up(attempt: Entity[AttemptData], event: GaveUp) -> Iterator[Effect]:
    yield from _note(attempt, event)
    if event.failure.code == NOT_REGISTERED:
        for leg in attempt.data.legs:
            if leg.role == event.role:
                yield Submit("worker", leg.worker, Fail(event.failure))


def _answer(outcome: Outcome) -> Callable[[Entity[AttemptData], Call], tuple[Effect, ...]]:
    def answer(attempt: Entity[AttemptData], call: Call) -> tuple[Effect, ...]:
        return (Send(call.sender, "router_call", call_id(attempt.key, call), Answer(outcome)),) if call.sender else ()

    return answer


_applied, _repeat, _unknown = _answer("applied"), _answer("repeat"), _answer("unknown")


def _tell_output(attempt: Entity[AttemptData]) -> tuple[Effect]:
    return (Submit("request", attempt.data.request, OutputBegan(attempt.key)),)


def _tell_done(attempt: Entity[AttemptData], event: Finished | Complete) -> tuple[Effect, ...]:
    answer = _note(attempt, event) if isinstance(event, Finished) else _applied(attempt, event)
    return (*answer, Submit("request", attempt.data.request, AttemptDone(attempt.key, event.result)))


def _tell_failure(attempt: Entity[AttemptData]) -> Iterator[Effect]:
    assert attempt.failure is not None
    data = attempt.data
    suspects = tuple([leg.worker for leg in data.legs if data.at_fault in (None, leg.role)])
    yield Submit("request", data.request, AttemptFailed(attempt.key, attempt.failure, data.retry, suspects))


def _blame(_: AttemptData, event: GaveUp) -> Failure:
    return Failure(event.failure.code, event.failure.message, event.failure.peer or event.sender)


def _timeout(attempt: Entity[AttemptData]) -> float:
    return attempt.data.timeout_s


UNFINISHED = (DISPATCHED, DECODING)
_FINAL = (DONE, FAILED)
_CALLS = (Release, Delivered, Complete, Abandon)
_last = AttemptData.is_last_leg
_reported = AttemptData.reported

# fmt: off
ATTEMPT: Machine[AttemptData] = BuiltInMachine(
    "attempt",
    data=AttemptData,
    states=[
        State(DISPATCHED, rank=0, deadline=_timeout, owes=_assign, waits_for="the first token"),
        State(DECODING,   rank=1, deadline=_timeout, owes=_assign, entered=_tell_output, waits_for="the last token"),
        State(DONE,   final=True, owes=_cancel, deadline=TELL_OUTCOME_S),
        State(FAILED, final=True, owes=_cancel, deadline=TELL_OUTCOME_S, entered=_tell_failure),
    ],
    edges=[
        edge(NEW, Begin, DISPATCHED, apply=AttemptData.begun),
        edge(UNFINISHED, Accepted, STAY, apply=_reported),
        edge(DISPATCHED, Producing, DECODING, when=_last, apply=AttemptData.output_began, react=_note),
        edge(UNFINISHED, Producing, STAY, apply=_reported, react=_note),
        edge(UNFINISHED, Finished, DONE, when=_last, apply=_reported, react=_tell_done),
        edge((*UNFINISHED, *_FINAL), Finished, STAY, apply=_reported, react=_note),

        # Before any output, any leg's failure may be retried. After it, only the last leg matters,
        # and its failure is never retried: the client would get the start of its answer twice.
        edge(DISPATCHED, GaveUp, FAILED, apply=AttemptData.given_up, failure=_blame, react=_note_giving_up),
        edge(DISPATCHED, WorkerLost, FAILED, apply=AttemptData.lost),
        edge(DECODING, GaveUp, FAILED, when=_last, apply=_reported, failure=_blame, react=_note),
        edge(DECODING, WorkerLost, FAILED, when=_last),
        ignore(DECODING, WorkerLost, "that worker's part is over"),
        edge((DECODING, *_FINAL), GaveUp, STAY, apply=_reported, react=_note),

        # The router's calls.
        edge(UNFINISHED, Release, STAY, when=AttemptData.frees_any, apply=AttemptData.released, react=_applied),
        reject((*UNFINISHED, *_FINAL), Release, "no such reservation", when=AttemptData.lacks_role, react=_unknown),
        ignore(UNFINISHED, Release, "already released", react=_repeat),
        edge(DISPATCHED, Delivered, DECODING, apply=AttemptData.output_began, react=_applied),
        ignore(DECODING, Delivered, "repeated", react=_repeat),
        edge(UNFINISHED, Complete, DONE, react=_tell_done),
        edge(DISPATCHED, Abandon, FAILED, apply=AttemptData.abandoned, react=_applied),
        edge(DECODING, Abandon, FAILED, react=_applied),
        *(ignore(_FINAL, call, "the attempt is over", react=_repeat) for call in _CALLS),
        *(reject(NEW, call, "no such attempt", react=_unknown) for call in _CALLS),

        edge(_FINAL, Expired, STAY, apply=AttemptData.given_up_telling),
        ignore((NEW, *_FINAL), Producing, "the attempt is over", react=_note),
        ignore(NEW, Finished, "the attempt is over", react=_note),
        ignore(NEW, GaveUp, "the attempt is over", react=_note),
    ],
    keep_open=_has_workers_to_stop,
    shed=lambda attempt: replace(attempt, task=_NO_TASK),
    survives_restart="coordinator",
    tombstone_s=TOMBSTONE_S,
    max_tombstones=MAX_TOMBSTONES,
)
# fmt: on
