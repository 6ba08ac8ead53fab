"""An index of one machine's open entities by the peers or addresses that they depend on."""

from collections.abc import Callable, Iterable
from itertools import count
from typing import Generic

from ..engine import Engine
from ..machine import Machine
from ..table import D, Entity

_Position = tuple[int, int]
"""An entity's serial number in order of opening, and a peer's place among that entity's peers."""


class PeerIndex(Generic[D]):
    """Finds the open entities that depend on a peer, without looking at any others.

    A step only marks its entity as changed, and the next lookup brings the index up to date. Most entities
    close before then, so they cost almost nothing. Results are in the order in which the entities opened.
    """

    def __init__(self, engine: Engine, machine: Machine[D], peers_of: Callable[[Entity[D]], Iterable[str]]) -> None:
        self.store = engine.store(machine)
        self._peers_of = peers_of
        self._serials = count()
        self._changed: dict[str, None] = {}
        self._by_key: dict[str, tuple[int, tuple[str, ...]]] = {}
        self._by_peer: dict[str, dict[str, _Position]] = {}
        self._unsorted: set[str] = set()
        """The peers whose entities in `_by_peer` are not in order of opening."""
        self._is_built = False
        """Whether the index can be trusted. It is False during an update, so that Ctrl-C in one causes a rebuild."""
        engine.watch(machine, self._entity_changed)

    def rebuild(self) -> None:
        """Rebuild the index at the next lookup. This is needed after a replay, which calls no watchers."""
        self._is_built = False

    def peers(self) -> list[str]:
        """Return every peer that an open entity depends on."""
        self._update()
        return sorted(self._by_peer, key=lambda peer: next(iter(self._sorted_keys_of(peer).values())))

    def has(self, peer: str) -> bool:
        """Return whether an open entity depends on the peer."""
        self._update()
        return peer in self._by_peer

    def entities(self, peers: Iterable[str]) -> list[Entity[D]]:
        """Return the open entities that depend on any of these peers."""
        self._update()
        serials = {key: serial for peer in peers for key, (serial, _) in self._by_peer.get(peer, {}).items()}
        return [self.store.open[key] for key in sorted(serials, key=serials.__getitem__)]

    def _entity_changed(self, _: Entity[D], after: Entity[D]) -> None:
        key = after.key
        if key in self.store.open:
            self._changed[key] = None
        else:
            self._changed.pop(key, None)
            if key in self._by_key and self._is_built:
                self._is_built = False
                self._unlink(key, self._by_key.pop(key)[1])
                self._is_built = True

    def _update(self) -> None:
        """Index the entities that have changed since the last lookup, or all of them if a rebuild is due."""
        if not self._is_built:
            self._by_key, self._by_peer, self._unsorted = {}, {}, set()
            self._changed = dict.fromkeys(self.store.open)
        elif not self._changed:
            return
        self._is_built = False
        changed, self._changed = self._changed, {}
        for key in filter(self.store.open.__contains__, changed):
            serial, before = self._by_key.get(key) or (next(self._serials), ())
            peers = tuple(dict.fromkeys(self._peers_of(self.store.open[key])))
            self._by_key[key] = serial, peers
            if peers != before:
                self._unlink(key, before)
                self._link(key, serial, peers)
        self._is_built = True

    def _link(self, key: str, serial: int, peers: tuple[str, ...]) -> None:
        for place, peer in enumerate(peers):
            keys = self._by_peer.setdefault(peer, {})
            if keys and next(reversed(keys.values()))[0] > serial:
                self._unsorted.add(peer)
            keys[key] = serial, place

    def _unlink(self, key: str, peers: tuple[str, ...]) -> None:
        for peer in peers:
            keys = self._by_peer[peer]
            del keys[key]
            if not keys:
                del self._by_peer[peer]
                self._unsorted.discard(peer)

    def _sorted_keys_of(self, peer: str) -> dict[str, _Position]:
        if peer in self._unsorted:
            self._unsorted.remove(peer)
            self._by_peer[peer] = dict(sorted(self._by_peer[peer].items(), key=lambda item: item[1]))
        return self._by_peer[peer]
