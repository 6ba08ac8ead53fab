"""The entity store of a user's machine, whose code may change between one run and the next."""

import math
from collections import deque
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from typing import Any, cast

from msgspec import Raw, structs

from ..events.codec import encode
from ..events.errors import KvratchetError
from ..events.event import TAG_FIELD, Event, Failure
from .encoded_fields import fields_of, top_fields
from .entity_store import StoreSnapshot
from .frozen import frozen
from .machine import Machine
from .outcome import AT_ONCE, FullRecord, Outcome
from .outcome_store import OutcomeStore
from .stored_data import StoredData
from .table import FAILED, NEW, D, Entity, Row
from .upgrade import (
    ROLLBACK_ADVICE,
    Upgrade,
    converted,
    decode_if_unchanged,
    decode_stored,
    pending_upgrades,
    upgraded_state,
)


class UnfitError(KvratchetError, ValueError):
    """A stored entity does not fit its machine as the machine is now."""


class UserStore(OutcomeStore[D]):
    """Adds the loading of entities from a log, which other code of the machine may have written.

    An entity that is loaded has to fit the machine only when it is first used, or at `decode_all`. What it looked like
    earlier in the log therefore need not fit.
    """

    def __init__(self, machine: Machine[D]) -> None:
        super().__init__(machine)
        self.differs_from_log = False
        """Whether the entities that were loaded depend on today's code, so that they must be stored again."""
        self.other_fingerprint: str | None = None
        """The fingerprint of the code that wrote a log of format 1, if that code is not the machine's."""
        self.was_format_1 = False
        """Whether any of the entities come from a log of format 1."""
        self.removed_meanings: dict[str, str] = {}
        """The enum values, tuple orders and unstored defaults that removed fields had when they were stored."""
        self.event_meanings: dict[str, str] = {}
        """The same for the events in the log, which today's code may no longer have."""
        self.rebuilds = 0
        """How often the entities in the log have been rebuilt."""
        self._undecoded: dict[str, StoredData] = {}
        self._old_shapes: dict[str, StoredData] = {}
        """The stored form of data that decoding has altered. Later records hold changes to that form."""

    @property
    def has_removed_values(self) -> bool:
        return bool(self._removed)

    def get(self, key: str) -> Entity[D] | None:
        if key in self._undecoded:
            self._decode(key)
        return self.open.get(key) or self.tombstones.get(key)

    def in_state(self, state: str | None) -> list[Entity[D]]:
        self.decode_all()
        return super().in_state(state)

    def computed_deadline(
        self, entity: Entity[D], state: str, compute: Callable[[Entity[D]], float], elapsed_s: float | None
    ) -> float:
        """Call the function only on entry, and store its result. After a restart it might give another."""
        known = self._deadlines.get(entity.key, {})
        if elapsed_s is not None and state in known:
            return known[state]
        seconds = super().computed_deadline(entity, state, compute, elapsed_s)
        if elapsed_s is not None and self.was_format_1:  # The function may return the time that is left.
            seconds += elapsed_s
        self._deadlines[entity.key] = known | {state: seconds}
        return seconds

    def step_again(self, key: str, event: Event, now: float, seq: int) -> tuple[Row[D], Entity[D], Entity[D]]:
        if key in self._undecoded:
            self._decode(key)
        result = _, before, after = self.step(key, event, now, seq)
        if self._index.is_built:
            self._index.follow(before, after)
        return result

    def stored_event(self, record: FullRecord[Raw]) -> Event:
        """Return a record's event, to step it again. Raises `ValueError` if it no longer fits its class."""
        # An event of format 1 lacks its defaults, so the check for renamed fields could refuse it wrongly.
        if record.outcome is None and self.other_fingerprint is None and not self.machine.upgrades:
            return self.decode(record.event)
        if not isinstance(event := self.machine.read_event(record.event, record.upgrades), Event):
            raise ValueError(f"{event[TAG_FIELD]} is retired")
        return event

    def snapshot(self) -> StoreSnapshot[D]:
        self.decode_all()
        return structs.replace(super().snapshot(), deadlines=dict(self._deadlines), removed=dict(self._removed))

    def restore(self, snapshot: StoreSnapshot[D]) -> None:
        self._index.reset()
        self._undecoded, self._old_shapes = {}, {}
        self._deadlines, self._removed = dict(snapshot.deadlines), dict(snapshot.removed)
        super().restore(snapshot)

    def load_snapshot(self, snapshot: StoreSnapshot[Any], upgrades: int) -> None:
        """Replace the store's contents with those of a snapshot in which each entity's data is still encoded."""
        self.restore(snapshot)
        may_be_unchanged = upgrades == self._upgrades and not self._removed
        for place in (self.open, self.tombstones):
            if not (may_be_unchanged and self._decode_if_unchanged(place)):
                for key, entity in place.items():
                    self._undecoded[key] = StoredData(cast(Raw, entity.data), upgrades, self._removed.get(key))

    def _decode_if_unchanged(self, place: dict[str, Entity[D]]) -> bool:
        """Decode loaded entities together, if all of them read exactly as they were stored. Return whether they do.

        Most restarts follow no change of code, and this is several times faster than `_decode` on each.
        """
        machine, entities = self.machine, [*place.values()]
        names = {name: state.name for name, state in self.states.items() if state.final or place is self.open}
        parents = {name: [parent.name for parent in machine.tree.paths[name][:-1]] for name in names}
        if any(parents.get(e.state) != ([p[0] for p in e.parents] if e.parents else []) for e in entities):
            return False
        decoded = decode_if_unchanged([cast(Raw, entity.data) for entity in entities], type(machine.initial_data))
        if decoded is None:
            return False
        for e, data in zip(entities, map(frozen, decoded) if machine.has_mutable_types else decoded, strict=True):
            place[e.key] = structs.replace(e, data=data, state=names[e.state])
        return True

    def load_outcome(self, record: FullRecord[Raw], outcome: Outcome) -> None:
        """Make an entity what a record says that it became."""
        key, o = record.key, outcome
        self.evict(record.time)
        # A tombstone that the writer had evicted is still here if `max_tombstones` has been raised since.
        while record.before == NEW and key in self.tombstones:
            self._evict_oldest()
        before = self.open.get(key) or self.tombstones.get(key)
        stored = self._undecoded.get(key) or self._old_shapes.pop(key, None)
        if o.changes is None:
            stored = StoredData(o.data, record.upgrades, o.removed)
        elif before is None:  # It is a tombstone that a lower `max_tombstones` has evicted already.
            return
        else:
            stored = stored or StoredData(encode(before.data), record.upgrades, self._removed.get(key))
            stored.apply(o.changes)
        after = Entity(key, record.after, cast(D, None), o.failure, o.since, o.seq, o.version, o.created_seq, o.parents)
        if before is None or before.seq != after.seq:
            if before is not None:
                self._index.remove(key, before.state)
            self._index.add(key, after.state)
        self._undecoded[key] = stored
        if o.deadlines is not None:
            self._deadlines[key] = o.deadlines
        if key in self.tombstones:
            self.tombstones[key] = after
        elif o.evict_at is None:
            self.open[key] = after
        elif o.evict_at == AT_ONCE:
            self._forget(after)
        else:
            self._add_tombstone(after, o.evict_at)

    def decode_all(self) -> None:
        """Decode every entity that was loaded. Raises `UnfitError` if one does not fit the machine."""
        if self._undecoded:
            for key in list(self._undecoded):
                self._decode(key)
            self._undecoded = {}  # An emptied dict would keep its memory.

    def finish_loading(self, now: float) -> None:
        """Prepare the loaded entities for live steps. Those whose state has become final are closed."""
        self.decode_all()
        self._old_shapes = {}
        self._limit_evictions(now)
        finals = {name for name, state in self.states.items() if state.final and self.machine.keep_open is None}
        for entity in [entity for entity in self.open.values() if entity.state in finals]:
            self._keep_final(entity, now)
            self.differs_from_log = True

    def _limit_evictions(self, now: float) -> None:
        """Apply a lowered `tombstone_s` to the loaded tombstones.

        Tombstones are evicted oldest first, so an old one with a late time would delay all newer ones.
        """
        tombstones, keep_s = self.tombstones, self.machine.tombstone_s
        if self._evictions and max(self._evictions)[0] > now + keep_s:
            limited = ((min(at, max(now, tombstones[key].since) + keep_s), key) for at, key in self._evictions)
            self._evictions = deque(limited)
        self.evict(-math.inf)

    def _drop(self, entity: Entity[D]) -> None:
        super()._drop(entity)
        self._undecoded.pop(entity.key, None)
        self._old_shapes.pop(entity.key, None)

    def _decode(self, key: str) -> None:
        stored, place = self._undecoded[key], self.open if key in self.open else self.tombstones
        loaded = place[key]
        try:
            upgrades = pending_upgrades(self.machine.upgrades, stored.upgrades)
            data = self._decode_data(key, stored, upgrades)
            state = self._state_named(upgraded_state(upgrades, loaded.state), is_closed=place is self.tombstones)
        except ValueError as error:
            raise UnfitError(f"entity {key!r} does not fit machine {self.name}: {error}") from error.__cause__
        entity = structs.replace(loaded, data=frozen(data), state=state)
        if entity.state != loaded.state:
            self._index.remove(key, loaded.state)
            self._index.add(key, entity.state)
            if entity.state == FAILED:
                entity = structs.replace(entity, failure=Failure("retired", f"the state {loaded.state} was retired"))
        if entity.parents or self.is_nested:
            renamed = tuple((upgraded_state(upgrades, name), since, seq) for name, since, seq in entity.parents)
            entity = structs.replace(entity, parents=self.machine.tree.parents_now(entity, renamed))
        if upgrades and key in self._deadlines:
            self._deadlines[key] = {upgraded_state(upgrades, name): s for name, s in self._deadlines[key].items()}
        if upgrades or entity.parents != loaded.parents:
            self.differs_from_log = True
        place[key] = entity
        del self._undecoded[key]

    def _decode_data(self, key: str, stored: StoredData, upgrades: Sequence[Upgrade]) -> D:
        """Return stored data in today's class, and keep the values of the fields that the class lacks.

        Going back to older code looks just like removing a field, so dropping them would lose data in a rollback.
        """
        full = encoded = stored.encoded()
        was_removed = set[str]()
        if stored.removed is not None:
            full, was_removed = encode(top_fields(stored.removed) | top_fields(encoded)), {*fields_of(stored.removed)}
            was_removed.discard("")
        upgraded = converted(full, [upgrade.data for upgrade in upgrades]) if upgrades else full
        data, lost, gained = decode_stored(upgraded, full, self._writer.decode, "data", was_removed)
        if lost:
            self._removed[key] = _removed_fields(upgraded, lost)
        else:
            self._removed.pop(key, None)
        if gained:
            with suppress(TypeError):  # A new field's default must look as it will after the next restart.
                data = self._writer.checked("", cast(D, data), cast(D, data))[0]
        if upgrades or stored.removed is not None or encode(data) != bytes(encoded):
            self._old_shapes[key] = stored
        if gained or lost != was_removed:
            self.differs_from_log = True
        return cast(D, data)

    def _state_named(self, name: str, *, is_closed: bool) -> str:
        """Return the machine's own name for a stored entity's state, which may be a member of a `StrEnum`."""
        if (state := self.states.get(name)) is None:
            raise ValueError(
                f"its state {name} is gone or has children now. {ROLLBACK_ADVICE}. Otherwise, add"
                f" Upgrade(states={{{name!r}: ...}}) to the machine's upgrades="
            )
        if is_closed and not state.final:
            raise ValueError(
                f"it has finished, but its state {name} is no longer final; name a final state for such"
                f" entities with Upgrade(states={{{name!r}: ...}})"
            )
        return state.name


def _removed_fields(data: bytes | Raw, lost: Set[str]) -> bytes:
    """Return a map of the fields of encoded data that its class has lost. Raises `ValueError` for a nested one.

    A nested struct has no key, so a value that was kept for it could later be given to another.
    """
    removed = encode({name: value for name, value in top_fields(data).items() if name in lost})
    if nested := lost - fields_of(removed).keys():
        raise ValueError(
            f"its data has the field {min(nested)}, which the class lacks, so its values would be lost; to keep them,"
            " put the field back, and to erase them, add Upgrade(data=...) to the machine's upgrades="
        )
    return removed
