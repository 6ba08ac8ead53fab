"""A leader's list of its node's ranks, by which a receiver finds them all from one address."""

import math

from ...events.event import Failure, Message
from ...events.peers import incarnation_of, name_of, node_name_of
from .protocol import Find, Found, NotFound, Source
from .sharding import RankLayout, pairings


class Present(Message):
    """From a rank to its leader, with each heartbeat, so that either may restart."""

    place: RankLayout


class RankDirectory:
    """It follows heartbeats, so it is not logged. What a receiver was told from it is, in `Found`."""

    def __init__(self, peer: str, place: RankLayout, leader: str | None, silence_s: float) -> None:
        self._peer = peer
        self._place = place
        self._leader = leader
        self._silence_s = silence_s
        self._ranks: dict[int, tuple[str, float]] = {place.rank: (peer, math.inf)}

    def enter(self, peer: str, place: RankLayout, now: float) -> str | None:
        """Returns why that rank does not belong here, if it does not."""
        ours = self._place
        if ours.rank or not place.rank or node_name_of(peer) != node_name_of(self._peer):
            return f"leader= must be rank 0 of {node_name_of(peer)}, and it is {name_of(self._peer)}"
        for setting in ("world_size", "stages", "groups"):
            if (theirs := getattr(place, setting)) != getattr(ours, setting):
                return f"{setting} is {theirs} on {name_of(peer)} and {getattr(ours, setting)} on its leader"
        holder, heard_at = self._ranks.get(place.rank, (peer, now))
        # Incarnations rise with their host's clock, which a successor on another host may not share.
        if _birth(peer) >= _birth(holder) or now - heard_at > self._silence_s:
            self._ranks[place.rank] = (peer, now)
        return None

    def find(self, find: Find, now: float) -> Found | NotFound:
        if problem := self._problem(find):
            return NotFound(find.ticket, Failure("bad_source", problem, self._peer))
        senders = self._place.ranks_of(find.group or 0)
        pairs = pairings(senders, self._place.tensor_size, find.ranks, find.place.tensor_size, find.heads)
        needed = [rank for rank in senders if find.place.rank in pairs[rank]]
        heard = {rank for rank in needed if rank in self._ranks and now - self._ranks[rank][1] <= self._silence_s}
        if missing := tuple([rank for rank in needed if rank not in heard]):
            return Found(find.ticket, missing=missing)
        return Found(find.ticket, tuple([Source(self._ranks[rank][0], pairs[rank]) for rank in needed]))

    def _problem(self, find: Find) -> str | None:
        groups = self._place.groups
        if self._place.rank:
            return f"source= is {name_of(self._peer)}; give the address of its leader, {self._leader}"
        if find.place.rank not in find.ranks:
            return f"rank {find.place.rank} is not one of the receiving ranks, {find.ranks}"
        if find.group not in range(groups) and (groups > 1 or find.group is not None):
            return f"source_group= must be from 0 to {groups - 1} for {node_name_of(self._peer)}, not {find.group}"
        return None


def _birth(peer: str) -> tuple[int, str]:
    digits = incarnation_of(peer).partition("#")[2]
    return len(digits), digits
