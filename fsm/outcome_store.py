"""Checks the data that each step of a user's machine makes, and gives the log that step's outcome."""

from contextlib import suppress

from msgspec import Raw, msgpack

from ..events.codec import UNFIT, encode
from ..events.event import Event, Failure
from ..events.record import Record
from .entity_store import EntityStore
from .frozen import frozen, list_lengths
from .machine import Machine
from .outcome import AT_ONCE, FullRecord, Outcome
from .state_index import StateIndex
from .stored_data import LARGE_BYTES, Changes, DataWriter
from .table import D, Entity, Row

_NIL = Raw(encode(None))


class OutcomeStore(EntityStore[D]):
    """Adds read-only data, an index by state, and outcomes, which restore an entity without the machine's code."""

    def __init__(self, machine: Machine[D]) -> None:
        super().__init__(machine)
        self.full_record = self._full_record
        self._deadlines: dict[str, dict[str, float]] = {}
        """By key and state, the deadlines that functions have computed. An inner dict is replaced, never changed."""
        self._removed: dict[str, bytes] = {}
        """By key, the stored values of the fields that the data's class no longer has."""
        self._writer = DataWriter(type(machine.initial_data), machine.has_mutable_types)
        self._initial_data, self._is_initial_data_sound = machine.initial_data, False
        with suppress(TypeError):  # Defaults that do not fit are an error only if an entity keeps them.
            self._initial_data = self._writer.checked("", machine.initial_data, machine.initial_data)[0]
            self._is_initial_data_sound = True
        self._upgrades = len(machine.upgrades)
        self._index = StateIndex(self.open, self.tombstones)
        self._to_store: bytes | Changes = b""
        """What the record of the current step stores of the data."""

    def in_state(self, state: str | None) -> list[Entity[D]]:
        if state is None:
            return super().in_state(None)
        if self._index.follow not in self.watchers:
            self.watchers.insert(0, self._index.follow)
        keys = (key for leaf in self.machine.tree.leaves_in(state) for key in self._index.keys_in(leaf))
        return [self.open.get(key) or self.tombstones[key] for key in keys]

    def _full_record(self, record: Record[Event], after: Entity[D] | None) -> FullRecord[Event]:
        """Return a record with its outcome. `after` is None unless the event was applied."""
        r, outcome = record, None if after is None else self._outcome(after, record.time)
        return FullRecord(
            r.node, r.seq, r.time, r.machine, r.key, r.event, r.before, r.after, r.verdict, r.reason, r.cause,
            self._upgrades, outcome,
        )  # fmt: skip

    def _outcome(self, e: Entity[D], now: float) -> Outcome:
        key, stored = e.key, self._to_store
        if key in self.open:
            evict_at = None
        elif key in self.tombstones:
            evict_at = now + self.machine.tombstone_s
        else:
            return Outcome(_NIL, e.since, e.seq, e.version, e.created_seq, AT_ONCE)
        if isinstance(stored, bytes):
            data, changes, removed = Raw(stored), None, self._removed.get(key) if self._removed else None
            size = len(stored) if removed is None else len(stored) + len(removed)
            if size > LARGE_BYTES or self._writer.large:
                self._writer.note_whole(key, size)
        else:
            data, changes, removed = _NIL, stored, None
        deadlines = self._deadlines.get(key)
        return Outcome(
            data, e.since, e.seq, e.version, e.created_seq, evict_at, e.failure, e.parents, changes, deadlines, removed
        )

    def _new_data(self) -> D:
        """Return a new entity's data. Each gets its own lists, because `heapq` can change even a read-only list."""
        initial = self._initial_data
        return frozen(type(initial)()) if self.machine.has_mutable_types else initial

    def _next_data(self, key: str, row: Row[D], data: D, event: Event) -> D:
        may_change = self.machine.has_mutable_types
        if row.apply is None and not may_change and self._is_initial_data_sound and key not in self._writer.large:
            self._to_store = encode(data)  # The step that made this data has checked it.
            return data
        lengths = list_lengths(data) if may_change else None
        if type(new := data if row.apply is None else row.apply(data, event)) is not type(data):
            raise TypeError(f"apply must return the new {type(data).__name__}, not {new!r}")
        if lengths and lengths != list_lengths(data):
            self._writer.large.discard(key)
            raise TypeError("apply changed a list of the entity's data in place; change a copy of it")
        new, self._to_store = self._writer.checked(key, new, data)
        return new

    def _failure_of(self, row: Row[D], data: D, event: Event) -> Failure:
        """Return the cause as a restart would read it. One that did not fit its annotations would damage the log."""
        failure = super()._failure_of(row, data, event)
        try:
            return msgpack.decode(encode(failure), type=Failure)
        except UNFIT as error:
            raise TypeError(f"{failure!r:.200} does not fit its annotations: {error}") from None

    def _shed(self, key: str, data: D) -> D:
        self._writer.large.discard(key)
        data, self._to_store = self._writer.checked(key, data, self.machine.initial_data)
        return data

    def _forget(self, entity: Entity[D]) -> None:
        super()._forget(entity)
        self._drop(entity)

    def _evict_oldest(self) -> None:
        self._drop(self.tombstones[self._evictions[0][1]])
        super()._evict_oldest()

    def _drop(self, entity: Entity[D]) -> None:
        self._index.remove(entity.key, entity.state)
        self._writer.large.discard(entity.key)
        self._deadlines.pop(entity.key, None)
        self._removed.pop(entity.key, None)
