"""The list of a node's ranks that rank 0, their leader, keeps so that a receiver can find them from one address."""

import math
import re

from ...events.event import Failure, Message
from ...events.peers import incarnation_of, name_of, node_name_of
from .protocol import Find, Found, NotFound, Source, SourceGroup
from .sharding import RankLayout, pairings


class Present(Message, omit_defaults=True):
    """From a rank to its leader: the rank is alive. It goes with every heartbeat, so either side may restart."""

    place: RankLayout
    """The rank's position among its node's ranks."""


class RankDirectory:
    """Tracks the peer id of each of a node's ranks, and answers `Find`.

    The directory is built from heartbeats and is not logged. Its answers are, by the receivers that get them.

    Args:
        peer: This rank's peer id.
        place: This rank's position among its node's ranks.
        leader: The address of rank 0, to put in the error when a receiver asks another rank.
        silence_s: How many seconds after its last `Present` a rank counts as missing.
    """

    def __init__(self, peer: str, place: RankLayout, leader: str | None, silence_s: float) -> None:
        self._peer = peer
        self._place = place
        self._leader = leader
        self._silence_s = silence_s
        self._ranks: dict[int, tuple[str, float]] = {place.rank: (peer, math.inf)}
        """For each rank, its peer id and when it was last heard."""

    def register(self, peer: str, place: RankLayout, now: float) -> str | None:
        """Record a rank's `Present`. Return why the rank does not belong to this leader, or None if it does."""
        ours = self._place
        if ours.rank or not place.rank or node_name_of(peer) != node_name_of(self._peer):
            return f"leader= must be rank 0 of {node_name_of(peer)}, and it is {name_of(self._peer)}"
        for setting in ("world_size", "stages", "groups"):
            if (theirs := getattr(place, setting)) != getattr(ours, setting):
                return f"{setting} is {theirs} on {name_of(peer)} and {getattr(ours, setting)} on its leader"
        known_peer, heard_at = self._ranks.get(place.rank, (peer, now))
        # Incarnation numbers come from a host's clock, so a successor on another host may have a lower one.
        # Such a peer takes over the rank once the known peer has gone silent.
        if _incarnation_order(peer) >= _incarnation_order(known_peer) or now - heard_at > self._silence_s:
            self._ranks[place.rank] = (peer, now)
        return None

    def find(self, find: Find, room: str, now: float) -> Found | NotFound:
        """Return the sending ranks to join for the room with that key, those that are missing, or what is wrong."""
        group = find.group
        if group == "by_id" and (id := re.match(r"[0-9]{1,1024}(?=@)", room)):
            group = int(id[0]) % self._place.groups
        if problem := self._check_request(find, group):
            return NotFound(find.ticket, Failure("bad_source", problem, self._peer))
        senders = self._place.ranks_of(int(group or 0))
        pairs = pairings(senders, self._place.tensor_size, find.ranks, find.place.tensor_size, find.heads)
        needed = [rank for rank in senders if find.place.rank in pairs[rank]]
        heard = {rank for rank in needed if rank in self._ranks and now - self._ranks[rank][1] <= self._silence_s}
        if missing := tuple([rank for rank in needed if rank not in heard]):
            return Found(find.ticket, missing=missing)
        return Found(find.ticket, tuple([Source(self._ranks[rank][0], pairs[rank]) for rank in needed]))

    def _check_request(self, find: Find, group: SourceGroup) -> str | None:
        """Return why this `Find` can never succeed, or None."""
        groups = self._place.groups
        if self._place.rank:
            return f"source= is {name_of(self._peer)}; give the address of its leader, {self._leader}"
        if find.place.rank not in find.ranks:
            return f"rank {find.place.rank} is not one of the receiving ranks, {find.ranks}"
        if group not in range(groups) and (groups > 1 or group is not None):
            return f"source_group= must be from 0 to {groups - 1} for {node_name_of(self._peer)}, not {group}"
        return None


def _incarnation_order(peer: str) -> tuple[int, str]:
    """Return a key that sorts peers by their incarnation numbers, without parsing text that came from a peer."""
    digits = incarnation_of(peer).partition("#")[2]
    return len(digits), digits
