"""The leader's machine for a worker group. Losing any rank ends the group.

States:
    formed: Every rank has joined, and the group takes commands.
    closed: The user has closed the group. `Disband` is re-sent until every rank has left.
    failed: A rank was lost, or the leader failed the group. `Disband` is re-sent in the same way.
"""

from collections.abc import Iterable, Iterator

from ...events.event import Event, Failure
from .. import FAILED, NEW, NO_DEADLINE, STAY, Data, Effect, Entity, Expired, Send, State, edge, replace
from ..machine import BuiltInMachine, Machine
from ..peer.machine import PeerGone, PeersHungUp
from .protocol import GROUP_MACHINE, RANK_MACHINE, Disband, Left, RankFailure, RankFailures

FORMED, CLOSED = "formed", "closed"

_NOTIFY_S = 600
"""How long a group that has ended keeps re-sending `Disband`."""


class Form(Event):
    """From the leader: every rank has passed the group's barrier."""

    peers: tuple[str, ...]
    """The peer id of each rank."""


class Exited(Event):
    """From the leader: it has seen the process of a rank that it launched end."""

    rank: int
    """The rank whose process ended."""
    why: str
    """How the process ended, for people."""


class Close(Event):
    """From the user: it has closed the group."""


class GroupData(Data, omit_defaults=True):
    """What the leader remembers of a group."""

    peers: tuple[str, ...] = ()
    """The peer id of each rank."""
    untold: tuple[int, ...] = ()
    """The ranks that may still be waiting for commands, and so need a `Disband` when the group ends."""
    lost: RankFailures = ()
    """The ranks that were lost, with the causes. One that is unreachable may be alive, so it stays in `untold`."""

    def open(self, event: Form) -> "GroupData":
        return GroupData(event.peers, tuple(range(len(event.peers))))

    def record_departure(self, event: Left | Exited) -> "GroupData":
        """Record the loss of a rank that has left or exited, and therefore needs no `Disband`."""
        return self._mark_lost([event.rank], event.why).mark_notified(event)

    def record_peer_gone(self, event: PeerGone) -> "GroupData":
        return self._mark_lost(self._ranks_at([event.failure.peer]), event.failure.message)

    def record_hang_up(self, event: PeersHungUp) -> "GroupData":
        return self._mark_lost(self._ranks_at(event.peers), "its process has closed its connection")

    def mark_notified(self, event: Left | Exited) -> "GroupData":
        return replace(self, untold=tuple(rank for rank in self.untold if rank != event.rank))

    def stop_notifying(self, _: Expired) -> "GroupData":
        return replace(self, untold=())

    def is_unnotified(self, event: Left | Exited) -> bool:
        return event.rank in self.untold

    def awaited(self) -> list[int]:
        """Return the ranks that have neither left nor been lost."""
        lost = dict(self.lost)
        return [rank for rank in self.untold if rank not in lost]

    def rank_lost_failure(self, _: Event) -> Failure:
        message = "; ".join(f"rank {rank} was lost: {failure.message}" for rank, failure in self.lost)
        return Failure("rank_lost", message, self.lost[0][1].peer if self.lost else None)

    def _ranks_at(self, peers: Iterable[str | None]) -> list[int]:
        return [rank for rank, peer in enumerate(self.peers) if peer in peers]

    def _mark_lost(self, ranks: list[int], why: str) -> "GroupData":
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
        State(CLOSED, final=True, deadline=_NOTIFY_S, owes=_disband),
        State(FAILED, final=True, deadline=_NOTIFY_S, owes=_disband),
    ],
    edges=[
        edge(NEW, Form, FORMED, apply=GroupData.open),
        edge(FORMED, Close, CLOSED),
        edge(FORMED, Left, FAILED,
             when=GroupData.is_unnotified, apply=GroupData.record_departure, failure=GroupData.rank_lost_failure),
        edge(FORMED, Exited, FAILED,
             when=GroupData.is_unnotified, apply=GroupData.record_departure, failure=GroupData.rank_lost_failure),
        # There is no row for `PeerSilent`, because a long C call that holds the GIL also stops heartbeats.
        edge(FORMED, PeerGone, FAILED, apply=GroupData.record_peer_gone, failure=GroupData.rank_lost_failure),
        edge(FORMED, PeersHungUp, FAILED, apply=GroupData.record_hang_up, failure=GroupData.rank_lost_failure),
        edge(_ENDED, Left, STAY, apply=GroupData.mark_notified),
        edge(_ENDED, Exited, STAY, apply=GroupData.mark_notified),
        edge(_ENDED, PeerGone, STAY, apply=GroupData.record_peer_gone),
        edge(_ENDED, PeersHungUp, STAY, apply=GroupData.record_hang_up),
        edge(_ENDED, Expired, STAY, apply=GroupData.stop_notifying),
    ],
    keep_open=lambda group: bool(group.data.untold),
    watched_peers=lambda group: [group.data.peers[rank] for rank in group.data.awaited()],
    survives_restart=False,
    max_tombstones=1000,
)
# fmt: on
