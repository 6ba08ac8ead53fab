"""Rebuilds an engine's state from a log: first from a snapshot, and then from the records after it."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from math import inf
from typing import Any

from msgspec import Raw

from ...events.log.reading import read_stream
from ...events.log.snapshot import Snapshot, newest_snapshot, read_snapshot
from ...events.log.store import DamagedLogError, LogError, LogStore, RecordBatch
from ...events.record import Record
from ...fsm.engine import Engine
from ...fsm.machine import Machine
from ...fsm.outcome import FULL_RECORDS
from ...fsm.replay import replay
from ...fsm.user_store import UnfitError
from .code_changes import described_code
from .snapshots import restore

_logger = logging.getLogger("kvratchet")


class ReplayMismatchError(LogError):
    """A record or a snapshot does not fit its machine. The engine may be left partly rebuilt."""


@dataclass
class Recovery:
    """The progress of rebuilding one engine. Call `begin` once, and then `replay_tail` as often as the log grows."""

    snapshot: Snapshot | None = None
    """The snapshot that the recovery began from, if any."""
    tail_bytes: int = 0
    """The size of the records after the log's newest snapshot, whether or not that snapshot could be used."""
    time: float = 0.0
    """The time of the last record that was applied."""
    unknown_machines: set[str] = field(default_factory=set[str])
    """The names of the machines that have entities or records in the log, but that the engine lacks."""
    lock: AbstractContextManager[object] = field(default_factory=nullcontext)
    """A lock to hold while the engine changes. It is not held while the log is read."""
    skipped: frozenset[str] = frozenset()
    """The names of the machines to leave out, because they are rebuilt."""
    compared_at: tuple[int, str] | None = None
    """The newest snapshot's `seq` and the last writer when `has_code_changed` last read a snapshot."""
    _newest_snapshot: int = 0
    _last_batch: RecordBatch | None = None

    def begin(self, engine: Engine, store: LogStore, stream: str, until: float = inf) -> None:
        """Restore the newest undamaged snapshot up to record `until`.

        If there is none, the engine stays empty, to be rebuilt from the first record.

        Raises:
            LogError: The log no longer has that record, or the snapshot does not fit the engine's machines.
        """
        truncated_through, errors = store.truncated_through(stream), list[LogError]()
        for seq in (seq for seq in reversed(store.snapshots(stream)) if truncated_through <= seq <= until):
            try:
                snapshot = read_snapshot(store, stream, seq)
                with self.lock:
                    restore(engine, snapshot, self.skipped)
            except DamagedLogError as error:
                errors.append(error)
                continue
            except ValueError as error:
                raise ReplayMismatchError(f"{store.name}: the snapshot of {stream} at record {seq} {error}") from None
            self.snapshot, self.time = snapshot, snapshot.time
            in_use = (n for n, s in snapshot.machines.items() if s.open or max(s.evicted_at, default=-inf) > self.time)
            self.unknown_machines = set(in_use) - engine.stores.keys()
            break
        if self.snapshot is None and truncated_through:
            why = errors[0] if errors else LogError(f"{store.name}: {stream} has no snapshot that early")
            raise type(why)(f"{why}; and the records up to {truncated_through} are no longer kept to rebuild from")
        if errors:
            _logger.warning("%s; rebuilding from record %d", errors[0], engine.seq + 1)
        self.compared_at = engine.seq, engine.last_writer

    def has_code_changed(self, engine: Engine, store: LogStore, stream: str) -> bool:
        """Return whether the newest snapshot describes users' machines differently from the one that was restored.

        Records show neither a rebuild nor the enum values that they were stored with. A standby must therefore begin
        again from such a snapshot, as a restarted node would.
        """
        if not engine.user_stores:
            return False
        if (position := (max(store.snapshots(stream), default=0), engine.last_writer)) != self.compared_at:
            newest = newest_snapshot(store, stream)
            if newest is not None and described_code(newest) != described_code(self.snapshot):
                return True
            self.compared_at = position
        return False

    def replay_tail(
        self,
        engine: Engine,
        store: LogStore,
        stream: str,
        until: float = inf,
        on_unknown: Callable[[Record[Raw]], None] | None = None,
    ) -> None:
        """Apply the records after the engine's last, up to `until`. `on_unknown` gets those of unknown machines."""
        try:
            self._replay_batches(engine, store, stream, until, on_unknown)
        except DamagedLogError:
            self._decode_entities(engine, store)  # The caller may still show the state before the damage.
            raise
        self._decode_entities(engine, store)

    def _replay_batches(
        self,
        engine: Engine,
        store: LogStore,
        stream: str,
        until: float,
        on_unknown: Callable[[Record[Raw]], None] | None,
    ) -> None:
        if (newest := max(store.snapshots(stream), default=0)) != self._newest_snapshot:
            self._newest_snapshot, self.tail_bytes = newest, 0
        for batch, records in read_stream(store, stream, FULL_RECORDS, engine.seq):
            self.tail_bytes += batch.stored_bytes * (batch.first_seq > newest)
            if not (wanted := records if batch.last_seq <= until else [r for r in records if r.seq <= until]):
                return
            with self.lock:
                unapplied = list(replay(engine, wanted, "restore", self.skipped))
            for record, mismatch in unapplied:
                if mismatch is not None:
                    raise _mismatch_error(store, stream, record, mismatch)
                self.unknown_machines.add(record.machine)
                if on_unknown is not None:
                    on_unknown(record)
            self.time, self._last_batch = wanted[-1].time, batch
            if engine.seq >= until:
                return

    def _decode_entities(self, engine: Engine, store: LogStore) -> None:
        try:
            with self.lock:
                for entity_store in engine.user_stores:
                    entity_store.decode_all()
        except UnfitError as error:
            raise ReplayMismatchError(f"{store.name}: {error}") from error.__cause__

    def is_still_in(self, store: LogStore, stream: str) -> bool:
        """Return whether the log still has what was last read from it.

        A database that is restored from a backup loses records, and other records then take their numbers.
        """
        if last := self._last_batch:
            found = next(store.batches(stream, last.first_seq - 1), None)
            return found == last or store.truncated_through(stream) >= last.first_seq
        if self.snapshot:
            return self.snapshot.seq in store.snapshots(stream) or store.truncated_through(stream) > self.snapshot.seq
        return True


def rebuild(engine: Engine, machines: Sequence[Machine[Any]], store: LogStore, stream: str) -> None:
    """Replace the entities of these machines with what today's code makes of all their applied events.

    Raises:
        LogError: The log no longer has its first records, or an event no longer leads where it did.
    """
    if dropped := store.truncated_through(stream):
        raise LogError(f"{store.name}: a rebuild needs every record of {stream}, but those up to {dropped} are dropped")
    scratch = Engine(engine.node, machines)
    for _, records in read_stream(store, stream, FULL_RECORDS):
        for record, mismatch in replay(scratch, records, "rebuild"):
            if mismatch is not None:
                remedy = "A rebuild needs each event to lead where it did; correct the data with an Upgrade instead"
                raise _mismatch_error(store, stream, record, f"{mismatch}. {remedy}")
    for entity_store in engine.user_stores:
        if entity_store.name in scratch.stores:
            entity_store.restore(scratch.stores[entity_store.name].snapshot())
            entity_store.differs_from_log = True
            entity_store.rebuilds += 1


def _mismatch_error(store: LogStore, stream: str, record: Record[Raw], mismatch: str) -> ReplayMismatchError:
    return ReplayMismatchError(
        f"{store.name}: record {record.seq} of {stream} does not fit"
        f" machine {record.machine}, key {record.key!r}: {mismatch}"
    )
