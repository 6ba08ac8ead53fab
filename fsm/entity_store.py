"""The entities of one machine on one node, and the step that changes one of them."""

import math
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping, Sequence
from typing import Any, Generic, cast

from msgspec import Struct, structs

from ..events.event import Event, Failure
from ..events.real_numbers import is_number
from ..events.record import Record
from .frozen import frozen
from .machine import Machine
from .outcome import FullRecord
from .table import FAILED, NEW, STAY, D, Entity, Restarted, Row, State


class StoreSnapshot(Struct, Generic[D]):
    """The contents of an `EntityStore` at one moment."""

    open: list[Entity[D]]
    tombstones: list[Entity[D]]
    evictions: list[tuple[float, str]]
    """The time at which each tombstone is evicted, with its key, in the order of `tombstones`."""
    gone: dict[str, int]
    """How many entities are no longer kept, by their last state."""
    deadlines: dict[str, dict[str, float]] = {}
    """By key and state, the deadlines that a user's functions have computed."""
    removed: dict[str, bytes] = {}
    """By key, the values of the fields that a user's data class no longer has."""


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
        self.full_record: Callable[[Record[Event], Entity[D] | None], FullRecord[Event]] | None = None
        """For a user's machine, makes the stored form of a step's record, from that record and the entity after it."""
        self.trusted_events = {kind for kind in machine.events if getattr(kind, "_skip_validation", False)}
        """The event types whose keys and values need no check."""
        self.is_dormant = False
        """Whether the entities were restored after a restart, and must stay untouched until their owner is back."""
        self.is_nested = machine.tree.is_nested
        self.is_built_in = machine.is_built_in
        self._table: Mapping[str, Mapping[type[Event], Sequence[Row[D]]]] = machine.table
        self._unfinished = {name for name, state in machine.states.items() if not state.final}
        self._evictions: deque[tuple[float, str]] = deque()
        self._next_eviction = math.inf
        self._removed_by_state: Counter[str] = Counter()

    def get(self, key: str) -> Entity[D] | None:
        return self.open.get(key) or self.tombstones.get(key)

    def in_state(self, state: str | None) -> list[Entity[D]]:
        """Return the entities that are in a state, or all of them."""
        entities = [*self.open.values(), *self.tombstones.values()]
        return entities if state is None else [entity for entity in entities if entity.state == state]

    def timer_name(self, state: State[D]) -> str:
        """Return the name under which a state's timers are kept. All innermost states share that of their machine."""
        return f"{self.name}\0{state.name}" if state.children else self.name

    def validated(self, key: object, event: Event) -> Event:
        """Return the event as a log would give it back. Raises `ValueError` if the event or the key cannot be used."""
        if type(event) not in self._table[NEW]:
            if isinstance(given := cast(object, event), type):
                raise ValueError(f"give an event, as in {given.__name__}(), and not its class")
            raise ValueError(f"machine {self.name} has no edge for {event!r}")
        if type(key) is not str or not (key.isascii() or key == key.encode(errors="replace").decode()):
            raise ValueError(f"a key is valid text, not {key!r}")
        return self.machine.codec.read_back(event) if event.__struct_fields__ else event

    def step(self, key: str, event: Event, now: float, seq: int) -> tuple[Row[D], Entity[D], Entity[D]]:
        """Apply an event. Return the row that took it, and the entity before and after.

        If one of the machine's functions raises, the exception is passed on and the entity is unchanged.
        """
        if now >= self._next_eviction:
            self.evict(now)
        before = (
            self.open.get(key) or self.tombstones.get(key) or Entity(key, NEW, self._new_data(), None, 0.0, 0, 0, seq)
        )
        data: D = before.data
        for row in self._table[before.state][type(event)]:
            if row.when is None or (holds := row.when(data, event)) is True or (holds and _is_answer(holds)):
                break
        else:
            raise AssertionError("the last row of each state and event has no condition")
        if not row.targets:
            return row, before, before

        if not self.is_built_in:
            data = self._next_data(key, row, data, event)
        elif row.apply is not None:
            data = row.apply(data, event)
        target = row.targets[0] if row.choose is None else _chosen_target(row, row.choose(data), before.state)
        version, created = before.version + 1, before.created_seq
        if target == STAY:
            after = Entity(
                key, before.state, data, before.failure, before.since, before.seq, version, created, before.parents
            )
        elif target == FAILED:
            failure = before.failure or self._failure_of(row, data, event)
            after = Entity(key, FAILED, data, failure, now, seq, version, created)
            if self.on_fail is not None and before.failure is None:
                self.on_fail(after)
        elif self.is_nested:
            tree = self.machine.tree
            parents = tree.parents_after(before, event, target, now, seq)
            after = Entity(key, tree.entry(target), data, None, now, seq, version, created, parents)
        else:
            after = Entity(key, target, data, None, now, seq, version, created)

        if type(event) is Restarted:
            self._forget(after)
        elif after.state in self._unfinished:
            self.open[key] = after
        else:
            self._keep_final(after, now)
        return row, before, after

    def step_again(self, key: str, event: Event, now: float, seq: int) -> tuple[Row[D], Entity[D], Entity[D]]:
        """As `step`, for an event that is replayed from a log."""
        return self.step(key, event, now, seq)

    def computed_deadline(
        self, entity: Entity[D], state: str, compute: Callable[[Entity[D]], float], elapsed_s: float | None
    ) -> float:
        """Return the length of a deadline that a function gives. `elapsed_s` is None unless the entity is restored."""
        if not is_number(seconds := compute(entity)) or math.isnan(seconds):
            raise ValueError(f"the deadline of {state} must be a number of seconds from now, not {seconds!r}")
        return max(float(seconds), 0.0)

    def snapshot(self) -> StoreSnapshot[D]:
        return StoreSnapshot(
            [*self.open.values()], [*self.tombstones.values()], [*self._evictions], dict(self._removed_by_state)
        )

    def restore(self, snapshot: StoreSnapshot[D]) -> None:
        """Replace the store's contents with a snapshot's. Call this only before the node is live."""
        self.open.clear()
        self.tombstones.clear()
        self.open.update({entity.key: entity for entity in snapshot.open})
        self.tombstones.update({entity.key: entity for entity in snapshot.tombstones})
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
        elif machine.keep_open is not None and (stays := machine.keep_open(entity)) and _is_answer(stays):
            self.open[key] = entity
        elif not machine.states[entity.state].tombstone:
            self._forget(entity)
        else:
            if machine.shed is not None:
                data = machine.shed(entity.data)
                entity = structs.replace(entity, data=data if self.is_built_in else self._shed(key, data))
            self._add_tombstone(entity, now + machine.tombstone_s)

    def _add_tombstone(self, entity: Entity[D], evict_at: float) -> None:
        self.tombstones[entity.key] = entity
        self.open.pop(entity.key, None)
        (evictions := self._evictions).append((evict_at, entity.key))
        while len(evictions) > self.machine.max_tombstones:
            self._evict_oldest()
        self._next_eviction = evictions[0][0] if evictions else math.inf

    def _new_data(self) -> D:
        return self.machine.initial_data

    def _next_data(self, key: str, row: Row[D], data: D, event: Event) -> D:
        """Return the data after an edge of a user's machine."""
        raise NotImplementedError

    def _failure_of(self, row: Row[D], data: D, event: Event) -> Failure:
        """Return the cause for an edge into `FAILED`. If neither the row nor the event has one, describe the event."""
        failure = getattr(event, "failure", None) if row.failure is None else row.failure(data, event)
        return failure if isinstance(failure, Failure) else Failure(type(event).__name__, repr(event))

    def _shed(self, key: str, data: D) -> D:
        """Return what to keep of the data that the `shed` of a user's machine has returned."""
        raise NotImplementedError

    def _forget(self, entity: Entity[D]) -> None:
        self.open.pop(entity.key, None)
        self._removed_by_state[entity.state] += 1

    def evict(self, now: float) -> None:
        """Remove the tombstones that have expired, and the oldest of those over the machine's limit."""
        evictions = self._evictions
        while evictions and (evictions[0][0] <= now or len(evictions) > self.machine.max_tombstones):
            self._evict_oldest()
        self._next_eviction = evictions[0][0] if evictions else math.inf

    def _evict_oldest(self) -> None:
        entity = self.tombstones.pop(self._evictions.popleft()[1])
        self._removed_by_state[entity.state] += 1
        if self.on_evict is not None:
            self.on_evict(entity)


def _is_answer(result: object) -> bool:
    """Return True, or raise `TypeError` for a condition's result that only looks true because it has not run yet."""
    kind = type(result)
    if issubclass(kind, Awaitable | Generator):
        if isinstance(result, Coroutine):
            result.close()  # This spares it the warning that it was never awaited.
        raise TypeError(f"a condition must return True or False at once, not a {kind.__name__}")
    return True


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
