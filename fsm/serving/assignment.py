"""One worker's part in one attempt, as that worker sees it."""

from collections.abc import Iterator

from msgspec.structs import replace

from ...events.event import Event, Failure, Message
from ..effects import Send, Submit
from ..engine import Engine
from ..machine import BuiltInMachine, Machine
from ..table import FAILED, NEW, NO_DEADLINE, STAY, Data, Effect, Entity, Expired, Fail, State, edge, ignore
from .registration import ACTIVE, REGISTRATION, DropAssignments
from .worker_protocol import (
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
)

ASSIGNED, PRODUCING, FINISHED = "assigned", "producing", "finished"


class FirstToken(Event):
    pass


class Finish(Event):
    result: bytes = b""


class GiveUp(Event):
    failure: Failure
    retry: bool = True


class CheckRegistration(Effect):
    """Fails an assignment that was meant for a registration that has ended."""

    assignment: str
    worker: str


class AssignmentData(Data):
    coordinator: str = ""
    attempt: str = ""
    role: Role = "prefill"
    assign: Assign | None = None
    result: bytes = b""
    retry: bool = True
    first_token_noted: bool = False
    outcome_noted: bool = False

    def assigned(self, event: Assign) -> "AssignmentData":
        return AssignmentData(event.sender, event.attempt, event.role, event)

    def cancelled(self, event: Cancel) -> "AssignmentData":
        return replace(self, coordinator=event.sender, attempt=event.attempt, role=event.role, outcome_noted=True)

    def produced(self, _: FirstToken) -> "AssignmentData":
        """In case the report of a failure arrives and that of the first token does not."""
        return replace(self, retry=self.role not in ("decode", "union"))

    def finished(self, event: Finish) -> "AssignmentData":
        return replace(self, result=event.result)

    def given_up(self, event: GiveUp) -> "AssignmentData":
        return replace(self, retry=self.retry and event.retry)

    def noted(self, event: Noted) -> "AssignmentData":
        return replace(self, first_token_noted=True, outcome_noted=self.outcome_noted or event.outcome)

    def given_up_telling(self, _: Expired) -> "AssignmentData":
        return replace(self, outcome_noted=True)


def _report(assignment: Entity[AssignmentData], _: object = None) -> tuple[Effect]:
    data = assignment.data
    report: Message
    if assignment.failure is not None:
        report = GaveUp(data.role, assignment.failure, data.retry)
    elif assignment.state == FINISHED:
        report = Finished(data.role, data.result)
    else:
        report = Producing(data.role) if assignment.state == PRODUCING else Accepted(data.role)
    return (Send(data.coordinator, "attempt", data.attempt, report),)


def _report_first_token(assignment: Entity[AssignmentData]) -> tuple[Effect, ...]:
    return () if assignment.data.first_token_noted else _report(assignment)


def _check_registration(assignment: Entity[AssignmentData], event: Assign) -> tuple[Effect]:
    return (CheckRegistration(assignment.key, event.worker),)


UNFINISHED = (ASSIGNED, PRODUCING)
_FINAL = (FINISHED, FAILED)

ASSIGNMENT: Machine[AssignmentData] = BuiltInMachine(
    "assignment",
    data=AssignmentData,
    states=[
        # The attempt has the deadline, and cancels this when it passes.
        State(ASSIGNED, rank=0, deadline=NO_DEADLINE, waits_for="its engine to produce a token"),
        State(
            PRODUCING,
            rank=1,
            deadline=NO_DEADLINE,
            owes=_report_first_token,
            waits_for="its engine to finish",
        ),
        State(FINISHED, final=True, owes=_report, deadline=TELL_OUTCOME_S),
        State(FAILED, final=True, owes=_report, deadline=TELL_OUTCOME_S),
    ],
    edges=[
        edge(NEW, Assign, ASSIGNED, apply=AssignmentData.assigned, react=_check_registration),
        ignore((*UNFINISHED, *_FINAL), Assign, "repeated", react=_report),
        edge(ASSIGNED, FirstToken, PRODUCING, apply=AssignmentData.produced),
        edge(UNFINISHED, Finish, FINISHED, apply=AssignmentData.finished),
        edge(UNFINISHED, GiveUp, FAILED, apply=AssignmentData.given_up),
        # A cancellation that overtakes its assignment opens it, as failed.
        edge((NEW, *UNFINISHED), Cancel, FAILED, apply=AssignmentData.cancelled, react=_report),
        ignore(_FINAL, Cancel, "it has ended", react=_report),
        edge((PRODUCING, *_FINAL), Noted, STAY, apply=AssignmentData.noted),
        edge(_FINAL, Expired, STAY, apply=AssignmentData.given_up_telling),
    ],
    keep_open=lambda assignment: not assignment.data.outcome_noted,
    shed=lambda duty: replace(duty, assign=None, result=b""),
    survives_restart=False,
    tombstone_s=TOMBSTONE_S,
    max_tombstones=MAX_TOMBSTONES,
)


def add_assignment_resolvers(engine: Engine) -> None:
    """An assignment lasts only as long as the registration that it was made to."""
    assignments, registrations = engine.store(ASSIGNMENT), engine.store(REGISTRATION)

    def check(question: CheckRegistration) -> Iterator[Effect]:
        registration = registrations.open.get(question.worker)
        if registration is None or registration.state not in ACTIVE:
            failure = Failure(NOT_REGISTERED, "the worker's registration had ended")
            yield Submit(ASSIGNMENT, question.assignment, Fail(failure))

    def drop(order: DropAssignments) -> Iterator[Effect]:
        for assignment in assignments.open.values():
            assign = assignment.data.assign
            if assign is not None and assign.worker == order.registration and assignment.state in UNFINISHED:
                yield Submit(ASSIGNMENT, assignment.key, Fail(order.failure))

    engine.add_resolver(CheckRegistration, check)
    engine.add_resolver(DropAssignments, drop)
