"""An engine's state into a snapshot and back, and from there through the rest of its log."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from math import inf
from typing import Any, cast

from msgspec import Raw, Struct
from msgspec.msgpack import Decoder
from msgspec.structs import astuple

from ...events.codec import UNREADABLE, encode
from ...events.log.reading import UNDECODED_EVENTS, read_stream
from ...events.log.snapshot import Section, Snapshot, read_snapshot
from ...events.log.store import DamagedLogError, LogError, LogStore, RecordBatch
from ...events.record import Record
from ...fsm import NO_DEADLINE, Entity, Machine
from ...fsm.engine import Engine
from ...fsm.entity_store import StoreSnapshot
from ...fsm.frozen import PLAIN_TYPES
from .fingerprint import fingerprint

_ENTITIES_AT_ONCE = 4096
"""So that other threads get the GIL in between."""
_SCALARS = {int, float, str, bytes, bool, type(None)}

_logger = logging.getLogger("kvratchet")


class ReplayMismatchError(LogError):
    """A record and its machine disagree, and the engine has been left in between."""


def capture(engine: Engine, time: float) -> Callable[[], bytes]:
    """Quick, for under the lock. What it returns does the rest, and raises `LogError` for unfit data."""
    node, seq, contents = engine.node, engine.seq, {p.machine: p.snapshot() for p in engine.stores.values()}
    return lambda: encode(Snapshot(node, seq, time, {m.name: _section(m, each) for m, each in contents.items()}))


def restore(engine: Engine, snapshot: Snapshot) -> None:
    """All of it, or, raising `ValueError`, none. Machines that the engine lacks are passed over."""
    known = {p: snapshot.machines[name] for name, p in engine.stores.items() if name in snapshot.machines}
    for population, contents in [(p, _contents(p.machine, section)) for p, section in known.items()]:
        population.restore(contents)
    engine.restore_position(snapshot.node, snapshot.seq)


@dataclass
class Recovery:
    snapshot: Snapshot | None = None
    """That it began from."""
    tail_bytes: int = 0
    """After the newest snapshot, whether or not that fits."""
    time: float = 0.0
    """Of the last record."""
    unknown_machines: set[str] = field(default_factory=set[str])
    """Machines with entities or records that the engine lacks."""
    lock: AbstractContextManager[object] = field(default_factory=nullcontext)
    """Held while the engine changes, and not while the log is read."""
    _newest_snapshot: int = 0
    _last_batch: RecordBatch | None = None

    def begin(self, engine: Engine, store: LogStore, stream: str, until: float = inf) -> None:
        """From the newest snapshot that fits, or else from nothing, if the log still reaches that far."""
        forgotten, unfit = store.truncated_through(stream), list[LogError]()
        for seq in (seq for seq in reversed(store.snapshots(stream)) if forgotten <= seq <= until):
            try:
                snapshot = read_snapshot(store, stream, seq)
                with self.lock:
                    restore(engine, snapshot)
            except (ValueError, DamagedLogError) as error:
                why = ReplayMismatchError(f"{store.name}: the snapshot of {stream} at record {seq} {error}")
                unfit.append(why if isinstance(error, ValueError) else error)
                continue
            self.snapshot, self.time = snapshot, snapshot.time
            living = (n for n, s in snapshot.machines.items() if s.open or max(s.evicted_at, default=-inf) > self.time)
            self.unknown_machines = set(living) - engine.stores.keys()
            break
        if self.snapshot is None and forgotten:
            why = unfit[0] if unfit else LogError(f"{store.name}: {stream} has no snapshot that early")
            raise type(why)(f"{why}; and the records up to {forgotten} are no longer kept to rebuild from")
        if unfit:
            _logger.warning("%s; rebuilding from record %d", unfit[0], engine.seq + 1)

    def replay_tail(
        self,
        engine: Engine,
        store: LogStore,
        stream: str,
        until: float = inf,
        foreign: Callable[[Record[Raw]], None] | None = None,
    ) -> None:
        """Folds in the records that follow. `foreign` gets those of strangers."""
        if (newest := max(store.snapshots(stream), default=0)) != self._newest_snapshot:
            self._newest_snapshot, self.tail_bytes = newest, 0
        for batch, records in read_stream(store, stream, UNDECODED_EVENTS, engine.seq):
            self.tail_bytes += batch.stored_bytes * (batch.first_seq > newest)
            if not (wanted := records if batch.last_seq <= until else [r for r in records if r.seq <= until]):
                return
            with self.lock:
                odd = list(engine.replay(wanted))
            for record, mismatch in odd:
                if mismatch is not None:
                    raise ReplayMismatchError(
                        f"{store.name}: record {record.seq} of {stream} does not fit"
                        f" machine {record.machine}, key {record.key!r}: {mismatch}"
                    )
                self.unknown_machines.add(record.machine)
                if foreign is not None:
                    foreign(record)
            self.time, self._last_batch = wanted[-1].time, batch
            if engine.seq >= until:
                return

    def is_still_in(self, store: LogStore, stream: str) -> bool:
        """A database that is restored loses records, and others then take their numbers."""
        if last := self._last_batch:
            found = next(store.batches(stream, last.first_seq - 1), None)
            return found == last or store.truncated_through(stream) >= last.first_seq
        if self.snapshot:
            return self.snapshot.seq in store.snapshots(stream) or store.truncated_through(stream) > self.snapshot.seq
        return True

    def is_by_this_code(self, engine: Engine) -> bool:
        sections = self.snapshot.machines if self.snapshot else {}
        own = (p.machine for p in engine.stores.values() if not p.machine.is_built_in)
        return all(m.name in sections and sections[m.name].fingerprint == fingerprint(m) for m in own)


@cache
def _decoder(data: type) -> Decoder[list[Entity[Any]]]:
    return Decoder(cast(Any, list)[cast(Any, Entity)[data]])


def _section(machine: Machine[Any], contents: StoreSnapshot[Any]) -> Section:
    def chunks(entities: list[Entity[Any]]) -> list[Raw]:
        starts = range(0, len(entities), _ENTITIES_AT_ONCE)
        return [_encoded(machine, entities[start : start + _ENTITIES_AT_ONCE]) for start in starts]

    unfinished = [state for state in machine.states.values() if not state.final]
    return Section(
        fingerprint(machine),
        {state.name: state.waits_for for state in unfinished},
        [state.name for state in unfinished if state.deadline == NO_DEADLINE],
        chunks(contents.open),
        chunks(contents.tombstones),
        [time for time, _ in contents.evictions],
        contents.gone,
    )


def _encoded(machine: Machine[Any], entities: list[Entity[Any]]) -> Raw:
    """Encoding checks no types, and the records behind a snapshot will be dropped, so users' data is read back."""
    try:
        data = encode(entities)
        if not machine.is_built_in:
            for ours, theirs in zip(entities, _decoder(machine.initial_data.__class__).decode(data), strict=True):
                if not _is_same(ours.data, theirs.data):
                    raise TypeError(f"{ours.data!r:.200} would come back as {theirs.data!r:.200}")
    except (*UNREADABLE, TypeError, OverflowError, UnicodeEncodeError) as error:
        raise LogError(f"the data of machine {machine.name} does not fit its annotations: {error}") from None
    return Raw(data)


def _is_same(ours: Any, theirs: Any) -> bool:
    """Equal is not enough: a Counter equals the dict that it comes back as."""
    kind: type = PLAIN_TYPES.get(ours.__class__) or ours.__class__
    if kind is not theirs.__class__:
        return kind is int and ours == theirs
    if kind in _SCALARS:
        return True
    if issubclass(kind, Struct):
        return all(map(_is_same, astuple(ours), astuple(theirs)))
    if issubclass(kind, dict):
        return _is_same([*ours.items()], [*theirs.items()])
    if issubclass(kind, list | tuple):
        return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))
    if issubclass(kind, set | frozenset):
        return ours == theirs and {*map(type, ours)} == {*map(type, theirs)}
    names = getattr(ours, "__dataclass_fields__", ())
    return all(_is_same(getattr(ours, name), getattr(theirs, name)) for name in names) if names else ours == theirs


def _contents(machine: Machine[Any], section: Section) -> StoreSnapshot[Any]:
    made_by = f"was made by other code of machine {machine.name}"
    if (section.open or section.tombstones) and section.fingerprint not in (fingerprint(machine), *machine.accepts):
        raise ValueError(f"{made_by} (to take its entities as they are, pass accepts=[{section.fingerprint!r}])")
    try:
        open, tombstones = (
            [entity for chunk in chunks for entity in _decoder(machine.initial_data.__class__).decode(chunk)]
            for chunks in (section.open, section.tombstones)
        )
    except (*UNREADABLE, TypeError) as error:
        raise ValueError(f"{made_by}, whose data no longer reads: {error}") from None
    if lacking := {entity.state for entity in (*open, *tombstones)} - machine.states.keys():
        raise ValueError(f"{made_by}, which had the state {min(lacking)}")
    evictions = [(time, entity.key) for time, entity in zip(section.evicted_at, tombstones, strict=True)]
    return StoreSnapshot(open, tombstones, evictions, section.gone)
