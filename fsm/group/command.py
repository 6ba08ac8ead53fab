"""The leader's machine for one command of a worker group.

A command that has failed may still be running on some ranks, so its entity stays open until every rank has answered or
the group has ended.

States:
    queued: An earlier command has not been answered by every rank.
    running: The command has been sent, and some ranks have not answered.
    failing: One rank has failed, and the others have a short grace period to answer.
    done: Every rank has returned a result.
    failed: A rank failed, the deadline passed, the call was cancelled, or the group ended.
"""

from collections.abc import Iterator

from ...events.event import Event, Failure
from .. import FAILED, NEW, STAY, Data, Effect, Entity, Expired, Send, State, edge, ignore, replace
from ..machine import BuiltInMachine, Machine
from .protocol import COMMAND_MACHINE, RANK_MACHINE, Ran, RankFailure, RankFailures, Run, Running

QUEUED, RUNNING, FAILING, DONE = "queued", "running", "failing", "done"


class Start(Event):
    """From the leader: every earlier command has been answered, so this one may be sent."""

    serial: int
    """The command's position in the group's order, counting from 1."""
    peers: tuple[str, ...]
    """The peer id of each rank."""


class Issue(Event, omit_defaults=True):
    """From the user: it has called a command."""

    _skip_validation = True

    group: str
    """The group's key."""
    name: str
    """The name of the command."""
    arguments: bytes
    """The encoded arguments."""
    due_at: float
    """The time, on the leader's clock, at which the call times out."""
    grace_s: float
    """How long to wait for the other ranks once one has failed. They may be stuck in a collective with it."""
    start: Start | None = None
    """Starts the command at once. None if an earlier command is ahead of it."""
    request: str | None = None
    """A label by which `story` finds the command."""


class Abandon(Event, omit_defaults=True):
    """From the leader: the group has ended, so no more answers are awaited."""

    failure: Failure
    """Why the group ended."""
    lost: RankFailures = ()
    """The ranks that the group has lost."""


class CommandData(Data, omit_defaults=True):
    """What the leader remembers of one command."""

    issue: Issue | None = None
    """The call."""
    start: Start | None = None
    """The command's serial and ranks, or None until it starts."""
    awaited: tuple[int, ...] = ()
    """The ranks that have not answered `Ran`."""
    reached: tuple[int, ...] = ()
    """The ranks that have answered `Running`, and so need not be sent the arguments again."""
    results: tuple[tuple[int, bytes], ...] = ()
    """Pairs of a rank and its encoded result, in the order of their arrival."""
    failures: RankFailures = ()
    """The ranks that have failed, with their causes."""
    abandoned: bool = False
    """Whether the group ended while the command was open."""

    def open(self, event: Issue) -> "CommandData":
        return CommandData(event) if event.start is None else CommandData(event).begin(event.start)

    def begin(self, event: Start) -> "CommandData":
        return CommandData(self.issue, event, tuple(range(len(event.peers))))

    def mark_running(self, event: Running) -> "CommandData":
        return replace(self, reached=(*self.reached, event.rank))

    def record_answer(self, event: Ran) -> "CommandData":
        awaited = tuple([rank for rank in self.awaited if rank != event.rank])
        if event.failure is None:
            return replace(self, awaited=awaited, results=(*self.results, (event.rank, event.result)))
        return replace(self, awaited=awaited, failures=(*self.failures, (event.rank, event.failure)))

    def record_late_answer(self, event: Ran) -> "CommandData":
        """Note that a rank has finished a command that had already failed. Its result is dropped."""
        return replace(self, awaited=tuple(rank for rank in self.awaited if rank != event.rank))

    def time_out(self, _: Expired) -> "CommandData":
        """Record a `deadline` failure for each rank that has not answered."""
        peers = self.start.peers if self.start else ()
        late = ((rank, RankFailure("deadline", "it did not answer in time", peers[rank])) for rank in self.awaited)
        return replace(self, failures=tuple(late))

    def abandon(self, event: Abandon) -> "CommandData":
        known = dict(self.failures)
        lost = (entry for entry in event.lost if entry[0] not in known)
        return replace(self, failures=(*self.failures, *lost), abandoned=True)

    def is_awaited(self, event: Ran) -> bool:
        return event.rank in self.awaited

    def is_first_running(self, event: Running) -> bool:
        return event.rank in self.awaited and event.rank not in self.reached

    def next_state(self) -> str:
        """Return the state that this data calls for."""
        if self.start is None:
            return QUEUED
        if self.failures:
            return FAILING if self.awaited else FAILED
        return RUNNING if self.awaited else DONE

    def is_settled(self) -> bool:
        """Return whether the command waits for no rank: all have answered, it never started, or the group has ended."""
        return self.abandoned or not self.awaited

    def first_cause(self, _: Event) -> Failure:
        """Return the command's failure, which is that of the first rank to fail."""
        rank, failure = self.failures[0]
        return Failure(failure.code, f"rank {rank}: {failure}", failure.peer)


def _send_run(command: Entity[CommandData]) -> Iterator[Effect]:
    data = command.data
    if data.issue is not None and data.start is not None and not data.abandoned:
        run = Run(command.key, data.start.serial, data.issue.name, data.issue.arguments)
        for rank in data.awaited:
            message = replace(run, arguments=b"") if rank in data.reached else run
            yield Send(data.start.peers[rank], RANK_MACHINE, data.issue.group, message)


def _time_left(command: Entity[CommandData]) -> float:
    """Return the seconds from entering this state to the call's deadline, or to the end of the grace period."""
    issue = command.data.issue
    assert issue is not None
    left_s = max(0.0, issue.due_at - command.since)
    return min(left_s, issue.grace_s) if command.state == FAILING else left_s


def not_started_failure(*_: object) -> Failure:
    return Failure("not_started", "it waited for an earlier command until its deadline, so no rank ran it")


def _deadline_failure(command: CommandData, _: Expired) -> Failure:
    return Failure("deadline", f"rank {', '.join(map(str, command.awaited))} did not answer in time")


_STARTED = (RUNNING, FAILING, FAILED)
_next_state, _cause = CommandData.next_state, CommandData.first_cause

# fmt: off
COMMAND: Machine[CommandData] = BuiltInMachine(
    COMMAND_MACHINE,
    data=CommandData,
    states=[
        State(QUEUED,  rank=0, deadline=_time_left, waits_for="every rank to answer the command before it"),
        State(RUNNING, rank=1, deadline=_time_left, owes=_send_run, waits_for="every rank's answer"),
        State(FAILING, rank=2, deadline=_time_left, owes=_send_run, waits_for="the remaining ranks' answers"),
        State(DONE,   final=True, tombstone=False),
        State(FAILED, final=True, tombstone=False, owes=_send_run),
    ],
    edges=[
        edge(NEW, Issue, (QUEUED, RUNNING), apply=CommandData.open, choose=lambda c: RUNNING if c.start else QUEUED),
        edge(QUEUED, Start, RUNNING, apply=CommandData.begin),
        edge(_STARTED, Running, STAY, when=CommandData.is_first_running, apply=CommandData.mark_running),
        edge(RUNNING, Ran, (STAY, FAILING, DONE, FAILED), when=CommandData.is_awaited, apply=CommandData.record_answer,
             choose=_next_state, failure=_cause),
        edge(FAILING, Ran, (STAY, FAILED),
             when=CommandData.is_awaited, apply=CommandData.record_answer, choose=_next_state, failure=_cause),
        edge(FAILED, Ran, STAY, when=CommandData.is_awaited, apply=CommandData.record_late_answer),
        *(ignore(_STARTED, answer, "repeated") for answer in (Running, Ran)),

        edge(QUEUED, Expired, FAILED, failure=not_started_failure),
        edge(RUNNING, Expired, FAILED, apply=CommandData.time_out, failure=_deadline_failure),
        edge(FAILING, Expired, FAILED, failure=_cause),
        edge((QUEUED, RUNNING, FAILING), Abandon, FAILED, apply=CommandData.abandon),
        edge(FAILED, Abandon, STAY, apply=CommandData.abandon),
    ],
    keep_open=lambda command: not command.data.is_settled(),
    has_exact_deadlines=True,
    survives_restart=False,
)
# fmt: on
