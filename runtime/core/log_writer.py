"""Writes a node's records and snapshots to its log, and recovers its state from that log after a restart."""

import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ...events import Event, Record
from ...events.codec import encode_leniently
from ...events.log.locked_log import LockedLog
from ...events.log.new_names import register_stream
from ...events.log.snapshot import Section
from ...events.log.sql_log import SqlLog
from ...events.log.store import DeposedError, LogError, LogStore, Position, RecordBatch
from ...fsm.engine import Engine
from ...fsm.machine import Machine
from .code_changes import can_store_meanings, has_meanings, matches_machines, retired_sections, with_meanings
from .recovery import Recovery, ReplayMismatchError, rebuild
from .snapshots import capture

_BEHIND_BYTES = 64 * 2**20
"""Above this backlog, `Node.submit` waits for the log."""
_REFUSE_BYTES = 256 * 2**20
"""With a larger backlog, new work is refused."""
_GROWTH_BYTES = 512 * 2**20
"""How much the work under way may add to the backlog while new work is refused."""
_APPEND_BYTES = 16 * 2**20
"""How much one transaction stores. This bounds the memory for merging, the WAL, and other writers' wait."""
_MERGED_ROW_BYTES = 2**20
"""Small batches are merged into rows of up to this size."""
_MAX_BATCH_BYTES = 256 * 2**20
_RECORD_BYTES_PER_SNAPSHOT_BYTE = 3
"""Spaces out large snapshots, so that they cost a bounded share of the writing however much state there is."""
_SNAPSHOT_DIVISOR_AT_CLOSE = 8
"""When a node closes, the threshold for a snapshot is divided by this, to speed up its next start."""

_logger = logging.getLogger("kvratchet")


class LogWriter:
    """Buffers a node's records in a backlog, and appends them to its log.

    `add` and `take_snapshot` run under the node's lock. `store` and `store_snapshot` run on one other thread.
    """

    def __init__(self, log: LogStore, stream: str) -> None:
        self.log = log
        self.stored_seq = 0
        self.error: LogError | None = None
        """The reason why new work is refused, if it is. No record is dropped meanwhile, and the error clears once the
        log catches up. Only a `DeposedError` is final: nothing is written after it.
        """
        self.positions: dict[str, Position] = {}
        """The stored position of each follower."""
        self.retired: dict[str, Section] = {}
        """The sections that every snapshot keeps for machines which the node no longer has."""
        self._stream = stream
        self._has_joined = False
        self._lock = threading.Lock()
        self._backlog: deque[RecordBatch] = deque()
        self._appending: tuple[int, list[RecordBatch]] = 0, []
        """The append in progress: how many batches of the backlog it covers, and the rows that they were joined into.

        A failed append may still have committed, so a retry must send exactly the same rows.
        """
        self._continuations: set[int] = set()
        """The `first_seq` of each batch that must be stored in the same transaction as the batch before it."""
        self.backlog_bytes = self._bytes_before_refusing = 0
        self._recovery: Recovery | None = None
        self._snapshot: tuple[int, Callable[[], bytes], int] | None = None
        """The snapshot that waits to be stored: its record, its encoder, and the bytes of records since the last one.
        """
        self._bytes_since_snapshot = 0
        """The size of the records that were added since the last snapshot."""
        self._snapshot_at_bytes = log.snapshot_every_bytes

    def register_stream_once(self, engine: Engine) -> None:
        """Register the node's stream in the log, once, before any other use of the log.

        Raises:
            RenamedError: The node seems to be an earlier one under a new name.
        """
        if not self._has_joined and isinstance(self.log, SqlLog):
            own = (store.machine for store in engine.stores.values() if not store.machine.is_built_in)
            register_stream(self.log, engine.node, {machine.name for machine in own if machine.survives_restart})
        self._has_joined = True

    def catch_up(
        self, engine: Engine, lock: AbstractContextManager[object], skipped: frozenset[str] = frozenset()
    ) -> Recovery:
        """Replay into the engine what another incarnation has written so far. A standby calls this repeatedly."""
        self.register_stream_once(engine)
        recovery = self._recovery
        if recovery is None or self.log.truncated_through(self._stream) > engine.seq:
            recovery = self._begin_recovery(engine, lock, skipped)
        if not recovery.is_still_in(self.log, self._stream):
            raise DeposedError(
                f"{self.log.name}: the database has lost records of {self._stream} that were read from it"
            )
        if recovery.has_code_changed(engine, self.log, self._stream):
            recovery = self._begin_recovery(engine, lock, skipped)
        recovery.replay_tail(engine, self.log, self._stream)
        self.stored_seq = engine.seq
        return recovery

    def _begin_recovery(
        self, engine: Engine, lock: AbstractContextManager[object], skipped: frozenset[str]
    ) -> Recovery:
        (recovery := Recovery(lock=lock, skipped=skipped)).begin(engine, self.log, self._stream)
        self._recovery = recovery
        return recovery

    def recover(
        self, engine: Engine, lock: AbstractContextManager[object], to_rebuild: Sequence[Machine[Any]] = ()
    ) -> None:
        """Replay the rest of the log and plan the next snapshot. Call this once no other node can write the stream."""
        if self._recovery is not None:  # The last leader may have replaced a snapshot without writing a record.
            self._recovery.compared_at = None
        recovery = self.catch_up(engine, lock, frozenset(machine.name for machine in to_rebuild))
        self.retired = retired_sections(recovery.snapshot, engine)
        self._bytes_since_snapshot, self.positions = recovery.tail_bytes, self.log.positions(self._stream)
        unknown = ", ".join(sorted(recovery.unknown_machines))
        if to_rebuild and unknown:
            raise LogError(f"{self.log.name}: a rebuild needs all of the log's machines in machines=; add {unknown}")
        if to_rebuild:
            rebuild(engine, to_rebuild, self.log, self._stream)
        with lock:
            for store in engine.user_stores:
                store.finish_loading(recovery.time)
        if unknown:
            self._stop_snapshots(engine, recovery, unknown)
        elif any(store.differs_from_log for store in engine.user_stores) or not has_meanings(recovery.snapshot, engine):
            # Once anyone has seen these entities, no later code may read them differently, even after a kill.
            self._add_snapshot(engine.seq, capture(engine, recovery.time, self.retired)(), self._bytes_since_snapshot)
            self._bytes_since_snapshot = 0
            if any(store.was_format_1 for store in engine.user_stores):
                self._snapshot_at_bytes = 0  # The next snapshot stores the deadlines that are about to be computed.
        elif self._snapshot_at_bytes < math.inf and not matches_machines(recovery.snapshot, engine):
            # Take a snapshot at once. It describes the states of users' machines to readers of the log.
            self._snapshot_at_bytes = 0
        self._recovery = None

    def _stop_snapshots(self, engine: Engine, recovery: Recovery, unknown: str) -> None:
        """Go on without new snapshots, which would lose the entities of the `unknown` machines.

        New enum values must still be stored, so they are added to the snapshot that the log already has.
        """
        newest = max(self.log.snapshots(self._stream), default=0)
        is_newest = (recovery.snapshot.seq if recovery.snapshot else 0) == newest
        for store in engine.user_stores:
            has_new_data = store.differs_from_log and not store.was_format_1
            if has_new_data or not can_store_meanings(recovery.snapshot, store.machine, may_amend=is_newest):
                raise ReplayMismatchError(
                    f"{self.log.name}: storing the change to machine {store.name} needs all of the log's machines in"
                    f" machines=; add {unknown}"
                )
        if amended := with_meanings(recovery.snapshot, engine):
            self.log.add_snapshot(self._stream, amended.seq, encode_leniently(amended), 0)
        _logger.warning(
            "%s has machines that are not in machines=, so no old record will be dropped: %s", self.log.name, unknown
        )
        self._snapshot_at_bytes = math.inf

    def expect_close(self) -> None:
        """Tell the log that the records which follow are the node's last."""
        if isinstance(self.log, LockedLog):
            self.log.expect_close()

    def wants_snapshot(self, *, is_closing: bool = False) -> bool:
        due_bytes = self._snapshot_at_bytes / (_SNAPSHOT_DIVISOR_AT_CLOSE if is_closing else 1)
        return self._bytes_since_snapshot >= due_bytes and self._snapshot is None

    def take_snapshot(self, engine: Engine, now: float) -> None:
        """Capture the engine's state for `store_snapshot`. Call this between cascades, once every record is added."""
        self._snapshot = engine.seq, capture(engine, now, self.retired), self._bytes_since_snapshot
        self._bytes_since_snapshot = 0

    def add(self, records: Sequence[Record[Event]]) -> int:
        """Add records to the backlog, and return their size in bytes.

        Those already added are skipped, because an interrupted caller may pass them again.
        """
        with self._lock:
            last_added_seq = self._backlog[-1].last_seq if self._backlog else self.stored_seq
        if not records or records[-1].seq <= last_added_seq or isinstance(self.error, DeposedError):
            return 0
        batches = self._encode_batches(records[max(0, last_added_seq + 1 - records[0].seq) :])
        size = sum([batch.stored_bytes for batch in batches])
        with self._lock:
            self._limit_backlog(size)
            self._continuations.update([batch.first_seq for batch in batches[1:]])
            self.backlog_bytes += size
            self._backlog.extend(batches)
        self._bytes_since_snapshot += size
        return size

    def backlog(self) -> list[RecordBatch]:
        return list(self._backlog)

    def is_keeping_up(self) -> bool:
        """Return False if the log works, but is so far behind that a caller should wait before it adds more."""
        return self.backlog_bytes <= _BEHIND_BYTES or self.error is not None

    def store(self) -> None:
        """Append the batches that are in the backlog now. A failure is left in `error`."""
        try:
            last_seq = self._backlog[-1].last_seq if self._backlog else 0
            while self.stored_seq < last_seq and not isinstance(self.error, DeposedError):
                if not self._appending[0]:
                    batches = self._next_batches()
                    # Read the snapshot after the batches, so that no joined row spans its record.
                    snapshot = self._snapshot
                    self._appending = len(batches), _join_into_rows(batches, snapshot[0] if snapshot else 0)
                self._append()
        except LogError as error:
            self._set_error(error)
        else:
            self._set_error(self._backlog_error() if self.error and self.backlog_bytes > _REFUSE_BYTES else None)

    def store_snapshot(self) -> None:
        """Store the captured snapshot, if its records are stored. After a failure the log only keeps growing."""
        if self._snapshot is not None and self._snapshot[0] <= self.stored_seq:
            seq, encoded, span_bytes = self._snapshot
            try:
                self._add_snapshot(seq, encoded(), span_bytes)
            except LogError as error:
                _logger.error("%s takes no snapshot, and so drops no record: %s", self._stream, error)
                self._snapshot_at_bytes = 2 * max(span_bytes, self.log.snapshot_every_bytes)
                self._bytes_since_snapshot += span_bytes
            finally:
                self._snapshot = None

    def _add_snapshot(self, seq: int, payload: bytes, span_bytes: int) -> None:
        self.log.add_snapshot(self._stream, seq, payload, span_bytes)
        self._snapshot_at_bytes = max(self.log.snapshot_every_bytes, _RECORD_BYTES_PER_SNAPSHOT_BYTE * len(payload))

    def _limit_backlog(self, new_bytes: int) -> None:
        """Set `error` if the backlog is over a limit.

        The new bytes do not count yet, so that one large step does not refuse work on a healthy log.
        """
        if self.error is None:
            self._bytes_before_refusing = self.backlog_bytes + new_bytes
            if self.backlog_bytes > _REFUSE_BYTES:
                self.error = self._backlog_error()
        elif self.backlog_bytes > self._bytes_before_refusing + _GROWTH_BYTES:
            self.error = DeposedError(f"{self.error}; the log is given up with {self.backlog_bytes:,} bytes unwritten")

    def _backlog_error(self) -> LogError:
        return LogError(f"{self.log.name}: more than {_REFUSE_BYTES:,} bytes of records wait to be written")

    def _set_error(self, error: LogError | None) -> None:
        with self._lock:
            before = self.error
            if not isinstance(before, DeposedError):
                self.error = error
            if isinstance(self.error, DeposedError):  # Nothing will ever be written again.
                self._backlog.clear()
                self._appending, self.backlog_bytes = (0, []), 0
                return
        if error is not None and before is None:
            _logger.error("%s", error)
        elif error is None and before is not None:
            _logger.warning("%s: the log has caught up", self.log.name)

    def _next_batches(self) -> list[RecordBatch]:
        """Return the batches at the front of the backlog that go into the next transaction."""
        batches, free_bytes = list[RecordBatch](), _APPEND_BYTES
        with self._lock:
            waiting = self._backlog.copy()
        for batch in waiting:
            if free_bytes <= 0 and batch.first_seq not in self._continuations:
                break
            batches.append(batch)
            free_bytes -= len(batch.payload)
        return batches

    def _append(self) -> None:
        count, rows = self._appending
        self.log.append(rows)
        with self._lock:
            for _ in range(count):
                batch = self._backlog.popleft()
                self.stored_seq = batch.last_seq
                self.backlog_bytes -= batch.stored_bytes
                self._continuations.discard(batch.first_seq)
        self._appending = 0, []

    def _encode_batches(self, records: Sequence[Record[Event]]) -> list[RecordBatch]:
        """Encode records as one batch, or as several if a store could not hold one so large."""
        batch, half = RecordBatch.of(self._stream, records, indexed=self.log.is_indexed), len(records) // 2
        if len(batch.payload) <= _MAX_BATCH_BYTES or not half:
            return [batch]
        del batch
        return self._encode_batches(records[:half]) + self._encode_batches(records[half:])


def _join_into_rows(batches: list[RecordBatch], snapshot_seq: int) -> list[RecordBatch]:
    """Join small batches into few rows, none of which spans the snapshot's record.

    Storing a row takes the GIL a few times, and beside a busy thread each costs 5 ms. With a row for each batch, a
    backlog could only grow.
    """
    rows: list[list[RecordBatch]] = []
    free_bytes = 0
    for batch in batches:
        if len(batch.payload) > free_bytes or batch.first_seq == snapshot_seq + 1:
            rows.append([])
            free_bytes = _MERGED_ROW_BYTES
        rows[-1].append(batch)
        free_bytes -= len(batch.payload)
    return [row[0] if len(row) == 1 else RecordBatch.joined(row) for row in rows]
