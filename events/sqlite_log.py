"""A log in one SQLite file, in WAL mode."""

import math
import os
import sqlite3
from collections.abc import Collection, Generator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from .claim import StreamClaim, lock_file
from .log import Batch, DamagedLogError, LogError, Mode
from .private_files import create_file, restrict_if_public
from .sql_log import FORMAT_VERSION, Row, SqlLog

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
_IDLE_WAL_BYTES = 8 * 2**20


class SqliteLog(SqlLog):
    """In `"durable"` mode, `append` returns only after a sync."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        mode: Mode,
        *,
        claim: str | None = None,
        keep_bytes: float = math.inf,
    ) -> None:
        """`claim` names a stream that nobody else may claim until this is closed or its process ends."""
        super().__init__(os.fspath(path), keep_bytes)
        self._named: set[str] = set()
        self._claim: StreamClaim | None = None
        if mode == "read" and not os.path.isfile(path):
            raise LogError(f"{self.name}: no such file")
        uri = f"{Path(path).absolute().as_uri()}?mode={'ro' if mode == 'read' else 'rw'}"
        real = Path(os.path.realpath(path))
        if mode == "read" and not (os.access(real.parent, os.W_OK) or os.path.exists(f"{real}-wal")):
            uri += "&immutable=1"  # even to read, SQLite would make files beside it
        with self._explained("open"):
            if mode != "read":
                create_file(str(real))  # SQLite gives the files beside it the same mode.
            self._db = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
        try:
            with self._explained("open"):
                if mode != "read":
                    self._create_if_empty()
                self._check_format()
                if mode != "read":
                    for suffix in ("", "-wal", "-shm"):
                        restrict_if_public(f"{real}{suffix}")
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
        with self._writing((first := batches[0]).stream):
            if first.stream not in self._named:
                self._db.execute("INSERT OR IGNORE INTO streams VALUES (?, ?)", (first.stream, first.first_seq - 1))
            try:
                self._db.executemany("INSERT INTO batches VALUES (?, ?, ?, ?, ?, ?)", rows)
            except sqlite3.IntegrityError:
                raise LogError(self._second_writer(first.stream)) from None
        self._named.add(first.stream)

    def is_written(self, stream: str) -> bool:
        return os.path.exists(lock_file(self.name, stream))

    def erase(self) -> None:
        self._db.close()
        for suffix in ("", "-wal", "-shm"):
            with suppress(FileNotFoundError):
                os.remove(self.name + suffix)

    def close(self) -> None:
        self._db.close()
        if self._claim is not None:
            self._claim.release()

    def _rows(self, query: str, *values: object) -> list[Row]:
        return self._db.execute(query, values).fetchall()

    def _batch_rows(self, stream: str, after: int, end: int, topics: Collection[bytes]) -> Generator[Row]:
        query = f"""
            SELECT first_seq, count, {self._as_bytes("payload")}, {self._as_bytes("topics")}, checksum FROM batches
            WHERE stream = ? AND first_seq > ? AND first_seq <= ?
            AND ({"topics = x''" if topics else "TRUE"} {"OR instr(topics, ?) " * len(topics)}) ORDER BY first_seq
        """
        with closing(self._db.execute(query, (stream, after, end, *topics))) as rows:
            yield from rows

    def _as_bytes(self, column: str) -> str:
        return f"CAST({column} AS BLOB)"  # damage can leave any type in any column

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
        self._check_version(self._db.execute("PRAGMA user_version").fetchone()[0])

    @contextmanager
    def _writing(self, stream: str) -> Generator[None]:
        with self._explained("write"), self._transaction():
            yield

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
        except OSError as error:
            raise LogError(f"{self.name}: cannot {verb} the log: {error.strerror}") from None
