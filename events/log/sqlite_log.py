"""A log in one SQLite file, in WAL mode."""

import logging
import math
import os
import sqlite3
from collections.abc import Collection, Generator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from .file_lock import is_locked, lock_file
from .private_files import create_file, restrict_if_public
from .sql_log import FOLLOWERS_TABLE, FORMAT_VERSION, Row, SqlLog
from .sqlite_connection import Connection
from .sqlite_files import COMPANION_SUFFIXES, remove_files
from .store import DamagedLogError, LogError, Mode, RecordBatch

_APPLICATION_ID = int.from_bytes(b"kvra")
_LOG_TABLES = {"streams", "batches", "snapshots"}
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
    FOLLOWERS_TABLE,
)
_IDLE_WAL_BYTES = 8 * 2**20
_WAL_RETRY_BYTES = 2**20

_logger = logging.getLogger("kvratchet")


class SqliteLog(SqlLog):
    """A `SqlLog` in one SQLite file, which several nodes on a host may share. Opening it to write creates it.

    In `"durable"` mode, `append` returns only after the data is synced to disk.
    """

    def __init__(self, path: str | os.PathLike[str], mode: Mode, *, keep_bytes: float = math.inf) -> None:
        super().__init__(os.fspath(path), keep_bytes)
        self._path = str(Path(path).absolute())
        if mode == "read" and not os.path.isfile(path):
            raise LogError(f"{self.name}: no such file")
        real = os.path.realpath(path)
        self._wal_limit_bytes = _IDLE_WAL_BYTES
        with self._as_log_errors("open"):
            if mode != "read":
                create_file(real)  # SQLite gives its -wal and -shm files the same permissions.
            self._db = Connection(self._path, read_only=mode == "read")
        try:
            with self._as_log_errors("open"):
                if mode != "read":
                    self._create_if_empty()
                version = self._check_format()
                if mode != "read":
                    if [suffix for suffix in ("", *COMPANION_SUFFIXES) if restrict_if_public(f"{real}{suffix}")]:
                        _logger.warning("%s was open to all users, so its mode has been restricted", self.name)
                    self._rows("PRAGMA journal_mode = WAL")
                    self._rows(f"PRAGMA synchronous = {'FULL' if mode == 'durable' else 'NORMAL'}")
                    self._rows(f"PRAGMA journal_size_limit = {_IDLE_WAL_BYTES}")
                    if version < FORMAT_VERSION:
                        self._migrate()
        except LogError:
            self._db.close()
            raise

    def append(self, batches: Sequence[RecordBatch]) -> None:
        rows = [(b.stream, b.first_seq, b.count, b.checksum(), b.topics, b.payload) for b in batches]
        with self._write_transaction((first := batches[0]).stream):
            if first.stream not in self._listed_streams:
                self._rows("INSERT OR IGNORE INTO streams VALUES (?, ?)", first.stream, first.first_seq - 1)
            try:
                self._db.insert_all("INSERT INTO batches VALUES (?, ?, ?, ?, ?, ?)", rows)
            except sqlite3.IntegrityError:
                raise LogError(self._second_writer_message(first.stream)) from None
        self._listed_streams.add(first.stream)

    def add_stream(self, stream: str, truncated_through: int = 0) -> None:
        with self._write_transaction(stream):
            self._rows("INSERT OR IGNORE INTO streams VALUES (?, ?)", stream, truncated_through)

    def has_writer(self, stream: str) -> bool:
        return os.path.exists(lock_file(self._path, stream))

    def stopped_streams(self, streams: list[str]) -> list[str]:
        return [stream for stream in streams if not is_locked(lock_file(self._path, stream))]

    def drop(self, stream: str) -> None:
        with self._as_log_errors("write"):
            remove_files(lock_file(self._path, stream), "")
        super().drop(stream)

    def erase(self) -> None:
        self._db.close()
        remove_files(self._path, "", *COMPANION_SUFFIXES)

    def close(self) -> None:
        self._db.close()

    def passes_integrity_check(self) -> bool:
        """Return whether SQLite finds the file's structure sound. This reads the whole file."""
        return self._column("PRAGMA integrity_check(1)") == ["ok"]

    def batch_checksum_at(self, stream: str, seq: int) -> list[Row]:
        """Return one row with the `first_seq` and checksum of the last batch that starts by `seq`, or no row."""
        query = "SELECT first_seq, checksum FROM batches WHERE stream = ? AND first_seq <= ? ORDER BY 1 DESC LIMIT 1"
        return self._rows(query, stream, seq)

    def import_stream(self, source: Connection, stream: str, after: int, truncated_through: int) -> None:
        """Copy the rest of a stream from another file, in one transaction.

        Args:
            after: The last record that this file already has, or 0.
            truncated_through: The last record that retention has dropped from `source`.
        """
        with self._write_transaction(stream):
            if not after:
                self._rows("INSERT OR REPLACE INTO streams VALUES (?, ?)", stream, truncated_through)
            parts = ("batches", "first_seq", after), ("snapshots", "seq", after - 1), ("followers", "seq", -1)
            for table, column, floor in parts:
                query = f"SELECT * FROM {table} WHERE stream = ? AND {column} > ?"
                with closing(source.cursor(query, stream, floor)) as rows:
                    for row in rows:
                        self._rows(f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", *row)

    def exchange_connection(self, replacement: Connection) -> Connection:
        """Hand this log's connection to the caller, and take over `replacement`, which `close` will then close."""
        connection, self._db = self._db, replacement
        return connection

    def _rows(self, query: str, *values: object) -> list[Row]:
        return self._db.rows(query, *values)

    def _batch_rows(self, stream: str, after: int, end: int, topics: Collection[bytes]) -> Generator[Row]:
        query = f"""
            SELECT first_seq, count, {self._as_bytes("payload")}, {self._as_bytes("topics")}, checksum FROM batches
            WHERE stream = ? AND first_seq > ? AND first_seq <= ?
            AND ({"topics = x''" if topics else "TRUE"} {"OR instr(topics, ?) " * len(topics)}) ORDER BY first_seq
        """
        with closing(self._db.cursor(query, stream, after, end, *topics)) as rows:
            yield from rows

    def _as_bytes(self, column: str) -> str:
        return f"CAST({column} AS BLOB)"  # Damage can leave a value of any type in any column.

    def _create_if_empty(self) -> None:
        if self._rows("SELECT 1 FROM sqlite_master"):  # Opening an existing log need not wait for its writers.
            return
        with self._db.transaction():
            if not self._rows("SELECT 1 FROM sqlite_master"):
                # A leftover `-shm` indexes the WAL of a removed database, so the new one must not use it.
                remove_files(os.path.realpath(self._path), "-shm")
                for table in _SCHEMA:
                    self._rows(table)
                self._rows(f"PRAGMA application_id = {_APPLICATION_ID}")
                self._rows(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _check_format(self) -> int:
        """Return the format's version, or raise `LogError` if this release cannot read the file."""
        if self._rows("PRAGMA application_id")[0][0] != _APPLICATION_ID:
            raise LogError(f"{self.name}: not a kvratchet log")
        return self._check_version(self._rows("PRAGMA user_version")[0][0])

    def _migrate(self) -> None:
        """Bring a log of format 1 up to date, unless another node does so first."""
        with self._db.transaction():
            if self._check_format() < FORMAT_VERSION:
                self._rows(FOLLOWERS_TABLE)
                self._rows(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _limit_wal(self) -> None:
        """Empty a large WAL. SQLite does so only in a pause between writes, and busy writers leave none."""
        with suppress(OSError):
            if (size := os.path.getsize(self._db.wal_path)) <= _IDLE_WAL_BYTES:
                self._wal_limit_bytes = _IDLE_WAL_BYTES
            elif size > self._wal_limit_bytes and not self._db.empty_wal():
                self._wal_limit_bytes = size + _WAL_RETRY_BYTES

    @contextmanager
    def _write_transaction(self, stream: str) -> Generator[None]:
        with self._as_log_errors("write"), self._db.transaction():
            yield
        self._limit_wal()

    @contextmanager
    def _as_log_errors(self, verb: str) -> Generator[None]:
        try:
            yield
        except sqlite3.Error as error:
            damaged = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_CORRUPT
            kind = DamagedLogError if damaged else LogError
            raise kind(f"{self.name}: cannot {verb} the log: {error}") from None
        except OSError as error:
            raise LogError(f"{self.name}: cannot {verb} the log: {error.strerror}") from None


def is_of_another_program(file: str) -> bool:
    """Return whether a file is a healthy SQLite database that has neither the mark nor the tables of a log."""
    try:
        with closing(Connection(os.path.abspath(file), read_only=True)) as db:
            return (
                db.rows("PRAGMA application_id") != [(_APPLICATION_ID,)]
                and not _LOG_TABLES.issubset(name for (name,) in db.rows("SELECT name FROM sqlite_master"))
                and db.rows("PRAGMA quick_check(1)") == [("ok",)]
            )
    except (sqlite3.Error, OSError):
        return False  # It may be a damaged log. Opening it as one reports what is wrong.
