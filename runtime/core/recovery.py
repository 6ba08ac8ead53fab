"""Rebuilds an engine's state from a log: first from a snapshot, and then from the records after it."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from math import inf

from msgspec import Raw

from ...events.log.reading import UNDECODED_EVENTS, read_stream
from ...events.log.snapshot import Snapshot, read_snapshot
from ...events.log.store import DamagedLogError, LogError, LogStore, RecordBatch
from ...events.record import Record
from ...fsm.engine import Engine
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
    _newest_snapshot: int = 0
    _last_batch: RecordBatch | None = None

    def begin(self, engine: Engine, store: LogStore, stream: str, until: float = inf) -> None:
        """Restore the newest snapshot up to record `until` that fits the engine's machines.

        If none fits, the engine stays empty, to be rebuilt from the first record. Raises `LogError` if the log no
        longer has that record.
        """
        truncated_through, errors = store.truncated_through(stream), list[LogError]()
        for seq in (seq for seq in reversed(store.snapshots(stream)) if truncated_through <= seq <= until):
            try:
                snapshot = read_snapshot(store, stream, seq)
                with self.lock:
                    restore(engine, snapshot)
            except (ValueError, DamagedLogError) as error:
                why = ReplayMismatchError(f"{store.name}: the snapshot of {stream} at record {seq} {error}")
                errors.append(why if isinstance(error, ValueError) else error)
                continue
            self.snapshot, self.time = snapshot, snapshot.time
            in_use = (n for n, s in snapshot.machines.items() if s.open or max(s.evicted_at, default=-inf) > self.time)
            self.unknown_machines = set(in_use) - engine.stores.keys()
            break
        if self.snapshot is None and truncated_through:
            why = errors[0] if errors else LogError(f"{store.name}: {stream} has no snapshot that early")
            raise type(why)(f"{why}; and the records up to {truncated_through} are no longer kept to rebuild from")
        if errors:
            _logger.warning("%s; rebuilding from record %d", errors[0], engine.seq + 1)

    def replay_tail(
        self,
        engine: Engine,
        store: LogStore,
        stream: str,
        until: float = inf,
        on_unknown: Callable[[Record[Raw]], None] | None = None,
    ) -> None:
        """Apply the records after the engine's last, up to `until`. `on_unknown` gets those of unknown machines."""
        if (newest := max(store.snapshots(stream), default=0)) != self._newest_snapshot:
            self._newest_snapshot, self.tail_bytes = newest, 0
        for batch, records in read_stream(store, stream, UNDECODED_EVENTS, engine.seq):
            self.tail_bytes += batch.stored_bytes * (batch.first_seq > newest)
            if not (wanted := records if batch.last_seq <= until else [r for r in records if r.seq <= until]):
                return
            with self.lock:
                unapplied = list(engine.replay(wanted))
            for record, mismatch in unapplied:
                if mismatch is not None:
                    raise ReplayMismatchError(
                        f"{store.name}: record {record.seq} of {stream} does not fit"
                        f" machine {record.machine}, key {record.key!r}: {mismatch}"
                    )
                self.unknown_machines.add(record.machine)
                if on_unknown is not None:
                    on_unknown(record)
            self.time, self._last_batch = wanted[-1].time, batch
            if engine.seq >= until:
                return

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
