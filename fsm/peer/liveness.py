"""Turns heartbeats, which are not records, into the events that they cause."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ...events.event import Failure, Value
from ...events.peers import name_of
from .. import NEW, Effect, Entity, Submit
from ..engine import Engine
from .index import PeerIndex
from .machine import PEER, Heard, Notify, PeerGone, PeersHungUp, Silent

_JUST_HEARD = -1
_UNHEARD_BEATS = 2


class Timeouts(Value, kw_only=True):
    """A node's times, in seconds."""

    heartbeat: float = 1.0
    suspect: float = 5.0
    """Silence after which a peer's unfinished rooms fail and it gets no new work."""
    retire: float = 60.0
    """Silence after which a peer is given up."""
    resend: float = 1.0
    """The first pause before an unanswered message goes again. It doubles, up to eight times this."""
    drain: float = 5.0
    """How long a failed room's blocks may lack proof before they count as quarantined."""
    lease: float = 5.0
    """How long its name in etcd, and its hold on a shared log, outlast its last word."""
    busy: float = 60.0
    """Silence after which a peer is suspect although its process is seen to run, as in a call that holds the GIL."""

    def __post_init__(self) -> None:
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
    """Decides when a silent peer becomes suspect.

    Silence is counted in our own beats, not in seconds, so our own stall never blames a peer. A peer that is found
    busy counts as alive at that moment, until it has been silent for `Timeouts.busy`.
    """

    def __init__(self, engine: Engine, timeouts: Timeouts) -> None:
        self.next_beat = math.inf
        self.beats = 0
        self.always_beats = False
        """For a rank, which keeps telling its leader that it is there."""
        self.reacts_to_hang_ups = True
        """Unless the kernel reports each death: a connection to a frozen peer closes too, once its buffers are full."""
        self._engine = engine
        self._timeouts = timeouts
        self._beats_to_suspect = math.ceil(round(timeouts.suspect / timeouts.heartbeat, 6))
        self._beats_of_patience = math.ceil(round(timeouts.busy / timeouts.heartbeat, 6))
        self._beats_to_probe = min(_UNHEARD_BEATS, self._beats_to_suspect - 1)
        self._missed: dict[str, int] = {}
        self._suspect_at: dict[str, int] = {}
        """By peer that was found busy, the count of missed beats at which it becomes suspect."""
        self._back_since: dict[str, int] = {}
        """By suspect, the beat in which word from it first came again."""
        self._troubled = engine.store(PEER)
        machines = [store.machine for store in engine.stores.values()]
        self._dependants = [PeerIndex(engine, m, m.watched_peers) for m in machines if m.watched_peers is not None]
        self._watching = [index for index in self._dependants if PeerGone in index.store.machine.events]
        engine.add_resolver(Notify, self._notify)
        for index in self._watching:
            engine.watch(index.store.machine, self._start_beating)

    def hear(self, peer: str, now: float) -> None:
        if peer in self._missed:
            self._missed[peer] = _JUST_HEARD
            self._suspect_at.pop(peer, None)
            if peer in self._troubled.open:
                self._back_since.pop(peer, None)
                self._engine.submit(PEER, peer, Heard(), now)

    def to_probe(self) -> list[str]:
        """Returns the peers that have left a ping unanswered, and would get more time if they were found busy."""
        if self._beats_of_patience <= self._beats_to_suspect:
            return []
        return [peer for peer, beats in self._missed.items() if self._beats_to_probe <= beats < self._limit(peer)]

    def note_busy(self, peer: str) -> None:
        """Puts off suspecting a silent peer whose process has been seen to run since the last beat."""
        beats = self._missed.get(peer, 0)
        if self._beats_to_probe <= beats < self._limit(peer):
            deferred = min(beats + 1 + self._beats_to_suspect, self._beats_of_patience)
            self._suspect_at[peer] = max(deferred, self._beats_to_suspect)

    def hang_up(self, peers: Sequence[str], now: float) -> None:
        """Together, so that a failure can name them all."""
        closed = set(peers)
        for index in self._dependants if self.reacts_to_hang_ups else ():
            machine = index.store.machine
            if machine.watched_peers is not None and PeersHungUp in machine.events:
                for entity in index.entities(peers):
                    if lost := tuple(peer for peer in machine.watched_peers(entity) if peer in closed):
                        names = ", ".join(dict.fromkeys(map(name_of, lost)))
                        failure = Failure("peer_gone", f"the connection to {names} has closed", lost[0])
                        self._engine.submit(machine, entity.key, PeersHungUp(lost, failure), now)

    def suspect(self, peer: str, now: float) -> None:
        """One that was silent before our restart stays so until it is heard."""
        self._missed[peer] = self._limit(peer)
        timeouts = self._timeouts
        self._engine.submit(PEER, peer, Silent(timeouts.suspect, timeouts.retire - timeouts.suspect), now)

    def is_busy(self, peer: str) -> bool:
        """Returns whether the peer is silent, and is not suspect yet only because its process was seen to run."""
        return peer in self._suspect_at and self._missed[peer] < self._suspect_at[peer]

    def is_unheard(self, peer: str) -> bool:
        return self._missed.get(peer, 0) >= _UNHEARD_BEATS

    def needs_fresh_pong(self, peer: str, answered_beat: int | None) -> bool:
        """Word from a suspect may have waited out a partition. Only the answer to a ping since then counts."""
        if self._missed.get(peer, 0) < self._limit(peer):
            return False
        since = self._back_since.setdefault(peer, self.beats)
        return answered_beat is None or not since <= answered_beat <= self.beats

    def is_dead(self, peer: str) -> bool:
        return peer in self._troubled.tombstones

    def watched(self) -> dict[str, None]:
        """The peers with which this node shares something, in a repeatable order."""
        peers = dict.fromkeys(self._troubled.open)
        for index in self._watching:
            if not index.store.is_dormant:
                peers.update(dict.fromkeys(index.peers()))
        return peers

    def is_watched(self, peer: str) -> bool:
        """Returns whether `watched` would list the peer."""
        awake = (index for index in self._watching if not index.store.is_dormant)
        return peer in self._troubled.open or any(index.has(peer) for index in awake)

    def beat(self, now: float) -> None:
        """Count one heartbeat interval, and suspect the peers that have been silent for too long."""
        if not self.beats:  # The first beat follows recovery.
            for index in self._dependants:
                index.rebuild()
        timeouts, earlier = self._timeouts, self._missed
        self._missed = {peer: earlier.get(peer, _JUST_HEARD) + 1 for peer in self.watched()}
        self._back_since = {peer: beat for peer, beat in self._back_since.items() if peer in self._missed}
        self._suspect_at = {peer: beats for peer, beats in self._suspect_at.items() if peer in self._missed}
        self.beats += 1
        for peer, beats in self._missed.items():
            # Repeated while the silence lasts, for whatever has come to depend on the peer meanwhile.
            overdue = beats - self._limit(peer)
            if overdue >= 0 and overdue % self._beats_to_suspect == 0:
                silent = Silent(beats * timeouts.heartbeat, timeouts.retire - timeouts.suspect)
                self._engine.submit(PEER, peer, silent, now)
        goes_on = self.always_beats or self._missed or any(index.store.open for index in self._watching)
        self.next_beat = now + timeouts.heartbeat if goes_on else math.inf

    def to_ping(self) -> list[str]:
        """Return the peers that were not heard during the last heartbeat interval."""
        return [peer for peer, beats in self._missed.items() if beats]

    def _limit(self, peer: str) -> int:
        return self._suspect_at.get(peer, self._beats_to_suspect)

    def _start_beating(self, before: Entity[Any], after: Entity[Any]) -> None:
        if self.next_beat == math.inf and before.state == NEW:
            self.next_beat = after.since + self._timeouts.heartbeat

    def _notify(self, notify: Notify) -> Iterator[Effect]:
        for index in self._dependants:
            machine = index.store.machine
            if type(notify.event) in machine.table[NEW] and not index.store.is_dormant:
                for entity in index.entities([notify.peer]):
                    yield Submit(machine, entity.key, notify.event)
