"""An index of entities' keys by state."""

from collections import defaultdict
from collections.abc import Iterable

_MIN_WASTE = 256


class StateIndex:
    """The keys of the entities in each state, in the order in which they arrived there."""

    def __init__(self) -> None:
        self._keys: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._removals: defaultdict[str, int] = defaultdict(int)

    def keys_in(self, state: str) -> Iterable[str]:
        return self._keys.get(state, ())

    def add(self, key: str, state: str) -> None:
        self._keys[state][key] = None

    def remove(self, key: str, state: str) -> None:
        keys = self._keys[state]
        keys.pop(key, None)
        # A dict keeps the slots of removed keys, and iterating walks them all. A copy has none.
        removals = self._removals[state] = self._removals[state] + 1
        if removals > _MIN_WASTE + 4 * len(keys):
            self._keys[state], self._removals[state] = dict.fromkeys(list(keys)), 0
