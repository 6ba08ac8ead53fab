"""A rank's machine for its part in a worker group. The entity has the same key as the group.

States:
    idle: The rank waits for the next command.
    busy: The rank is running a command.
    stopped: The leader has closed the group.
    failed: The group has failed, the leader was lost, or the rank itself has failed.
"""

from collections.abc import Iterator

from ...events.event import Event, Failure
from .. import FAILED, NEW, NO_DEADLINE, Data, Effect, Entity, Send, State, edge, ignore, replace
from ..machine import BuiltInMachine, Machine
from ..peer.machine import PeerGone, PeersHungUp
from .protocol import COMMAND_MACHINE, GROUP_MACHINE, RANK_MACHINE, Disband, Left, Ran, RankFailure, Run, Running

IDLE, BUSY, STOPPED = "idle", "busy", "stopped"


class Enrol(Event):
    """From the rank's own process: it has passed the group's barrier, and now serves commands."""

    leader: str
    """The leader's peer id."""
    rank: int
    """This rank's number."""


class Conclude(Event, omit_defaults=True):
    """From the rank's own process: the current command has returned or failed."""

    _skip_validation = True

    command: str
    """The key of the command's entity on the leader."""
    result: bytes = b""
    """The encoded return value."""
    failure: RankFailure | None = None
    """Why there is no result, or None if the command returned."""


class RankData(Data, omit_defaults=True):
    """What a rank remembers."""

    leader: str = ""
    """The leader's peer id."""
    rank: int = 0
    """This rank's number."""
    serial: int = 0
    """The serial of the latest command begun. Only the next serial is accepted, so no command runs twice."""
    run: Run | None = None
    """The command that is running, if any."""
    answer: Ran | None = None
    """The answer to the latest command once it has ended, kept to answer a repeated `Run`."""

    def open(self, event: Enrol) -> "RankData":
        return RankData(event.leader, event.rank)

    def begin_command(self, event: Run) -> "RankData":
        return RankData(self.leader, self.rank, event.serial, event)

    def finish_command(self, event: Conclude) -> "RankData":
        return RankData(self.leader, self.rank, self.serial, None, Ran(self.rank, event.result, event.failure))

    def is_next(self, event: Run) -> bool:
        return event.serial == self.serial + 1 and event.sender == self.leader

    def is_latest(self, event: Run) -> bool:
        return event.serial == self.serial and event.sender == self.leader

    def is_orderly(self, event: Disband) -> bool:
        """Return whether the group was closed, as opposed to having failed."""
        return event.failure is None


def _answer(rank: Entity[RankData], event: Run | Conclude) -> Iterator[Effect]:
    """Send the leader the latest command's answer, or `Running` if the command has not ended."""
    yield Send(rank.data.leader, COMMAND_MACHINE, event.command, rank.data.answer or Running(rank.data.rank))


def _leave_reason(failure: Failure | None) -> str:
    return "it was dismissed" if failure is None else failure.message


def _acknowledge(rank: Entity[RankData], event: Disband) -> Iterator[Effect]:
    yield Send(event.sender, GROUP_MACHINE, rank.key, Left(event.rank, _leave_reason(rank.failure)))


def _leave(rank: Entity[RankData], _: Run | None = None) -> Iterator[Effect]:
    if rank.data.leader:
        yield Send(rank.data.leader, GROUP_MACHINE, rank.key, Left(rank.data.rank, _leave_reason(rank.failure)))


SERVING = (IDLE, BUSY)

# fmt: off
RANK: Machine[RankData] = BuiltInMachine(
    RANK_MACHINE,
    data=RankData,
    states=[
        State(IDLE, rank=0, deadline=NO_DEADLINE, waits_for="a command"),
        State(BUSY, rank=0, deadline=NO_DEADLINE, waits_for="its command to return"),  # The leader has the deadline.
        State(STOPPED, final=True),
        State(FAILED,  final=True, entered=_leave),
    ],
    edges=[
        edge(NEW, Enrol, IDLE, apply=RankData.open),
        edge(IDLE, Run, BUSY, when=RankData.is_next, apply=RankData.begin_command),
        ignore(SERVING, Run, "repeated", when=RankData.is_latest, react=_answer),
        ignore(SERVING, Run, "late"),
        edge(BUSY, Conclude, IDLE, apply=RankData.finish_command, react=_answer),

        # `Disband` can overtake the barrier's `Released`, and so arrive before `Enrol` has created the entity.
        edge((NEW, *SERVING), Disband, STOPPED, when=RankData.is_orderly, react=_acknowledge),
        edge((NEW, *SERVING), Disband, FAILED, react=_acknowledge),
        edge(SERVING, PeerGone, FAILED),
        edge(SERVING, PeersHungUp, FAILED),
        ignore((STOPPED, FAILED), Disband, "repeated", react=_acknowledge),
        ignore(FAILED, Run, "it has left", react=_leave),
    ],
    shed=lambda rank: replace(rank, run=None, answer=None),
    watched_peers=lambda rank: (rank.data.leader,),
    survives_restart=False,
    max_tombstones=1000,
)
# fmt: on
