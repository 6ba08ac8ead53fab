"""The base class of the logs that are kept in a SQL database."""

import math
from abc import abstractmethod
from collections.abc import Collection, Generator, Iterator
from contextlib import AbstractContextManager, closing
from typing import Any

from .store import SNAPSHOT_EVERY_BYTES, DamagedLogError, LogError, LogStore, Position, RecordBatch, checksum_of

FORMAT_VERSION = 2
FOLLOWERS_TABLE = """CREATE TABLE followers (
    stream     text   NOT NULL,
    name       text   NOT NULL,
    seq        bigint NOT NULL,
    keep_bytes float8 NOT NULL,
    PRIMARY KEY (stream, name)
)"""
"""The table that format 2 adds. Its other additions are fields of records and snapshots, which need no migration."""
PAGE_BYTES = 2**20
"""About how much one query reads. A reader that paused within a query would keep the database from reusing space."""

_MAX_TOPICS = 200
"""With more topics than this, a query reads every batch instead of filtering."""

Row = tuple[Any, ...]


class SqlLog(LogStore):
    """A `LogStore` in four tables: `streams`, `followers`, and `batches` and `snapshots`, whose rows have checksums.

    This class holds the queries that SQLite and PostgreSQL share, and retention. Only one thread at a time may use it.
    """

    is_indexed = True

    def __init__(self, name: str, keep_bytes: float = math.inf) -> None:
        self.name = self.identity = name
        """`name` is for messages and hides any password, so two logs may share it. `identity` is never shown."""
        self.snapshot_every_bytes = min(SNAPSHOT_EVERY_BYTES, keep_bytes / 4)
        self._keep_bytes = keep_bytes
        self._listed_streams: set[str] = set()
        """The streams that are known to have a row in `streams`, so that an append need not insert one."""

    @abstractmethod
    def add_stream(self, stream: str, truncated_through: int = 0) -> None:
        """List a stream that begins after the record `truncated_through`, unless the stream is listed already."""

    @abstractmethod
    def has_writer(self, stream: str) -> bool:
        """Return whether the stream's node has not closed the log: it is running, or it was killed."""

    @abstractmethod
    def stopped_streams(self, streams: list[str]) -> list[str]:
        """Return the streams whose node has closed or was killed. This may wait for as long as a lease lasts."""

    @abstractmethod
    def erase(self) -> None:
        """Delete every stream. Afterwards the log can only be closed."""

    def add_snapshot(self, stream: str, seq: int, payload: bytes, span_bytes: int) -> None:
        """Store a snapshot, and drop all that precedes the newest snapshot that leaves at least `keep_bytes`.

        A follower's unread records stay too, up to its own limit.
        """
        with self._write_transaction(stream):
            self._rows(
                "INSERT INTO snapshots VALUES (?, ?, ?, ?, ?) ON CONFLICT (stream, seq)"
                " DO UPDATE SET checksum = excluded.checksum, payload = excluded.payload",
                *(stream, seq, span_bytes + len(payload), checksum_of(payload, stream, seq), payload),
            )
            kept_bytes, dropped = 0, self.truncated_through(stream)
            followers = [position for position in self.positions(stream).values() if position.seq >= dropped]
            query = "SELECT seq, span_bytes FROM snapshots WHERE stream = ? ORDER BY seq DESC"
            for oldest, span in self._rows(query, stream):
                extra_bytes = max((f.keep_bytes for f in followers if f.seq < oldest), default=0)
                if kept_bytes >= self._keep_bytes + extra_bytes:
                    self._rows("DELETE FROM batches WHERE stream = ? AND first_seq <= ?", stream, oldest)
                    self._rows("DELETE FROM snapshots WHERE stream = ? AND seq < ?", stream, oldest)
                    self._rows("UPDATE streams SET forgotten = ? WHERE stream = ?", oldest, stream)
                    break
                kept_bytes += span

    def positions(self, stream: str) -> dict[str, Position]:
        with self._as_log_errors("read"):
            rows = self._rows("SELECT name, seq, keep_bytes FROM followers WHERE stream = ?", stream)
        return {name: Position(seq, keep_bytes) for name, seq, keep_bytes in rows}

    def save_position(self, stream: str, follower: str, position: Position | None) -> None:
        with self._write_transaction(stream):
            self._rows("DELETE FROM followers WHERE stream = ? AND name = ?", stream, follower)
            if position is not None:
                self._rows(
                    "INSERT INTO followers VALUES (?, ?, ?, ?)", stream, follower, position.seq, position.keep_bytes
                )

    def drop(self, stream: str) -> None:
        """Remove a stream whose node will never run again."""
        with self._as_log_errors("write"):
            # The listing goes last, so a retry can finish the job.
            for table in ("followers", "snapshots", "batches", "streams"):
                self._rows(f"DELETE FROM {table} WHERE stream = ?", stream)

    def size_of(self, stream: str) -> int:
        """Return the size in bytes of a stream's records and snapshots."""
        query = "SELECT coalesce(sum(length(payload)), 0) FROM {} WHERE stream = ?"
        return sum(self._column(query.format(table), stream)[0] for table in ("batches", "snapshots"))

    def streams(self) -> list[str]:
        return sorted(self._column("SELECT stream FROM streams"))

    def truncated_through(self, stream: str) -> int:
        return sum(self._column("SELECT forgotten FROM streams WHERE stream = ?", stream))

    def end(self, stream: str) -> int:
        """Return the `seq` of the stream's last record, or 0 if it never had one."""
        query = "SELECT first_seq + count - 1 FROM batches WHERE stream = ? ORDER BY first_seq DESC LIMIT 1"
        return sum(self._column(query, stream)) or self.truncated_through(stream)

    def before_last_batch(self, stream: str) -> int:
        """Return the `seq` of the record just before the stream's last batch, or 0."""
        query = "SELECT first_seq - 1 FROM batches WHERE stream = ? ORDER BY first_seq DESC LIMIT 1"
        return sum(self._column(query, stream))

    def batches(self, stream: str, after: int = 0, topics: Collection[bytes] | None = None) -> Iterator[RecordBatch]:
        # To `_batch_rows`, no topics means every batch. So an empty filter becomes a placeholder topic.
        wanted, end = () if topics is None or len(topics) > _MAX_TOPICS else topics or [b"no topic"], self.end(stream)
        if 0 < after < end:
            query = "SELECT first_seq, count FROM batches WHERE stream = ? AND first_seq <= ? ORDER BY 1 DESC LIMIT 1"
            with self._as_log_errors("read"):
                for first_seq, count in self._rows(query, stream, after):
                    after = first_seq - 1 if after < first_seq + count - 1 else after
        while after < end:
            page, error = self._read_page(stream, after, end, wanted)
            yield from page
            if error is not None:
                raise error
            after = page[-1].first_seq if page else end

    def snapshots(self, stream: str) -> list[int]:
        return self._column("SELECT seq FROM snapshots WHERE stream = ? ORDER BY seq", stream)

    def snapshot(self, stream: str, seq: int) -> bytes:
        query = f"SELECT checksum, {self._as_bytes('payload')} FROM snapshots WHERE stream = ? AND seq = ?"
        with self._as_log_errors("read"):
            rows = self._rows(query, stream, seq)
        where = f"{self.name}: the snapshot of {stream} at record {seq}"
        if not rows:
            raise LogError(f"{where} was dropped by its writer meanwhile; try again")
        if rows[0][0] != checksum_of(rows[0][1], stream, seq):
            raise DamagedLogError(f"{where} does not match its checksum")
        return rows[0][1]

    @abstractmethod
    def _rows(self, query: str, *values: object) -> list[Row]:
        """Run a statement and return its rows. Each `?` stands for a value."""

    @abstractmethod
    def _batch_rows(self, stream: str, after: int, end: int, topics: Collection[bytes]) -> Generator[Row]:
        """Yield `(first_seq, count, payload, topics, checksum)` for at least a page of batches, in order.

        If `topics` is not empty, indexed batches that have none of them may be left out.
        """

    @abstractmethod
    def _write_transaction(self, stream: str) -> AbstractContextManager[None]:
        """Return a context that writes to the stream in one transaction, and raises `LogError` if that fails."""

    @abstractmethod
    def _as_log_errors(self, verb: str) -> AbstractContextManager[None]:
        """Return a context that turns the database's errors into a `LogError` that says "cannot VERB the log"."""

    def _as_bytes(self, column: str) -> str:
        """Return the SQL expression that reads a column as bytes."""
        return column

    def _check_version(self, version: int) -> int:
        if version > FORMAT_VERSION:
            raise LogError(f"{self.name}: log format {version} is newer than this kvratchet; upgrade it")
        return version

    def _second_writer_message(self, stream: str) -> str:
        return f"{self.name}: another node named {stream} writes to it"

    def _column(self, query: str, *values: object) -> list[Any]:
        """Run a query and return the first value of each row."""
        with self._as_log_errors("read"):
            return [row[0] for row in self._rows(query, *values)]

    def _read_page(
        self, stream: str, after: int, end: int, topics: Collection[bytes]
    ) -> tuple[list[RecordBatch], LogError | None]:
        """Return about `PAGE_BYTES` of verified batches, and the error that cut the page short, if any."""
        page, remaining_bytes = list[RecordBatch](), PAGE_BYTES
        try:
            with self._as_log_errors("read"), closing(self._batch_rows(stream, after, end, topics)) as rows:
                for *columns, checksum in rows:
                    if (batch := RecordBatch(stream, *columns)).checksum() != checksum:
                        return page, DamagedLogError(
                            f"{self.name}: the batch of {stream} that starts at record {batch.first_seq}"
                            " does not match its checksum"
                        )
                    page.append(batch)
                    if (remaining_bytes := remaining_bytes - batch.stored_bytes) < 0:
                        break
        except LogError as error:
            last = page[-1].last_seq if page else after
            return page, type(error)(f"{error}, after record {last} of {stream}")
        return page, None
