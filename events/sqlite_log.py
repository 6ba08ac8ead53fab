"""A log in one SQLite file: WAL mode, one checksummed row for each batch and snapshot."""

import math
import os
import sqlite3
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal

from .claim import StreamClaim
from .log import SNAPSHOT_EVERY_BYTES, Batch, DamagedLogError, LogError, checksum_of

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"kvra")
_SCHEMA = (
    "CREATE TABLE streams (stream TEXT PRIMARY KEY, forgotten INTEGER NOT NULL)",
    """CREATE TABLE batches (
        stream    TEXT    NOT NULL,
        first_seq INTEGER NOT NULL,
        count     INTEGER NOT NULL,
        checksum  INTEGER NOT NULL,
        topics    BLOB    NOT NULL,
        payload   BLOB    NOT NULL,
        PRIMARY KEY (stream, first_seq)
    )""",
    """CREATE TABLE snapshots (
        stream     TEXT    NOT NULL,
        seq        INTEGER NOT NULL,
        span_bytes INTEGER NOT NULL,
        checksum   INTEGER NOT NULL,
        payload    BLOB    NOT NULL,
        PRIMARY KEY (stream, seq)
    )""",
)
_PAGE_BYTES = 2**20
"""Read at a time. A reader that paused within a query would keep the writer from emptying its WAL."""
_MAX_TOPICS = 200
_IDLE_WAL_BYTES = 8 * 2**20


class SqliteLog:
    """One thread at a time may use it. In `"durable"` mode, `append` returns only after a sync."""

    is_indexed = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        mode: Literal["read", "write", "durable"],
        *,
        claim: str | None = None,
        keep_bytes: float = math.inf,
    ) -> None:
        """`claim` names a stream that nobody else may claim until this is closed or its process ends."""
        self.snapshot_every_bytes = min(SNAPSHOT_EVERY_BYTES, keep_bytes / 4)
        self._keep_bytes = keep_bytes
        self._named: set[str] = set()
        self.name = os.fspath(path)
        self._claim: StreamClaim | None = None
        if mode == "read" and not os.path.isfile(path):
            raise LogError(f"{self.name}: no such file")
        uri = f"{Path(path).absolute().as_uri()}?mode={'ro' if mode == 'read' else 'rwc'}"
        real = Path(os.path.realpath(path))
        if mode == "read" and not (os.access(real.parent, os.W_OK) or os.path.exists(f"{real}-wal")):
            uri += "&immutable=1"  # even to read, SQLite would make files beside it
        with self._explained("open"):
            self._db = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
        try:
            with self._explained("open"):
                if mode != "read":
                    self._create_if_empty()
                self._check_format()
                if mode != "read":
                    self._db.execute("PRAGMA journal_mode = WAL")
                    self._db.execute(f"PRAGMA synchronous = {'FULL' if mode == 'durable' else 'NORMAL'}")
                    self._db.execute(f"PRAGMA journal_size_limit = {_IDLE_WAL_BYTES}")
            if claim is not None:
                self._claim = StreamClaim(path, claim)
        except LogError:
            self._db.close()
            raise

    def append(self, batches: Sequence[Batch]) -> None:
        rows = [(b.stream, b.first_seq, b.count, b.checksum(), b.topics, b.payload) for b in batches]
        with self._explained("write"), self._transaction():
            if (first := batches[0]).stream not in self._named:
                self._db.execute("INSERT OR IGNORE INTO streams VALUES (?, ?)", (first.stream, first.first_seq - 1))
            try:
                self._db.executemany("INSERT INTO batches VALUES (?, ?, ?, ?, ?, ?)", rows)
            except sqlite3.IntegrityError:
                raise LogError(f"{self.name}: another node named {first.stream} writes to it") from None
        self._named.add(first.stream)

    def add_snapshot(self, stream: str, seq: int, payload: bytes, span_bytes: int) -> None:
        with self._explained("write"), self._transaction():
            self._db.execute(
                "INSERT INTO snapshots VALUES (?, ?, ?, ?, ?) ON CONFLICT (stream, seq)"
                " DO UPDATE SET checksum = excluded.checksum, payload = excluded.payload",
                (stream, seq, span_bytes + len(payload), checksum_of(payload, stream, seq), payload),
            )
            kept_bytes = 0
            query = "SELECT seq, span_bytes FROM snapshots WHERE stream = ? ORDER BY seq DESC"
            for oldest, span in self._db.execute(query, (stream,)).fetchall():
                if kept_bytes >= self._keep_bytes:
                    self._db.execute("DELETE FROM batches WHERE stream = ? AND first_seq <= ?", (stream, oldest))
                    self._db.execute("DELETE FROM snapshots WHERE stream = ? AND seq < ?", (stream, oldest))
                    self._db.execute("UPDATE streams SET forgotten = ? WHERE stream = ?", (oldest, stream))
                    break
                kept_bytes += span

    def streams(self) -> list[str]:
        return self._column("SELECT stream FROM streams ORDER BY 1")

    def forgotten(self, stream: str) -> int:
        return sum(self._column("SELECT forgotten FROM streams WHERE stream = ?", stream))

    def end(self, stream: str) -> int:
        """Its last record."""
        query = "SELECT first_seq + count - 1 FROM batches WHERE stream = ? ORDER BY first_seq DESC LIMIT 1"
        return sum(self._column(query, stream)) or self.forgotten(stream)

    def batches(self, stream: str, after: int = 0, topics: Collection[bytes] | None = None) -> Iterator[Batch]:
        wanted, end = [b""] if topics is None or len(topics) > _MAX_TOPICS else topics, self.end(stream)
        query = f"""
            SELECT first_seq, count, CAST(payload AS BLOB), CAST(topics AS BLOB), checksum FROM batches
            WHERE stream = ? AND first_seq > ? AND first_seq <= ?
            AND (topics = x'' {"OR instr(topics, ?) " * len(wanted)}) ORDER BY first_seq
        """
        while True:
            page, error = self._page(query, stream, after, end, *wanted)
            yield from page
            if error is not None:
                raise error
            if not page:
                return
            after = page[-1].first_seq

    def snapshots(self, stream: str) -> list[int]:
        return self._column("SELECT seq FROM snapshots WHERE stream = ? ORDER BY seq", stream)

    def snapshot(self, stream: str, seq: int) -> bytes:
        query = "SELECT checksum, CAST(payload AS BLOB) FROM snapshots WHERE stream = ? AND seq = ?"
        with self._explained("read"):
            rows = self._db.execute(query, (stream, seq)).fetchall()
        where = f"{self.name}: the snapshot of {stream} at record {seq}"
        if not rows:
            raise LogError(f"{where} was dropped by its writer meanwhile; try again")
        if rows[0][0] != checksum_of(rows[0][1], stream, seq):
            raise DamagedLogError(f"{where} does not match its checksum")
        return rows[0][1]

    def close(self) -> None:
        self._db.close()
        if self._claim is not None:
            self._claim.release()

    def _column(self, query: str, *values: object) -> list[Any]:
        with self._explained("read"):
            return [row[0] for row in self._db.execute(query, values)]

    def _page(self, query: str, stream: str, after: int, *values: object) -> tuple[list[Batch], LogError | None]:
        """The next batches, and the damage that ended them early."""
        page, room_bytes = list[Batch](), _PAGE_BYTES
        try:
            with self._explained("read"), closing(self._db.execute(query, (stream, after, *values))) as rows:
                for *columns, checksum in rows:
                    if (batch := Batch(stream, *columns)).checksum() != checksum:
                        raise DamagedLogError(
                            f"{self.name}: the batch of {stream} that starts at record {batch.first_seq}"
                            " does not match its checksum"
                        )
                    page.append(batch)
                    if (room_bytes := room_bytes - batch.stored_bytes) < 0:
                        break
        except LogError as error:
            last = page[-1].last_seq if page else after
            return page, error if "checksum" in str(error) else type(error)(f"{error}, after record {last} of {stream}")
        return page, None

    def _create_if_empty(self) -> None:
        with self._transaction():
            if self._db.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
                for table in _SCHEMA:
                    self._db.execute(table)
                self._db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _check_format(self) -> None:
        if self._db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise LogError(f"{self.name}: not a kvratchet log")
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT_VERSION:
            raise LogError(f"{self.name}: log format {version} is newer than this kvratchet; upgrade it")

    @contextmanager
    def _transaction(self) -> Generator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    @contextmanager
    def _explained(self, verb: str) -> Generator[None]:
        try:
            yield
        except sqlite3.Error as error:
            damaged = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_CORRUPT
            kind = DamagedLogError if damaged else LogError
            raise kind(f"{self.name}: cannot {verb} the log: {error}") from None
