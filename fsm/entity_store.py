"""The entities of one machine on one node, and the step that changes one of them."""

import math
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, Generic, cast

from msgspec import Struct, structs

from ..events.event import Event, Failure
from .frozen import frozen, list_lengths
from .machine import Machine
from .table import FAILED, NEW, STAY, D, Entity, Restarted, Row


class StoreSnapshot(Struct, Generic[D]):
    """The contents of an `EntityStore` at one moment."""

    open: list[Entity[D]]
    tombstones: list[Entity[D]]
    evictions: list[tuple[float, str]]
    """The time at which each tombstone is evicted, with its key, in the order of `tombstones`."""
    gone: dict[str, int]
    """How many entities are no longer kept, by their last state."""


class EntityStore(Generic[D]):
    """Holds one machine's open entities and tombstones. Live runs and replays both change it through `step`."""

    def __init__(self, machine: Machine[D]) -> None:
        self.machine = machine
        self.name = machine.name
        self.states = machine.states
        self.decode = machine.codec.decode
        self.watchers: list[Callable[[Entity[D], Entity[D]], None]] = []
        self.open: dict[str, Entity[D]] = {}
        self.tombstones: dict[str, Entity[D]] = {}
        self.on_evict: Callable[[Entity[D]], None] | None = None
        """Called with each tombstone that is evicted."""
        self.on_fail: Callable[[Entity[D]], None] | None = None
        """Called with each entity that has just failed."""
        self.time_left: Callable[[Entity[D], float], float] | None = None
        """Called when an entity's deadline passes, with its length. Returns the extra seconds to wait, or 0."""
        self.for_log: dict[type[Event], Callable[[str, Any], Event]] = dict.fromkeys(
            machine.mutable_events, _read_only_event
        )
        """By event type, a function that returns the version to log and apply. `react` still gets the original."""
        self.is_dormant = False
        """Whether the entities were restored after a restart, and must stay untouched until their owner is back."""
        self._table = machine.table
        self._freezes = not machine.is_built_in
        self._may_hold_lists = self._freezes and machine.has_mutable_types
        self._unfinished = {name for name, state in machine.states.items() if not state.final}
        self._evictions: deque[tuple[float, str]] = deque()
        self._next_eviction = math.inf
        self._removed_by_state: Counter[str] = Counter()

    def get(self, key: str) -> Entity[D] | None:
        return self.open.get(key) or self.tombstones.get(key)

    def step(self, key: str, event: Event, now: float, seq: int) -> tuple[Row[D], Entity[D], Entity[D]]:
        """Apply an event. Return the row that took it, and the entity before and after.

        If one of the machine's functions raises, the exception is passed on and the entity is unchanged.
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
        target = row.targets[0] if row.choose is None else _chosen_target(row, row.choose(data), before.state)
        if target == STAY:
            after = Entity(key, before.state, data, before.failure, before.since, before.seq)
        elif target == FAILED:
            after = Entity(key, FAILED, data, before.failure or _failure_of(row, data, event), now, seq)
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
        return StoreSnapshot(
            [*self.open.values()], [*self.tombstones.values()], [*self._evictions], dict(self._removed_by_state)
        )

    def restore(self, snapshot: StoreSnapshot[D]) -> None:
        """Replace the store's contents with a snapshot's. Call this only before the node is live."""
        self.open.clear()
        self.tombstones.clear()
        self.open.update({entity.key: entity for entity in map(self._frozen, snapshot.open)})
        self.tombstones.update({entity.key: entity for entity in map(self._frozen, snapshot.tombstones)})
        self._evictions, self._removed_by_state = deque(snapshot.evictions), Counter(snapshot.gone)
        self.evict(-math.inf)

    def drop_tombstones(self) -> None:
        self.evict(math.inf)

    def outcomes(self) -> Counter[str]:
        """Return how many entities are in each state or ended in it, evicted ones included."""
        return self._removed_by_state + Counter(e.state for e in (*self.open.values(), *self.tombstones.values()))

    def _keep_final(self, entity: Entity[D], now: float) -> None:
        """Store an entity that is in a final state: as still open, as a tombstone, or not at all."""
        machine, key = self.machine, entity.key
        if key in self.tombstones:
            self.tombstones[key] = entity
        elif machine.keep_open is not None and machine.keep_open(entity):
            self.open[key] = entity
        elif not machine.states[entity.state].tombstone:
            self._forget(entity)
        else:
            if machine.shed is not None:
                entity = self._frozen(structs.replace(entity, data=machine.shed(entity.data)))
            self.tombstones[key] = entity
            self.open.pop(key, None)
            self._evictions.append((now + machine.tombstone_s, key))
            self._next_eviction = self._evictions[0][0]
            if len(self._evictions) > machine.max_tombstones:
                self.evict(now)

    def _new_data(self) -> D:
        """Return a new entity's data. Each gets its own lists, because `heapq` can change even a read-only list."""
        return frozen(type(self.machine.initial_data)()) if self._may_hold_lists else self.machine.initial_data

    def _frozen(self, entity: Entity[D]) -> Entity[D]:
        return frozen(entity) if self._freezes else entity

    def _forget(self, entity: Entity[D]) -> None:
        self.open.pop(entity.key, None)
        self._removed_by_state[entity.state] += 1

    def evict(self, now: float) -> None:
        """Remove the tombstones that have expired, and the oldest of those over the machine's limit."""
        evictions = self._evictions
        while evictions and (evictions[0][0] <= now or len(evictions) > self.machine.max_tombstones):
            entity = self.tombstones.pop(evictions.popleft()[1])
            self._removed_by_state[entity.state] += 1
            if self.on_evict is not None:
                self.on_evict(entity)
        self._next_eviction = evictions[0][0] if evictions else math.inf


def _read_only_event(_: str, event: Event) -> Event:
    """Return the event with read-only containers, so that a machine's functions cannot change what is logged."""
    return frozen(event, strict=False)


def _chosen_target(row: Row[Any], chosen: str, current: str) -> str:
    """Return the target that `choose` picked, after checking it. The current state may stand for `STAY`."""
    if chosen in row.targets:
        return chosen
    if chosen == current and STAY in row.targets:
        return STAY
    raise ValueError(f"choose returned {chosen!r}, which is not one of {row.targets}")


def _failure_of(row: Row[D], data: D, event: Event) -> Failure:
    """Return the cause for an edge into `FAILED`. If neither the row nor the event gives one, describe the event."""
    failure = getattr(event, "failure", None) if row.failure is None else row.failure(data, event)
    return failure if isinstance(failure, Failure) else Failure(type(event).__name__, repr(event))
