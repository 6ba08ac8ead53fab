"""One command, on the leader. Failed does not mean over: it stays open until no rank can still be running it."""

from collections.abc import Iterator

from msgspec.structs import replace

from ...events.event import Event, Failure
from ..effects import Send
from ..machine import BuiltInMachine, Machine
from ..table import FAILED, NEW, STAY, Data, Effect, Entity, Expired, State, edge, ignore
from .protocol import COMMAND_MACHINE, RANK_MACHINE, Blame, Ran, RankFailure, Run, Running

QUEUED, RUNNING, FAILING, DONE = "queued", "running", "failing", "done"


class Start(Event):
    serial: int
    peers: tuple[str, ...]


class Issue(Event):
    _skip_validation = True

    group: str
    name: str
    arguments: bytes
    due_at: float
    grace_s: float
    """How long the others are awaited once a rank has raised, since they may be in a collective with it."""
    start: Start | None = None
    """If nothing is ahead of it."""
    request: str | None = None


class Abandon(Event):
    """Its group has ended."""

    failure: Failure
    lost: Blame = ()


class CommandData(Data):
    issue: Issue | None = None
    start: Start | None = None
    awaited: tuple[int, ...] = ()
    reached: tuple[int, ...] = ()
    """The ranks that are known to be running it."""
    results: tuple[tuple[int, bytes], ...] = ()
    failures: Blame = ()
    abandoned: bool = False

    def issued(self, event: Issue) -> "CommandData":
        return CommandData(event) if event.start is None else CommandData(event).started(event.start)

    def started(self, event: Start) -> "CommandData":
        return CommandData(self.issue, event, tuple(range(len(event.peers))))

    def begun(self, event: Running) -> "CommandData":
        return replace(self, reached=(*self.reached, event.rank))

    def answered(self, event: Ran) -> "CommandData":
        awaited = tuple([rank for rank in self.awaited if rank != event.rank])
        if event.failure is None:
            return replace(self, awaited=awaited, results=(*self.results, (event.rank, event.result)))
        return replace(self, awaited=awaited, failures=(*self.failures, (event.rank, event.failure)))

    def answered_late(self, event: Ran) -> "CommandData":
        return replace(self, awaited=tuple(rank for rank in self.awaited if rank != event.rank))

    def timed_out(self, _: Expired) -> "CommandData":
        peers = self.start.peers if self.start else ()
        late = ((rank, RankFailure("deadline", "it did not answer in time", peers[rank])) for rank in self.awaited)
        return replace(self, failures=tuple(late))

    def dropped(self, event: Abandon) -> "CommandData":
        known = dict(self.failures)
        lost = (blame for blame in event.lost if blame[0] not in known)
        return replace(self, failures=(*self.failures, *lost), abandoned=True)

    def awaits(self, event: Ran) -> bool:
        return event.rank in self.awaited

    def is_news(self, event: Running) -> bool:
        return event.rank in self.awaited and event.rank not in self.reached

    def stage(self) -> str:
        if self.start is None:
            return QUEUED
        if self.failures:
            return FAILING if self.awaited else FAILED
        return RUNNING if self.awaited else DONE

    def is_settled(self) -> bool:
        return self.abandoned or not self.awaited

    def first_cause(self, _: Event) -> Failure:
        rank, failure = self.failures[0]
        return Failure(failure.code, f"rank {rank}: {failure}", failure.peer)


def _run(command: Entity[CommandData]) -> Iterator[Effect]:
    data = command.data
    if data.issue is not None and data.start is not None and not data.abandoned:
        run = Run(command.key, data.start.serial, data.issue.name, data.issue.arguments)
        for rank in data.awaited:
            message = replace(run, arguments=b"") if rank in data.reached else run
            yield Send(data.start.peers[rank], RANK_MACHINE, data.issue.group, message)


def _time_left(command: Entity[CommandData]) -> float:
    issue = command.data.issue
    assert issue is not None
    left_s = max(0.0, issue.due_at - command.since)
    return min(left_s, issue.grace_s) if command.state == FAILING else left_s


def _never_started(*_: object) -> Failure:
    return Failure("not_started", "an earlier command was still running at its deadline, so no rank ran it")


def _late(command: CommandData, _: Expired) -> Failure:
    return Failure("deadline", f"rank {', '.join(map(str, command.awaited))} did not answer in time")


_SENT = (RUNNING, FAILING, FAILED)
_stage, _cause = CommandData.stage, CommandData.first_cause

# fmt: off
COMMAND: Machine[CommandData] = BuiltInMachine(
    COMMAND_MACHINE,
    data=CommandData,
    states=[
        State(QUEUED,  rank=0, deadline=_time_left, waits_for="every rank to answer the command before it"),
        State(RUNNING, rank=1, deadline=_time_left, owes=_run, waits_for="every rank's answer"),
        State(FAILING, rank=2, deadline=_time_left, owes=_run, waits_for="the other ranks' answers, briefly"),
        State(DONE,   final=True, tombstone=False),
        State(FAILED, final=True, tombstone=False, owes=_run),
    ],
    edges=[
        edge(NEW, Issue, (QUEUED, RUNNING), apply=CommandData.issued, choose=lambda c: RUNNING if c.start else QUEUED),
        edge(QUEUED, Start, RUNNING, apply=CommandData.started),
        edge(_SENT, Running, STAY, when=CommandData.is_news, apply=CommandData.begun),
        edge(RUNNING, Ran, (STAY, FAILING, DONE, FAILED), when=CommandData.awaits, apply=CommandData.answered,
             choose=_stage, failure=_cause),
        edge(FAILING, Ran, (STAY, FAILED), when=CommandData.awaits, apply=CommandData.answered, choose=_stage, failure=_cause),
        edge(FAILED, Ran, STAY, when=CommandData.awaits, apply=CommandData.answered_late),
        *(ignore(_SENT, answer, "repeated") for answer in (Running, Ran)),

        edge(QUEUED, Expired, FAILED, failure=_never_started),
        edge(RUNNING, Expired, FAILED, apply=CommandData.timed_out, failure=_late),
        edge(FAILING, Expired, FAILED, failure=_cause),
        edge((QUEUED, RUNNING, FAILING), Abandon, FAILED, apply=CommandData.dropped),
        edge(FAILED, Abandon, STAY, apply=CommandData.dropped),
    ],
    keep_open=lambda command: not command.data.is_settled(),
    survives_restart=False,
)
# fmt: on
