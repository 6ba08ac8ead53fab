"""A log in one SQLite file: WAL mode, one checksummed row per batch."""

import os
import sqlite3
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from .claim import StreamClaim
from .log import Batch, DamagedLogError, LogError

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"kvra")
_SCHEMA = """
    CREATE TABLE batches (
        stream    TEXT    NOT NULL,
        first_seq INTEGER NOT NULL,
        count     INTEGER NOT NULL,
        checksum  INTEGER NOT NULL,
        payload   BLOB    NOT NULL,
        PRIMARY KEY (stream, first_seq)
    )
"""


class SqliteLog:
    """One thread at a time may use it. In `"durable"` mode, `append` returns only after a sync."""

    def __init__(
        self, path: str | os.PathLike[str], mode: Literal["read", "write", "durable"], *, claim: str | None = None
    ) -> None:
        """`claim` names a stream that nobody else may claim until this is closed or its process ends."""
        self.name = os.fspath(path)
        self._claim: StreamClaim | None = None
        if mode == "read" and not os.path.isfile(path):
            raise LogError(f"{self.name}: no such file")
        uri = f"{Path(path).absolute().as_uri()}?mode={'ro' if mode == 'read' else 'rwc'}"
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
            if claim is not None:
                self._claim = StreamClaim(path, claim)
        except LogError:
            self._db.close()
            raise

    def append(self, batches: Sequence[Batch]) -> None:
        rows = [(b.stream, b.first_seq, b.count, b.checksum(), b.payload) for b in batches]
        with self._explained("write"), self._transaction():
            try:
                self._db.executemany("INSERT INTO batches VALUES (?, ?, ?, ?, ?)", rows)
            except sqlite3.IntegrityError:
                raise LogError(f"{self.name}: another node named {batches[0].stream} writes to it") from None

    def streams(self) -> list[str]:
        with self._explained("read"):
            return [row[0] for row in self._db.execute("SELECT DISTINCT stream FROM batches ORDER BY 1")]

    def batches(self, stream: str) -> Iterator[Batch]:
        query = """
            SELECT first_seq, count, checksum, CAST(payload AS BLOB)
            FROM batches WHERE stream = ? ORDER BY first_seq
        """
        with self._explained("read"):
            for first_seq, count, checksum, payload in self._db.execute(query, (stream,)):
                batch = Batch(stream, first_seq, count, payload)
                if batch.checksum() != checksum:
                    raise DamagedLogError(
                        f"{self.name}: the batch of {stream} that starts at record {first_seq}"
                        " does not match its checksum"
                    )
                yield batch

    def close(self) -> None:
        self._db.close()
        if self._claim is not None:
            self._claim.release()

    def _create_if_empty(self) -> None:
        with self._transaction():
            if self._db.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
                self._db.execute(_SCHEMA)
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
