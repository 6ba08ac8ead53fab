"""A log in three SQL tables, with one checksummed row for each batch and snapshot."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from typing import Any

from .store import SNAPSHOT_EVERY_BYTES, DamagedLogError, LogError, RecordBatch, checksum_of

FORMAT_VERSION = 1
PAGE_BYTES = 2**20
"""Read at a time. A reader that paused within a query would keep the database from reusing space."""

_MAX_TOPICS = 200

Row = tuple[Any, ...]


class SqlLog(ABC):
    """One thread at a time may use it."""

    is_indexed = True

    def __init__(self, name: str, keep_bytes: float = math.inf) -> None:
        self.name = self.identity = name
        """Names hide passwords, so two may be equal. An identity is never shown."""
        self.snapshot_every_bytes = min(SNAPSHOT_EVERY_BYTES, keep_bytes / 4)
        self._keep_bytes = keep_bytes

    @abstractmethod
    def append(self, batches: Sequence[RecordBatch]) -> None: ...

    @abstractmethod
    def add_stream(self, stream: str, forgotten: int = 0) -> None:
        """Lists a stream that begins after that record, unless the stream is listed already."""

    @abstractmethod
    def is_written(self, stream: str) -> bool:
        """Whether its node is running, or was killed."""

    @abstractmethod
    def stopped(self, streams: list[str]) -> list[str]:
        """Those of the streams whose node has closed or was killed. It may wait for as long as a lease lasts."""

    @abstractmethod
    def erase(self) -> None:
        """Every stream, for good. It can then only be closed."""

    @abstractmethod
    def close(self) -> None: ...

    def add_snapshot(self, stream: str, seq: int, payload: bytes, span_bytes: int) -> None:
        with self._writing(stream):
            self._rows(
                "INSERT INTO snapshots VALUES (?, ?, ?, ?, ?) ON CONFLICT (stream, seq)"
                " DO UPDATE SET checksum = excluded.checksum, payload = excluded.payload",
                *(stream, seq, span_bytes + len(payload), checksum_of(payload, stream, seq), payload),
            )
            kept_bytes = 0
            query = "SELECT seq, span_bytes FROM snapshots WHERE stream = ? ORDER BY seq DESC"
            for oldest, span in self._rows(query, stream):
                if kept_bytes >= self._keep_bytes:
                    self._rows("DELETE FROM batches WHERE stream = ? AND first_seq <= ?", stream, oldest)
                    self._rows("DELETE FROM snapshots WHERE stream = ? AND seq < ?", stream, oldest)
                    self._rows("UPDATE streams SET forgotten = ? WHERE stream = ?", oldest, stream)
                    break
                kept_bytes += span

    def drop(self, stream: str) -> None:
        """Removes a stream whose node will never run again."""
        with self._explained("write"):
            for table in ("snapshots", "batches", "streams"):  # While it is listed, a later call can finish the job.
                self._rows(f"DELETE FROM {table} WHERE stream = ?", stream)

    def size_of(self, stream: str) -> int:
        """The bytes of a stream's records and snapshots."""
        query = "SELECT coalesce(sum(length(payload)), 0) FROM {} WHERE stream = ?"
        return sum(self._column(query.format(table), stream)[0] for table in ("batches", "snapshots"))

    def streams(self) -> list[str]:
        return sorted(self._column("SELECT stream FROM streams"))

    def truncated_through(self, stream: str) -> int:
        return sum(self._column("SELECT forgotten FROM streams WHERE stream = ?", stream))

    def end(self, stream: str) -> int:
        """Its last record."""
        query = "SELECT first_seq + count - 1 FROM batches WHERE stream = ? ORDER BY first_seq DESC LIMIT 1"
        return sum(self._column(query, stream)) or self.truncated_through(stream)

    def before_last_batch(self, stream: str) -> int:
        """The record after which its last batch begins, or 0."""
        query = "SELECT first_seq - 1 FROM batches WHERE stream = ? ORDER BY first_seq DESC LIMIT 1"
        return sum(self._column(query, stream))

    def batches(self, stream: str, after: int = 0, topics: Collection[bytes] | None = None) -> Iterator[RecordBatch]:
        wanted, end = () if topics is None or len(topics) > _MAX_TOPICS else topics or [b"no topic"], self.end(stream)
        while after < end:
            page, error = self._page(stream, after, end, wanted)
            yield from page
            if error is not None:
                raise error
            after = page[-1].first_seq if page else end

    def snapshots(self, stream: str) -> list[int]:
        return self._column("SELECT seq FROM snapshots WHERE stream = ? ORDER BY seq", stream)

    def snapshot(self, stream: str, seq: int) -> bytes:
        query = f"SELECT checksum, {self._as_bytes('payload')} FROM snapshots WHERE stream = ? AND seq = ?"
        with self._explained("read"):
            rows = self._rows(query, stream, seq)
        where = f"{self.name}: the snapshot of {stream} at record {seq}"
        if not rows:
            raise LogError(f"{where} was dropped by its writer meanwhile; try again")
        if rows[0][0] != checksum_of(rows[0][1], stream, seq):
            raise DamagedLogError(f"{where} does not match its checksum")
        return rows[0][1]

    @abstractmethod
    def _rows(self, query: str, *values: object) -> list[Row]:
        """`?` stands for each value."""

    @abstractmethod
    def _batch_rows(self, stream: str, after: int, end: int, topics: Collection[bytes]) -> Generator[Row]:
        """A batch's fields and its checksum, for at least a page. With no topics, of every batch."""

    @abstractmethod
    def _writing(self, stream: str) -> AbstractContextManager[None]:
        """A transaction, which raises only `LogError`."""

    @abstractmethod
    def _explained(self, verb: str) -> AbstractContextManager[None]:
        """Turns the database's errors into `LogError`."""

    def _as_bytes(self, column: str) -> str:
        return column

    def _check_version(self, version: int) -> None:
        if version > FORMAT_VERSION:
            raise LogError(f"{self.name}: log format {version} is newer than this kvratchet; upgrade it")

    def _second_writer(self, stream: str) -> str:
        return f"{self.name}: another node named {stream} writes to it"

    def _column(self, query: str, *values: object) -> list[Any]:
        with self._explained("read"):
            return [row[0] for row in self._rows(query, *values)]

    def _page(
        self, stream: str, after: int, end: int, topics: Collection[bytes]
    ) -> tuple[list[RecordBatch], LogError | None]:
        """The next batches, and the damage that ended them early."""
        page, room_bytes = list[RecordBatch](), PAGE_BYTES
        try:
            with self._explained("read"), closing(self._batch_rows(stream, after, end, topics)) as rows:
                for *columns, checksum in rows:
                    if (batch := RecordBatch(stream, *columns)).checksum() != checksum:
                        return page, DamagedLogError(
                            f"{self.name}: the batch of {stream} that starts at record {batch.first_seq}"
                            " does not match its checksum"
                        )
                    page.append(batch)
                    if (room_bytes := room_bytes - batch.stored_bytes) < 0:
                        break
        except LogError as error:
            last = page[-1].last_seq if page else after
            return page, type(error)(f"{error}, after record {last} of {stream}")
        return page, None
