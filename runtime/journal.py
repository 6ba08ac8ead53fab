"""Takes a node's records to its log, and brings them back after a restart."""

import logging
import threading
from collections import deque
from collections.abc import Sequence

from ..events.event import Event
from ..events.log import Batch, LogError, LogStore
from ..events.reading import UNDECODED_EVENTS, read_stream
from ..events.record import Record
from ..fsm.engine import Engine

MAX_BACKLOG_RECORDS = 1_000_000
_JOINED_BYTES = 2**20
_MAX_BATCH_BYTES = 256 * 2**20

_logger = logging.getLogger("kvratchet")


class Journal:
    """`add` runs under the node's lock and `store` on one other thread."""

    def __init__(self, log: LogStore, stream: str) -> None:
        self.log = log
        self.stored_seq = 0
        self.error: LogError | None = None
        """Why new work is refused. Nothing is dropped meanwhile, and it clears once the log catches up."""
        self._stream = stream
        self._lock = threading.Lock()
        self._backlog: deque[Batch] = deque()

    def recover(self, engine: Engine) -> None:
        strangers: set[str] = set()
        for _, records in read_stream(self.log, self._stream, UNDECODED_EVENTS):
            for record in records:
                if record.machine not in engine.populations:
                    strangers.add(record.machine)
                if mismatch := engine.replay(record):
                    raise LogError(
                        f"{self.log.name}: record {record.seq} of {self._stream} does not fit"
                        f" machine {record.machine}, key {record.key!r}: {mismatch}"
                    )
        if strangers:
            _logger.warning("%s: left alone, as not in machines=: %s", self.log.name, ", ".join(sorted(strangers)))
        self.stored_seq = engine.seq

    def add(self, records: Sequence[Record[Event]]) -> None:
        """Skips those that it has, since an interrupted caller may offer them again."""
        with self._lock:
            known = self._backlog[-1].last_seq if self._backlog else self.stored_seq
        if not records or records[-1].seq <= known:
            return
        self._backlog.extend(self._batches(records[max(0, known + 1 - records[0].seq) :]))
        if records[-1].seq - self.stored_seq > MAX_BACKLOG_RECORDS and self.error is None:
            self.error = LogError(f"{self.log.name}: more than {MAX_BACKLOG_RECORDS:,} records wait to be written")

    def store(self) -> None:
        batches = list(self._backlog)
        try:
            if batches:
                self.log.append(_in_few_rows(batches))
        except LogError as error:
            if self.error is None:
                _logger.error("%s", error)
            self.error = error
            return
        with self._lock:
            for _ in batches:
                self.stored_seq = self._backlog.popleft().last_seq
        self.error = None

    def _batches(self, records: Sequence[Record[Event]]) -> list[Batch]:
        """More than one only where a store could not hold it. They still go in one `append`."""
        batch, half = Batch.of(self._stream, records), len(records) // 2
        if len(batch.payload) <= _MAX_BATCH_BYTES or not half:
            return [batch]
        del batch
        return self._batches(records[:half]) + self._batches(records[half:])


def _in_few_rows(batches: list[Batch]) -> list[Batch]:
    """Each row costs a few turns at the GIL, 5 ms apiece beside a busy thread, so a backlog could only grow."""
    rows: list[list[Batch]] = []
    room_bytes = 0
    for batch in batches:
        if len(batch.payload) > room_bytes:
            rows.append([])
            room_bytes = _JOINED_BYTES
        rows[-1].append(batch)
        room_bytes -= len(batch.payload)
    return [row[0] if len(row) == 1 else Batch.joined(row) for row in rows]
