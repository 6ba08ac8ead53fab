"""A group, on its leader. Losing any rank ends it."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from ...events.event import Event, Failure
from ..effects import Send
from ..machine import BuiltInMachine, Machine
from ..peer.machine import PeerGone, PeersHungUp
from ..table import FAILED, NEW, NO_DEADLINE, STAY, Data, Effect, Entity, Expired, State, edge
from .protocol import GROUP_MACHINE, RANK_MACHINE, Blame, Disband, Left, RankFailure

FORMED, CLOSED = "formed", "closed"

_TELL_S = 600


class Form(Event):
    peers: tuple[str, ...]
    """By rank."""


class Exited(Event):
    """The leader has seen the rank's process end."""

    rank: int
    why: str


class Close(Event):
    pass


class GroupData(Data):
    peers: tuple[str, ...] = ()
    untold: tuple[int, ...] = ()
    """The ranks that may still be waiting for commands."""
    lost: Blame = ()
    """Those that could no longer be reached. They are still told, since they may only have been cut off."""

    def formed(self, event: Form) -> "GroupData":
        return GroupData(event.peers, tuple(range(len(event.peers))))

    def deserted(self, event: Left | Exited) -> "GroupData":
        return self._bereft([event.rank], event.why).told(event)

    def cut_off(self, event: PeerGone) -> "GroupData":
        return self._bereft(self._ranks_at([event.failure.peer]), event.failure.message)

    def hung_up(self, event: PeersHungUp) -> "GroupData":
        return self._bereft(self._ranks_at(event.peers), "its process has closed its connection")

    def told(self, event: Left | Exited) -> "GroupData":
        return replace(self, untold=tuple(rank for rank in self.untold if rank != event.rank))

    def given_up(self, _: Expired) -> "GroupData":
        return replace(self, untold=())

    def has(self, event: Left | Exited) -> bool:
        return event.rank in self.untold

    def awaited(self) -> list[int]:
        lost = dict(self.lost)
        return [rank for rank in self.untold if rank not in lost]

    def cause(self, _: Event) -> Failure:
        message = "; ".join(f"rank {rank} was lost: {failure.message}" for rank, failure in self.lost)
        return Failure("rank_lost", message, self.lost[0][1].peer if self.lost else None)

    def _ranks_at(self, peers: Iterable[str | None]) -> list[int]:
        return [rank for rank, peer in enumerate(self.peers) if peer in peers]

    def _bereft(self, ranks: list[int], why: str) -> "GroupData":
        return replace(
            self, lost=self.lost + tuple((rank, RankFailure("lost", why, self.peers[rank])) for rank in ranks)
        )


def _disband(group: Entity[GroupData]) -> Iterator[Effect]:
    for rank in group.data.untold:
        yield Send(group.data.peers[rank], RANK_MACHINE, group.key, Disband(rank, group.failure))


_ENDED = (CLOSED, FAILED)

# fmt: off
GROUP: Machine[GroupData] = BuiltInMachine(
    GROUP_MACHINE,
    data=GroupData,
    states=[
        State(FORMED, rank=0, deadline=NO_DEADLINE, waits_for="commands"),
        State(CLOSED, final=True, deadline=_TELL_S, owes=_disband),
        State(FAILED, final=True, deadline=_TELL_S, owes=_disband),
    ],
    edges=[
        edge(NEW, Form, FORMED, apply=GroupData.formed),
        edge(FORMED, Close, CLOSED),
        edge(FORMED, Left, FAILED, when=GroupData.has, apply=GroupData.deserted, failure=GroupData.cause),
        edge(FORMED, Exited, FAILED, when=GroupData.has, apply=GroupData.deserted, failure=GroupData.cause),
        edge(FORMED, PeerGone, FAILED, apply=GroupData.cut_off, failure=GroupData.cause),
        edge(FORMED, PeersHungUp, FAILED, apply=GroupData.hung_up, failure=GroupData.cause),
        edge(_ENDED, Left, STAY, apply=GroupData.told),
        edge(_ENDED, Exited, STAY, apply=GroupData.told),
        edge(_ENDED, PeerGone, STAY, apply=GroupData.cut_off),
        edge(_ENDED, PeersHungUp, STAY, apply=GroupData.hung_up),
        edge(_ENDED, Expired, STAY, apply=GroupData.given_up),
    ],
    keep_open=lambda group: bool(group.data.untold),
    # Silence alone ends nothing until the peer is retired: a long C call that holds the GIL stops heartbeats too.
    watched_peers=lambda group: [group.data.peers[rank] for rank in group.data.awaited()],
    survives_restart=False,
    max_tombstones=1000,
)
# fmt: on
