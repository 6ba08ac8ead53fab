"""One try at a request, on one worker for each role. A retry is a new attempt."""

from collections.abc import Iterator

from msgspec.structs import replace

from ...events.event import Event, Failure, Value
from ..effects import Effect, Send, Submit
from ..machine import Machine
from ..table import FAILED, NEW, STAY, Data, Entity, Expired, Fail, State, edge, ignore
from ..worker.protocol import (
    MAX_TOMBSTONES,
    NOT_REGISTERED,
    TELL_OUTCOME_S,
    TOMBSTONE_S,
    Accepted,
    Assign,
    Cancel,
    Finished,
    GaveUp,
    Noted,
    Producing,
    Role,
    Task,
    assignment_key,
)

DISPATCHED, DECODING, DONE = "dispatched", "decoding", "done"

# How far one leg has come. It only rises, so reports may arrive in any order.
OFFERED, ACCEPTED, PRODUCING, ENDED = range(4)

_NOT_NEEDED = Failure("cancelled", "the request is done")


class Leg(Value):
    """One role of an attempt, bound to one registration of one worker."""

    role: Role
    worker: str
    peer: str
    stage: int = OFFERED


class Begin(Event):
    request: str
    task: Task
    legs: tuple[Leg, ...]
    """In the order in which they work; the last one produces the output."""
    timeout_s: float


class WorkerLost(Event):
    role: Role
    failure: Failure


class AttemptDone(Event):
    attempt: str
    result: bytes = b""


class AttemptFailed(Event):
    attempt: str
    failure: Failure
    retry: bool


Report = Accepted | Producing | Finished | GaveUp
_STAGE_OF: dict[type[Event], int] = {Accepted: ACCEPTED, Producing: PRODUCING, Finished: ENDED, GaveUp: ENDED}


class Attempt(Data):
    request: str = ""
    task: Task = Task()
    legs: tuple[Leg, ...] = ()
    timeout_s: float = 0.0
    retry: bool = False
    """Whether its failure is worth another attempt."""

    def begun(self, event: Begin) -> "Attempt":
        return Attempt(event.request, event.task, event.legs, event.timeout_s)

    def reported(self, event: Report) -> "Attempt":
        stage = _STAGE_OF[type(event)]
        legs = [
            Leg(leg.role, leg.worker, leg.peer, stage) if leg.role == event.role and leg.stage < stage else leg
            for leg in self.legs
        ]
        return replace(self, legs=tuple(legs))

    def failed_early(self, event: GaveUp | WorkerLost) -> "Attempt":
        if isinstance(event, WorkerLost):
            return replace(self, retry=True)
        return replace(self.reported(event), retry=event.retry)

    def given_up_telling(self, _: Expired) -> "Attempt":
        return replace(self, legs=tuple(replace(leg, stage=ENDED) for leg in self.legs))

    def is_last_leg(self, event: Report | WorkerLost) -> bool:
        return event.role == self.legs[-1].role

    def is_unended(self) -> bool:
        return any(leg.stage != ENDED for leg in self.legs)


def _assign(attempt: Entity[Attempt]) -> Iterator[Effect]:
    data = attempt.data
    for leg in data.legs:
        if leg.stage == OFFERED:
            assign = Assign(data.request, attempt.key, leg.role, leg.worker, data.task, data.legs[0].peer)
            yield Send(leg.peer, "assignment", assignment_key(attempt.key, leg.role), assign)


def _cancel(attempt: Entity[Attempt]) -> Iterator[Effect]:
    for leg in attempt.data.legs:
        if leg.stage != ENDED:
            cancel = Cancel(attempt.key, leg.role, attempt.failure or _NOT_NEEDED)
            yield Send(leg.peer, "assignment", assignment_key(attempt.key, leg.role), cancel)


def _note(attempt: Entity[Attempt], event: Producing | Finished | GaveUp) -> tuple[Effect]:
    noted = Noted(outcome=type(event) is not Producing)
    return (Send(event.sender, "assignment", assignment_key(attempt.key, event.role), noted),)


def _note_giving_up(attempt: Entity[Attempt], event: GaveUp) -> Iterator[Effect]:
    yield from _note(attempt, event)
    if event.failure.code == NOT_REGISTERED:
        for leg in attempt.data.legs:
            if leg.role == event.role:
                yield Submit("worker", leg.worker, Fail(event.failure))


def _complete(attempt: Entity[Attempt], event: Finished) -> tuple[Effect, ...]:
    done = AttemptDone(attempt.key, event.result)
    return (*_note(attempt, event), Submit("request", attempt.data.request, done))


def _tell_request(attempt: Entity[Attempt]) -> Iterator[Effect]:
    assert attempt.failure is not None
    yield Submit("request", attempt.data.request, AttemptFailed(attempt.key, attempt.failure, attempt.data.retry))


def _blame(_: Attempt, event: GaveUp) -> Failure:
    return Failure(event.failure.code, event.failure.message, event.failure.peer or event.sender)


def _timeout(attempt: Entity[Attempt]) -> float:
    return attempt.data.timeout_s


UNFINISHED = (DISPATCHED, DECODING)
_FINAL = (DONE, FAILED)
_last = Attempt.is_last_leg
_reported = Attempt.reported

# fmt: off
ATTEMPT: Machine[Attempt] = Machine(
    "attempt",
    data=Attempt,
    states=[
        State(DISPATCHED, rank=0, deadline=_timeout, owes=_assign, waits_for="the first token"),
        State(DECODING,   rank=1, deadline=_timeout, owes=_assign, waits_for="the last token"),
        State(DONE,   final=True, owes=_cancel, deadline=TELL_OUTCOME_S),
        State(FAILED, final=True, owes=_cancel, deadline=TELL_OUTCOME_S, entered=_tell_request),
    ],
    edges=[
        edge(NEW, Begin, DISPATCHED, apply=Attempt.begun),
        edge(UNFINISHED, Accepted, STAY, apply=_reported),
        edge(DISPATCHED, Producing, DECODING, when=_last, apply=_reported, react=_note),
        edge(UNFINISHED, Producing, STAY, apply=_reported, react=_note),
        edge(UNFINISHED, Finished, DONE, when=_last, apply=_reported, react=_complete),
        edge((*UNFINISHED, *_FINAL), Finished, STAY, apply=_reported, react=_note),

        # Before any output, any leg's failure may be retried. After it, only the last leg matters,
        # and its failure is never retried: the client would get the start of its answer twice.
        edge(DISPATCHED, GaveUp, FAILED, apply=Attempt.failed_early, failure=_blame, react=_note_giving_up),
        edge(DISPATCHED, WorkerLost, FAILED, apply=Attempt.failed_early),
        edge(DECODING, GaveUp, FAILED, when=_last, apply=_reported, failure=_blame, react=_note),
        edge(DECODING, WorkerLost, FAILED, when=_last),
        ignore(DECODING, WorkerLost, "that worker's part is over"),
        edge((DECODING, *_FINAL), GaveUp, STAY, apply=_reported, react=_note),

        edge(_FINAL, Expired, STAY, apply=Attempt.given_up_telling),
        ignore((NEW, *_FINAL), Producing, "the attempt is over", react=_note),
        ignore(NEW, Finished, "the attempt is over", react=_note),
        ignore(NEW, GaveUp, "the attempt is over", react=_note),
    ],
    keep_open=lambda attempt: attempt.data.is_unended(),
    shed=lambda attempt: replace(attempt, task=Task()),
    survives_restart=False,
    tombstone_s=TOMBSTONE_S,
    max_tombstones=MAX_TOMBSTONES,
)
# fmt: on
