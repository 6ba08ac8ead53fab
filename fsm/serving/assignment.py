"""The `assignment` machine, on a worker: that worker's part in one attempt.

States:
    assigned: The engine has the work, and has produced no token yet.
    producing: The engine has produced its first token.
    finished, failed: The work has ended. The outcome is re-sent until the coordinator acknowledges it.
"""

from collections.abc import Iterator

from ...events.event import Event, Failure, Message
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
    replace,
)
from ..engine import Engine
from ..machine import BuiltInMachine, Machine
from .registration import ACTIVE, REGISTRATION, DropAssignments
from .worker_protocol import (
    MAX_TOMBSTONES,
    NOT_REGISTERED,
    NOTIFY_OUTCOME_S,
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
    """The engine has produced its first token."""

    _skip_validation = True


class Finish(Event, omit_defaults=True):
    """The engine has finished its part."""

    _skip_validation = True
    result: bytes = b""
    """What the worker returns. The last worker's result is the request's result."""


class GiveUp(Event, omit_defaults=True):
    """The engine, or one of the assignment's rooms, has failed."""

    failure: Failure
    """The cause."""
    retry: bool = True
    """Whether the request may be tried again."""


class CheckRegistration(Effect):
    """Fails a new assignment if the registration that it was sent to has ended."""

    assignment: str
    """The assignment's key."""
    worker: str
    """The registration's key."""


class AssignmentData(Data, omit_defaults=True):
    """The data of an `assignment` entity."""

    coordinator: str = ""
    """The peer that gets the reports."""
    attempt: str = ""
    """The attempt's key."""
    role: Role = "prefill"
    """The worker's role in the attempt."""
    assign: Assign | None = None
    """The message that opened the assignment. It is None in a tombstone, or if `Cancel` arrived first."""
    result: bytes = b""
    """The result that the engine gave."""
    retry: bool = True
    """Whether a failure of this assignment allows another attempt."""
    first_token_noted: bool = False
    """Whether the coordinator has acknowledged the first token."""
    outcome_noted: bool = False
    """Whether the outcome needs no more reporting: it was acknowledged, cancelled, or reported for too long."""

    def assigned(self, event: Assign) -> "AssignmentData":
        return AssignmentData(event.sender, event.attempt, event.role, event)

    def cancelled(self, event: Cancel) -> "AssignmentData":
        return replace(self, coordinator=event.sender, attempt=event.attempt, role=event.role, outcome_noted=True)

    def produced(self, _: FirstToken) -> "AssignmentData":
        """Forbid a retry once the client may have output, in case `GaveUp` arrives but `Producing` was lost."""
        return replace(self, retry=self.role not in ("decode", "union"))

    def finished(self, event: Finish) -> "AssignmentData":
        return replace(self, result=event.result)

    def given_up(self, event: GiveUp) -> "AssignmentData":
        return replace(self, retry=self.retry and event.retry)

    def acknowledged(self, event: Noted) -> "AssignmentData":
        return replace(self, first_token_noted=True, outcome_noted=self.outcome_noted or event.outcome)

    def stop_notifying(self, _: Expired) -> "AssignmentData":
        return replace(self, outcome_noted=True)


def _report(assignment: Entity[AssignmentData], _: object = None) -> tuple[Effect]:
    """Send the assignment's current state to its attempt."""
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
        # The attempt has the deadline, and cancels the assignment when that passes.
        State(ASSIGNED, rank=0, deadline=NO_DEADLINE, waits_for="its engine to produce a token"),
        State(
            PRODUCING,
            rank=1,
            deadline=NO_DEADLINE,
            owes=_report_first_token,
            waits_for="its engine to finish",
        ),
        State(FINISHED, final=True, owes=_report, deadline=NOTIFY_OUTCOME_S),
        State(FAILED, final=True, owes=_report, deadline=NOTIFY_OUTCOME_S),
    ],
    edges=[
        edge(NEW, Assign, ASSIGNED, apply=AssignmentData.assigned, react=_check_registration),
        ignore((*UNFINISHED, *_FINAL), Assign, "repeated", react=_report),
        edge(ASSIGNED, FirstToken, PRODUCING, apply=AssignmentData.produced),
        edge(UNFINISHED, Finish, FINISHED, apply=AssignmentData.finished),
        edge(UNFINISHED, GiveUp, FAILED, apply=AssignmentData.given_up),
        # A Cancel that arrives before its Assign opens the assignment as failed, so the late Assign is ignored.
        edge((NEW, *UNFINISHED), Cancel, FAILED, apply=AssignmentData.cancelled, react=_report),
        ignore(_FINAL, Cancel, "it has ended", react=_report),
        edge((PRODUCING, *_FINAL), Noted, STAY, apply=AssignmentData.acknowledged),
        edge(_FINAL, Expired, STAY, apply=AssignmentData.stop_notifying),
    ],
    keep_open=lambda assignment: not assignment.data.outcome_noted,
    shed=lambda data: replace(data, assign=None, result=b""),
    survives_restart=False,
    tombstone_s=TOMBSTONE_S,
    max_tombstones=MAX_TOMBSTONES,
)


def add_assignment_resolvers(engine: Engine) -> None:
    """Add the resolvers that fail a worker's assignments when its registration ends."""
    assignments, registrations = engine.store(ASSIGNMENT), engine.store(REGISTRATION)

    def check(query: CheckRegistration) -> Iterator[Effect]:
        registration = registrations.open.get(query.worker)
        if registration is None or registration.state not in ACTIVE:
            failure = Failure(NOT_REGISTERED, "the worker's registration had ended")
            yield Submit(ASSIGNMENT, query.assignment, Fail(failure))

    def drop(effect: DropAssignments) -> Iterator[Effect]:
        for assignment in assignments.open.values():
            assign = assignment.data.assign
            if assign is not None and assign.worker == effect.registration and assignment.state in UNFINISHED:
                yield Submit(ASSIGNMENT, assignment.key, Fail(effect.failure))

    engine.add_resolver(CheckRegistration, check)
    engine.add_resolver(DropAssignments, drop)
