"""One rank's place in a group. The key is the group's."""

from collections.abc import Iterator

from msgspec.structs import replace

from ...events.event import Event, Failure
from ..effects import Send
from ..machine import BuiltInMachine, Machine
from ..peer.machine import PeerGone, PeersHungUp
from ..table import FAILED, NEW, NO_DEADLINE, Data, Effect, Entity, State, edge, ignore
from .protocol import COMMAND_MACHINE, GROUP_MACHINE, RANK_MACHINE, Disband, Left, Ran, RankFailure, Run, Running

IDLE, BUSY, STOPPED = "idle", "busy", "stopped"


class Enrol(Event):
    leader: str
    rank: int


class Conclude(Event):
    _skip_validation = True

    command: str
    result: bytes = b""
    failure: RankFailure | None = None


class RankData(Data):
    leader: str = ""
    rank: int = 0
    serial: int = 0
    """Of the latest command that it has begun. It runs only the next, so it needs no list of those that it has run."""
    run: Run | None = None
    answer: Ran | None = None

    def enrolled(self, event: Enrol) -> "RankData":
        return RankData(event.leader, event.rank)

    def begun(self, event: Run) -> "RankData":
        return RankData(self.leader, self.rank, event.serial, event)

    def concluded(self, event: Conclude) -> "RankData":
        return RankData(self.leader, self.rank, self.serial, None, Ran(self.rank, event.result, event.failure))

    def is_next(self, event: Run) -> bool:
        return event.serial == self.serial + 1 and event.sender == self.leader

    def is_latest(self, event: Run) -> bool:
        return event.serial == self.serial and event.sender == self.leader

    def is_orderly(self, event: Disband) -> bool:
        return event.failure is None


def _answer(rank: Entity[RankData], event: Run | Conclude) -> Iterator[Effect]:
    yield Send(rank.data.leader, COMMAND_MACHINE, event.command, rank.data.answer or Running(rank.data.rank))


def _why(failure: Failure | None) -> str:
    return "it was dismissed" if failure is None else failure.message


def _acknowledge(rank: Entity[RankData], event: Disband) -> Iterator[Effect]:
    yield Send(event.sender, GROUP_MACHINE, rank.key, Left(event.rank, _why(rank.failure)))


def _leave(rank: Entity[RankData], _: Run | None = None) -> Iterator[Effect]:
    if rank.data.leader:
        yield Send(rank.data.leader, GROUP_MACHINE, rank.key, Left(rank.data.rank, _why(rank.failure)))


SERVING = (IDLE, BUSY)

# fmt: off
RANK: Machine[RankData] = BuiltInMachine(
    RANK_MACHINE,
    data=RankData,
    states=[
        State(IDLE, rank=0, deadline=NO_DEADLINE, waits_for="a command"),
        State(BUSY, rank=0, deadline=NO_DEADLINE, waits_for="its command to return; the leader keeps the deadline"),
        State(STOPPED, final=True),
        State(FAILED,  final=True, entered=_leave),
    ],
    edges=[
        edge(NEW, Enrol, IDLE, apply=RankData.enrolled),
        edge(IDLE, Run, BUSY, when=RankData.is_next, apply=RankData.begun),
        ignore(SERVING, Run, "repeated", when=RankData.is_latest, react=_answer),
        ignore(SERVING, Run, "late"),
        edge(BUSY, Conclude, IDLE, apply=RankData.concluded, react=_answer),

        # A dismissal can overtake the barrier's release, so it opens the entity too.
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
