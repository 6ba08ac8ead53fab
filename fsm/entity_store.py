"""All entities of one machine on one node. `step` is the fold that live runs and replays share."""

import math
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, Generic, cast

from msgspec import Struct

from ..events.event import Event, Failure
from .frozen import frozen, list_lengths
from .machine import Machine
from .table import FAILED, NEW, STAY, D, Entity, Restarted, Row


class StoreSnapshot(Struct, Generic[D]):
    open: list[Entity[D]]
    tombstones: list[Entity[D]]
    evictions: list[tuple[float, str]]
    gone: dict[str, int]


class EntityStore(Generic[D]):
    def __init__(self, machine: Machine[D]) -> None:
        self.machine = machine
        self.name = machine.name
        self.states = machine.states
        self.decode = machine.codec.decode
        self.watchers: list[Callable[[Entity[D], Entity[D]], None]] = []
        self.open: dict[str, Entity[D]] = {}
        self.tombstones: dict[str, Entity[D]] = {}
        self.on_evict: Callable[[Entity[D]], None] | None = None
        self.on_fail: Callable[[Entity[D]], None] | None = None
        self.time_left: Callable[[Entity[D], float], float] | None = None
        """Called when an entity's deadline passes, with its length. Returns the extra seconds to wait, or 0."""
        self.for_log: dict[type[Event], Callable[[str, Any], Event]] = dict.fromkeys(machine.mutable_events, _sealed)
        """By event type, a function that returns the version to log and apply. `react` still gets the original."""
        self.is_dormant = False
        """It has survived a restart, and nothing may happen to it until its owner is back."""
        self._table = machine.table
        self._freezes = not machine.is_built_in
        self._may_hold_lists = self._freezes and machine.has_mutable_types
        self._unfinished = {name for name, state in machine.states.items() if not state.final}
        self._evictions: deque[tuple[float, str]] = deque()
        self._next_eviction = math.inf
        self._gone: Counter[str] = Counter()

    def get(self, key: str) -> Entity[D] | None:
        return self.open.get(key) or self.tombstones.get(key)

    def step(self, key: str, event: Event, now: float, seq: int) -> tuple[Row[D], Entity[D], Entity[D]]:
        """The row that took the event, and the entity before and after.

        If one of the machine's functions raises, so does this, with nothing changed.
        """
        if now >= self._next_eviction:
            self.evict(now)
        before = self.open.get(key) or self.tombstones.get(key) or Entity(key, NEW, self._new_data())
        data = before.data
        rows = self._table[before.state][type(event)]
        row = rows[0]
        if row.when is not None:
            for row in rows:
                if row.when is None or row.when(data, event):
                    break
        if not row.targets:
            return row, before, before

        if row.apply is not None:
            lengths = list_lengths(data) if self._may_hold_lists else None
            data = row.apply(data, event)
            if lengths and lengths != list_lengths(before.data):
                raise TypeError("apply changed a list of the entity's data in place; change a copy of it")
            if type(data) is not type(before.data):
                raise TypeError(f"apply must return the new {type(before.data).__name__}, not {data!r}")
            if self._freezes:
                data = cast(D, frozen(data, before.data))
        target = row.targets[0] if row.choose is None else _choice(row, row.choose(data), before.state)
        if target == STAY:
            after = Entity(key, before.state, data, before.failure, before.since, before.seq)
        elif target == FAILED:
            after = Entity(key, FAILED, data, before.failure or _cause(row, data, event), now, seq)
            if self.on_fail is not None and before.failure is None:
                self.on_fail(after)
        else:
            after = Entity(key, target, data, None, now, seq)

        if type(event) is Restarted:
            self._forget(after)
        elif after.state in self._unfinished:
            self.open[key] = after
        else:
            self._keep_final(after, now)
        return row, before, after

    def snapshot(self) -> StoreSnapshot[D]:
        return StoreSnapshot([*self.open.values()], [*self.tombstones.values()], [*self._evictions], dict(self._gone))

    def restore(self, contents: StoreSnapshot[D]) -> None:
        """In place of what it has, and before anything is live."""
        self.open.clear()
        self.tombstones.clear()
        self.open.update({entity.key: entity for entity in map(self._frozen, contents.open)})
        self.tombstones.update({entity.key: entity for entity in map(self._frozen, contents.tombstones)})
        self._evictions, self._gone = deque(contents.evictions), Counter(contents.gone)
        self.evict(-math.inf)

    def drop_tombstones(self) -> None:
        self.evict(math.inf)

    def outcomes(self) -> Counter[str]:
        """How many entities are, or ended, in each state, evicted ones included."""
        return self._gone + Counter(e.state for e in (*self.open.values(), *self.tombstones.values()))

    def _keep_final(self, entity: Entity[D], now: float) -> None:
        machine, key = self.machine, entity.key
        if key in self.tombstones:
            self.tombstones[key] = entity
        elif machine.keep_open is not None and machine.keep_open(entity):
            self.open[key] = entity
        elif not machine.states[entity.state].tombstone:
            self._forget(entity)
        else:
            if machine.shed is not None:
                entity = Entity(key, entity.state, machine.shed(entity.data), entity.failure, entity.since, entity.seq)
                entity = self._frozen(entity)
            self.tombstones[key] = entity
            self.open.pop(key, None)
            self._evictions.append((now + machine.tombstone_s, key))
            self._next_eviction = self._evictions[0][0]
            if len(self._evictions) > machine.max_tombstones:
                self.evict(now)

    def _new_data(self) -> D:
        """Each entity gets its own containers, since `heapq` can change even a read-only list."""
        return frozen(type(self.machine.initial_data)()) if self._may_hold_lists else self.machine.initial_data

    def _frozen(self, entity: Entity[D]) -> Entity[D]:
        return frozen(entity) if self._freezes else entity

    def _forget(self, entity: Entity[D]) -> None:
        self.open.pop(entity.key, None)
        self._gone[entity.state] += 1

    def evict(self, now: float) -> None:
        evictions = self._evictions
        while evictions and (evictions[0][0] <= now or len(evictions) > self.machine.max_tombstones):
            entity = self.tombstones.pop(evictions.popleft()[1])
            self._gone[entity.state] += 1
            if self.on_evict is not None:
                self.on_evict(entity)
        self._next_eviction = evictions[0][0] if evictions else math.inf


def _sealed(_: str, event: Event) -> Event:
    """The log must get an event as it was submitted, whatever a machine's functions do to it."""
    return frozen(event, strict=False)


def _choice(row: Row[Any], chosen: str, current: str) -> str:
    if chosen in row.targets:
        return chosen
    if chosen == current and STAY in row.targets:
        return STAY
    raise ValueError(f"choose returned {chosen!r}, which is not one of {row.targets}")


def _cause(row: Row[D], data: D, event: Event) -> Failure:
    failure = getattr(event, "failure", None) if row.failure is None else row.failure(data, event)
    return failure if isinstance(failure, Failure) else Failure(type(event).__name__, repr(event))
