"""An index of entities' keys by state."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from .table import Entity

_MIN_WASTE = 256


class StateIndex:
    """The keys of the entities in each state, in the order in which they last entered it.

    It is built at the first lookup, so a machine that nobody lists by state pays neither time nor memory for it.
    """

    def __init__(self, open: Mapping[str, Entity[Any]], tombstones: Mapping[str, Entity[Any]]) -> None:
        self._open, self._tombstones = open, tombstones
        self._keys: defaultdict[str, dict[str, None]] | None = None
        self._removals: defaultdict[str, int] = defaultdict(int)

    @property
    def is_built(self) -> bool:
        return self._keys is not None

    def reset(self) -> None:
        """Build the index anew at the next lookup."""
        self._keys = None

    def keys_in(self, state: str) -> Iterable[str]:
        if self._keys is None:
            keys = defaultdict[str, dict[str, None]](dict)
            for entity in sorted((*self._open.values(), *self._tombstones.values()), key=lambda entity: entity.seq):
                keys[entity.state][entity.key] = None
            self._keys = keys
        return self._keys.get(state, ())

    def follow(self, before: Entity[Any], after: Entity[Any]) -> None:
        """Follow one step of an entity."""
        if before.seq != after.seq:
            self.remove(key := after.key, before.state)
            if key in self._open or key in self._tombstones:
                self.add(key, after.state)

    def add(self, key: str, state: str) -> None:
        if self._keys is not None:
            self._keys[state][key] = None

    def remove(self, key: str, state: str) -> None:
        if self._keys is None:
            return
        keys = self._keys[state]
        keys.pop(key, None)
        # A dict keeps the slots of removed keys, and iterating walks them all. A copy has none.
        removals = self._removals[state] = self._removals[state] + 1
        if removals > _MIN_WASTE + 4 * len(keys):
            self._keys[state], self._removals[state] = dict.fromkeys(list(keys)), 0
