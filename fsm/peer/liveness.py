"""Decides from heartbeats when a peer is suspect. Heartbeats are not logged, but the events that they cause are."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import force_setattr

from ...events.event import Failure, Value
from ...events.peers import name_of
from ...events.real_numbers import is_number
from .. import NEW, Effect, Entity, Submit
from ..engine import Engine
from .index import PeerIndex
from .machine import PEER, Heard, Notify, PeerGone, PeersHungUp, Silent

_JUST_HEARD = -1
"""The count of missed beats of a peer that was heard since the last beat. The next beat makes it 0."""
_UNHEARD_BEATS = 2
"""After this many missed beats, a peer has left a ping unanswered."""


class Timeouts(Value, kw_only=True):
    """A node's timeouts for peers, re-sends and leases, in seconds.

    Raises:
        ValueError: `suspect` is less than two heartbeats, `retire` is less than `suspect`, `busy` is negative or
            infinite, or one of the others is not positive and finite.
    """

    heartbeat: float = 1.0
    """The time between pings. Nodes ping each other only while they share something and hear nothing else."""
    suspect: float = 5.0
    """The silence after which a peer's unfinished rooms fail and it gets no new work. It serves again once heard.

    Set it above the longest pause of a worker.
    """
    retire: float = 60.0
    """The silence after which a peer is given up. A worker that comes back later registers anew.

    Set it well above `lease`, because workers and routers drop their work when no coordinator has spoken for this long.
    """
    resend: float = 1.0
    """The first pause before an unanswered message is sent again. The pause doubles, up to eight times this."""
    drain: float = 5.0
    """How long a failed room's blocks may lack proof that nothing writes them before they count as quarantined.

    A transport that can cut a writer off does so after this long, and the quarantine begins after as long again.
    """
    lease: float = 5.0
    """How long a silent node keeps its name in etcd and its stream of a shared log. A failover takes this long.

    Set it above the longest pause of the leader or of a commit. etcd rounds it up to whole seconds, and to about 2.
    """
    busy: float = 60.0
    """Replaces `suspect` for a silent peer whose process is seen to run, as during a call that holds the GIL."""

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            if not is_number(seconds := getattr(self, name)):
                raise ValueError(f"Timeouts: {name} must be a number of seconds, not {seconds!r}")
            force_setattr(self, name, float(seconds))  # Events carry these values, and take only a plain float.
        if not all(0 < seconds < math.inf for seconds in (self.heartbeat, self.resend, self.drain, self.lease)):
            raise ValueError("Timeouts: heartbeat, resend, drain and lease must be positive numbers of seconds")
        if not 0 <= self.busy < math.inf:
            raise ValueError(f"Timeouts: busy must be a finite number of seconds, not negative; here it is {self.busy}")
        if not 2 * self.heartbeat <= self.suspect <= self.retire:
            raise ValueError(
                "Timeouts: suspect must be at least two heartbeats, and retire at least suspect;"
                f" here heartbeat={self.heartbeat:g}, suspect={self.suspect:g} and retire={self.retire:g}"
            )


class Liveness:
    """Decides when a silent peer becomes suspect, and passes the `peer` machine's events on to the peer's dependants.

    Silence is counted in this node's own heartbeats and not in seconds, so a stall here never blames a peer. A peer
    that is found busy counts as alive at that moment, until it has been silent for `Timeouts.busy`.
    """

    def __init__(self, engine: Engine, timeouts: Timeouts) -> None:
        self.next_beat = math.inf
        self.beats = 0
        self.always_beats = False
        """Whether to beat even when no peer is watched. A rank does, to keep announcing itself to its leader."""
        self.reacts_to_hang_ups = True
        """Whether entities get `PeersHungUp`. Turn it off where the kernel reports each death anyway, because the
        connection to a peer that is only frozen also closes, once its buffers are full.
        """
        self._engine = engine
        self._timeouts = timeouts
        self._beats_to_suspect = math.ceil(round(timeouts.suspect / timeouts.heartbeat, 6))
        self._beats_to_suspect_if_busy = math.ceil(round(timeouts.busy / timeouts.heartbeat, 6))
        self._beats_to_probe = min(_UNHEARD_BEATS, self._beats_to_suspect - 1)
        self._missed_beats: dict[str, int] = {}
        """For each watched peer, how many beats have passed since it was heard."""
        self._suspect_at: dict[str, int] = {}
        """For each peer that was found busy, the count of missed beats at which it becomes suspect."""
        self._heard_again_at: dict[str, int] = {}
        """For each suspect peer, the beat in which a message from it first came again."""
        self._peer_entities = engine.store(PEER)
        machines = [store.machine for store in engine.stores.values()]
        self._indexes = [PeerIndex(engine, m, m.watched_peers) for m in machines if m.watched_peers is not None]
        self._monitored_indexes = [index for index in self._indexes if PeerGone in index.store.machine.events]
        """The indexes of the machines that have a row for `PeerGone`. Only their peers are watched."""
        engine.add_resolver(Notify, self._notify)
        for index in self._monitored_indexes:
            engine.watch(index.store.machine, self._start_beating)

    def hear(self, peer: str, now: float) -> None:
        """Note a sign of life from a peer, and end any suspicion of it."""
        if peer in self._missed_beats:
            self._missed_beats[peer] = _JUST_HEARD
            if peer in self._suspect_at:
                del self._suspect_at[peer]
            if peer in self._peer_entities.open:
                self._heard_again_at.pop(peer, None)
                self._engine.submit(PEER, peer, Heard(), now)

    def to_probe(self) -> list[str]:
        """Return the peers that have left a ping unanswered, and would get more time if they were found busy."""
        if self._beats_to_suspect_if_busy <= self._beats_to_suspect:
            return []
        return [
            peer
            for peer, beats in self._missed_beats.items()
            if self._beats_to_probe <= beats < self._beats_allowed(peer)
        ]

    def note_busy(self, peer: str) -> None:
        """Put off suspecting a silent peer whose process has been seen to run since the last beat."""
        beats = self._missed_beats.get(peer, 0)
        if self._beats_to_probe <= beats < self._beats_allowed(peer):
            deferred = min(beats + 1 + self._beats_to_suspect, self._beats_to_suspect_if_busy)
            self._suspect_at[peer] = max(deferred, self._beats_to_suspect)

    def hang_up(self, peers: Sequence[str], now: float) -> None:
        """Give `PeersHungUp` to the dependants of these peers, as one event each so that a failure names them all."""
        closed = set(peers)
        for index in self._indexes if self.reacts_to_hang_ups else ():
            machine = index.store.machine
            if machine.watched_peers is not None and PeersHungUp in machine.events:
                for entity in index.entities(peers):
                    if lost := tuple(peer for peer in machine.watched_peers(entity) if peer in closed):
                        names = ", ".join(dict.fromkeys(map(name_of, lost)))
                        failure = Failure("peer_gone", f"the connection to {names} has closed", lost[0])
                        self._engine.submit(machine, entity.key, PeersHungUp(lost, failure), now)

    def suspect(self, peer: str, now: float) -> None:
        """Make a peer suspect at once. This is for a peer that was already silent before this node restarted."""
        self._missed_beats[peer] = self._beats_allowed(peer)
        timeouts = self._timeouts
        self._engine.submit(PEER, peer, Silent(timeouts.suspect, timeouts.retire - timeouts.suspect), now)

    def is_busy(self, peer: str) -> bool:
        """Return whether the peer is silent, and is not suspect yet only because its process was seen to run."""
        return peer in self._suspect_at and self._missed_beats[peer] < self._suspect_at[peer]

    def is_unheard(self, peer: str) -> bool:
        """Return whether the peer has left a ping unanswered."""
        return self._missed_beats.get(peer, 0) >= _UNHEARD_BEATS

    def needs_fresh_pong(self, peer: str, answered_beat: int | None) -> bool:
        """Return whether a message from the peer is too weak a sign of life to end its suspicion.

        A message from a suspect peer may have waited out a partition. Only the answer to a ping that was sent after the
        first such message counts. `answered_beat` is the beat of the ping that this message answers, if it answers one.
        """
        if self._missed_beats.get(peer, 0) < self._suspect_at.get(peer, self._beats_to_suspect):
            return False
        since = self._heard_again_at.setdefault(peer, self.beats)
        return answered_beat is None or not since <= answered_beat <= self.beats

    def is_dead(self, peer: str) -> bool:
        return peer in self._peer_entities.tombstones

    def watched(self) -> dict[str, None]:
        """Return the peers with which this node shares something, in a repeatable order."""
        peers = dict.fromkeys(self._peer_entities.open)
        for index in self._monitored_indexes:
            if index.store.open and not index.store.is_dormant:
                peers.update(dict.fromkeys(index.peers()))
        return peers

    def is_watched(self, peer: str) -> bool:
        """Return whether `watched` would list the peer."""
        awake = (index for index in self._monitored_indexes if not index.store.is_dormant)
        return peer in self._peer_entities.open or any(index.has(peer) for index in awake)

    def beat(self, now: float) -> None:
        """Count one heartbeat interval, and suspect the peers that have been silent for too long."""
        if not self.beats:  # The first beat follows recovery.
            for index in self._indexes:
                index.rebuild()
        timeouts, earlier = self._timeouts, self._missed_beats
        self._missed_beats = {peer: earlier.get(peer, _JUST_HEARD) + 1 for peer in self.watched()}
        self._heard_again_at = {peer: beat for peer, beat in self._heard_again_at.items() if peer in self._missed_beats}
        self._suspect_at = {peer: beats for peer, beats in self._suspect_at.items() if peer in self._missed_beats}
        self.beats += 1
        for peer, beats in self._missed_beats.items():
            # The event is repeated while the silence lasts, for entities that have since come to depend on the peer.
            overdue = beats - self._beats_allowed(peer)
            if overdue >= 0 and overdue % self._beats_to_suspect == 0:
                silent = Silent(beats * timeouts.heartbeat, timeouts.retire - timeouts.suspect)
                self._engine.submit(PEER, peer, silent, now)
        keeps_beating = (
            self.always_beats or self._missed_beats or any(index.store.open for index in self._monitored_indexes)
        )
        self.next_beat = now + timeouts.heartbeat if keeps_beating else math.inf

    def to_ping(self) -> list[str]:
        """Return the peers that were not heard during the last heartbeat interval."""
        return [peer for peer, beats in self._missed_beats.items() if beats]

    def _beats_allowed(self, peer: str) -> int:
        """Return the count of missed beats at which the peer becomes suspect."""
        return self._suspect_at.get(peer, self._beats_to_suspect)

    def _start_beating(self, before: Entity[Any], after: Entity[Any]) -> None:
        if self.next_beat == math.inf and before.state == NEW:
            self.next_beat = after.since + self._timeouts.heartbeat

    def _notify(self, notify: Notify) -> Iterator[Effect]:
        for index in self._indexes:
            machine = index.store.machine
            if type(notify.event) in machine.table[NEW] and not index.store.is_dormant:
                for entity in index.entities([notify.peer]):
                    yield Submit(machine, entity.key, notify.event)
