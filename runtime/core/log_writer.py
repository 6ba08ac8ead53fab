"""Takes a node's records to its log, and brings them back after a restart."""

import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from ...events import Event, Record
from ...events.log.locked_log import LockedLog
from ...events.log.new_names import register_stream
from ...events.log.sql_log import SqlLog
from ...events.log.store import DeposedError, LogError, LogStore, RecordBatch
from ...fsm.engine import Engine
from .recovery import Recovery, capture

_BEHIND_BYTES = 64 * 2**20
"""With a larger backlog, callers that can wait should."""
_REFUSE_BYTES = 256 * 2**20
"""With a larger backlog, new work is refused."""
_GROWTH_BYTES = 512 * 2**20
"""How much the work under way may add to the backlog while new work is refused."""
_APPEND_BYTES = 16 * 2**20
"""Stored in one transaction. This bounds the copy that joining makes, the WAL, and the wait of other writers."""
_JOINED_BYTES = 2**20
_MAX_BATCH_BYTES = 256 * 2**20
_RECORDS_PER_SNAPSHOT = 3
"""In bytes, so that snapshots cost a bounded share of the writing, however much state there is."""
_EARLIER_AT_CLOSE = 8

_logger = logging.getLogger("kvratchet")


class LogWriter:
    """`add` runs under the node's lock and `store` on one other thread."""

    def __init__(self, log: LogStore, stream: str) -> None:
        self.log = log
        self.stored_seq = 0
        self.error: LogError | None = None
        """Why new work is refused. Nothing is dropped meanwhile, and it clears once the log catches up."""
        self._stream = stream
        self._has_joined = False
        self._lock = threading.Lock()
        self._backlog: deque[RecordBatch] = deque()
        self._offered: tuple[int, list[RecordBatch]] = 0, []
        """The append in progress: how many batches of the backlog it covers, and the rows that they were joined into.
        A failed append may still have committed, so a retry must offer the same rows."""
        self._continuations: set[int] = set()
        """The first records of those batches that must be stored together with the batch before."""
        self.backlog_bytes = self._bytes_before_refusing = 0
        self._rebuilt: Recovery | None = None
        self._snapshot: tuple[int, Callable[[], bytes], int] | None = None
        self._span_bytes = 0
        """Added since the last snapshot."""
        self._snapshot_at_bytes = log.snapshot_every_bytes

    def join_log(self, engine: Engine) -> None:
        """Lists the stream in its log, before anything else does. Raises `RenamedError` if the node seems renamed."""
        if not self._has_joined and isinstance(self.log, SqlLog):
            own = (p.machine for p in engine.stores.values() if not p.machine.is_built_in)
            register_stream(self.log, engine.node, {machine.name for machine in own if machine.survives_restart})
        self._has_joined = True

    def catch_up(self, engine: Engine, lock: AbstractContextManager[object]) -> Recovery:
        """Folds what another incarnation has written so far into the engine."""
        self.join_log(engine)
        rebuilt = self._rebuilt
        if rebuilt is None or self.log.truncated_through(self._stream) > engine.seq:
            (rebuilt := Recovery(lock=lock)).begin(engine, self.log, self._stream)
            self._rebuilt = rebuilt
        if not rebuilt.is_still_in(self.log, self._stream):
            raise DeposedError(
                f"{self.log.name}: the database has lost records of {self._stream} that were read from it"
            )
        rebuilt.replay_tail(engine, self.log, self._stream)
        self.stored_seq = engine.seq
        return rebuilt

    def recover(self, engine: Engine, lock: AbstractContextManager[object]) -> None:
        """Once nobody else can write."""
        rebuilt, self._rebuilt = self.catch_up(engine, lock), None
        self._span_bytes = rebuilt.tail_bytes
        if rebuilt.unknown_machines:
            strangers = ", ".join(sorted(rebuilt.unknown_machines))
            _logger.warning(
                "%s: left alone, as not in machines=, so no record is dropped: %s", self.log.name, strangers
            )
            self._snapshot_at_bytes = math.inf
        elif self._snapshot_at_bytes < math.inf and not rebuilt.is_by_this_code(engine):
            self._snapshot_at_bytes = 0  # it also tells readers what users' states mean

    def expect_close(self) -> None:
        """Tells the log that the records which follow are the node's last."""
        if isinstance(self.log, LockedLog):
            self.log.expect_close()

    def wants_snapshot(self, *, is_closing: bool = False) -> bool:
        due_bytes = self._snapshot_at_bytes / (_EARLIER_AT_CLOSE if is_closing else 1)
        return self._span_bytes >= due_bytes and self._snapshot is None

    def take_snapshot(self, engine: Engine, now: float) -> None:
        """Between cascades, once all of the engine's records are added."""
        self._snapshot, self._span_bytes = (engine.seq, capture(engine, now), self._span_bytes), 0

    def add(self, records: Sequence[Record[Event]]) -> None:
        """Skips those that it has, since an interrupted caller may offer them again."""
        with self._lock:
            known = self._backlog[-1].last_seq if self._backlog else self.stored_seq
        if not records or records[-1].seq <= known or isinstance(self.error, DeposedError):
            return
        batches = self._batches(records[max(0, known + 1 - records[0].seq) :])
        size = sum([batch.stored_bytes for batch in batches])
        with self._lock:
            self._limit_backlog(size)
            self._continuations.update([batch.first_seq for batch in batches[1:]])
            self.backlog_bytes += size
            self._backlog.extend(batches)
        self._span_bytes += size

    def backlog(self) -> list[RecordBatch]:
        return list(self._backlog)

    def is_keeping_up(self) -> bool:
        """False while the log works, but is so far behind that a caller should wait before it adds more."""
        return self.backlog_bytes <= _BEHIND_BYTES or self.error is not None

    def store(self) -> None:
        """Appends the batches that wait now. A failure is left in `error`."""
        try:
            last_seq = self._backlog[-1].last_seq if self._backlog else 0
            while self.stored_seq < last_seq and not isinstance(self.error, DeposedError):
                if not self._offered[0]:
                    batches = self._next_batches()
                    # Read the snapshot after the batches, so that no joined row spans its record.
                    snapshot = self._snapshot
                    self._offered = len(batches), _in_few_rows(batches, snapshot[0] if snapshot else 0)
                self._append_offered()
        except LogError as error:
            self._set_error(error)
        else:
            self._set_error(self._overflow() if self.error and self.backlog_bytes > _REFUSE_BYTES else None)

    def store_snapshot(self) -> None:
        """Without one, nothing is lost: the log only grows."""
        if self._snapshot is not None and self._snapshot[0] <= self.stored_seq:
            seq, encode, span_bytes = self._snapshot
            try:
                self.log.add_snapshot(self._stream, seq, payload := encode(), span_bytes)
                self._snapshot_at_bytes = max(self.log.snapshot_every_bytes, _RECORDS_PER_SNAPSHOT * len(payload))
            except LogError as error:
                _logger.error("%s takes no snapshot, and so drops no record: %s", self._stream, error)
                self._snapshot_at_bytes = 2 * max(span_bytes, self.log.snapshot_every_bytes)
                self._span_bytes += span_bytes
            finally:
                self._snapshot = None

    def _limit_backlog(self, new_bytes: int) -> None:
        """Checks the limits before adding the new batches, so that one large step does not refuse work on a healthy
        log.
        """
        if self.error is None:
            self._bytes_before_refusing = self.backlog_bytes + new_bytes
            if self.backlog_bytes > _REFUSE_BYTES:
                self.error = self._overflow()
        elif self.backlog_bytes > self._bytes_before_refusing + _GROWTH_BYTES:
            self.error = DeposedError(f"{self.error}; the log is given up with {self.backlog_bytes:,} bytes unwritten")

    def _overflow(self) -> LogError:
        return LogError(f"{self.log.name}: more than {_REFUSE_BYTES:,} bytes of records wait to be written")

    def _set_error(self, error: LogError | None) -> None:
        with self._lock:
            before = self.error
            if not isinstance(before, DeposedError):
                self.error = error
            if isinstance(self.error, DeposedError):  # Nothing will ever be written again.
                self._backlog.clear()
                self._offered, self.backlog_bytes = (0, []), 0
                return
        if error is not None and before is None:
            _logger.error("%s", error)
        elif error is None and before is not None:
            _logger.warning("%s: the log has caught up", self.log.name)

    def _next_batches(self) -> list[RecordBatch]:
        batches, room_bytes = list[RecordBatch](), _APPEND_BYTES
        with self._lock:
            waiting = self._backlog.copy()
        for batch in waiting:
            if room_bytes <= 0 and batch.first_seq not in self._continuations:
                break
            batches.append(batch)
            room_bytes -= len(batch.payload)
        return batches

    def _append_offered(self) -> None:
        count, rows = self._offered
        self.log.append(rows)
        with self._lock:
            for _ in range(count):
                batch = self._backlog.popleft()
                self.stored_seq = batch.last_seq
                self.backlog_bytes -= batch.stored_bytes
                self._continuations.discard(batch.first_seq)
        self._offered = 0, []

    def _batches(self, records: Sequence[Record[Event]]) -> list[RecordBatch]:
        """More than one only where a store could not hold it. They still go in one `append`."""
        batch, half = RecordBatch.of(self._stream, records, indexed=self.log.is_indexed), len(records) // 2
        if len(batch.payload) <= _MAX_BATCH_BYTES or not half:
            return [batch]
        del batch
        return self._batches(records[:half]) + self._batches(records[half:])


def _in_few_rows(batches: list[RecordBatch], snapshot_seq: int) -> list[RecordBatch]:
    """Each row costs a few turns at the GIL, 5 ms apiece beside a busy thread, so a backlog could only grow."""
    rows: list[list[RecordBatch]] = []
    room_bytes = 0
    for batch in batches:
        if len(batch.payload) > room_bytes or batch.first_seq == snapshot_seq + 1:
            rows.append([])
            room_bytes = _JOINED_BYTES
        rows[-1].append(batch)
        room_bytes -= len(batch.payload)
    return [row[0] if len(row) == 1 else RecordBatch.joined(row) for row in rows]
