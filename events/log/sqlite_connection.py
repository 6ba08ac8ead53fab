"""A connection to a SQLite file that waits its turn while other connections use the file."""

import os
import sqlite3
import time
from collections.abc import Generator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from .sql_log import Row
from .sqlite_files import identity_of

_STUCK_S = 5.0
"""How long a statement waits for a file to which nobody commits."""
_BUSY_S = 60.0
"""How long a statement waits in all, while other connections keep committing."""
_ATTEMPT_S = 0.02
"""SQLite's own busy timeout.

It is short because SQLite's pauses grow to 100 ms within one attempt, and a writer that tries so seldom rarely gets a
turn.
"""
_PAUSE_S = 0.001


class Connection:
    """A connection to the existing SQLite file at an absolute path. Statements retry while the file is locked."""

    def __init__(self, path: str, *, read_only: bool) -> None:
        self.main_identity = identity_of(path)
        """The device and inode of the main file. It is read before opening, so a replacement in between shows."""
        self.wal_path = f"{os.path.realpath(path)}-wal"
        uri = f"{Path(path).as_uri()}?mode={'ro' if read_only else 'rw'}"
        if read_only and not (os.access(os.path.dirname(self.wal_path), os.W_OK) or os.path.exists(self.wal_path)):
            uri += "&immutable=1"  # Otherwise SQLite would try to create files in the folder, even to read.
        self._db = sqlite3.connect(uri, uri=True, timeout=_ATTEMPT_S, isolation_level=None, check_same_thread=False)

    def rows(self, query: str, *values: object) -> list[Row]:
        return self.cursor(query, *values).fetchall()

    def cursor(self, query: str, *values: object) -> sqlite3.Cursor:
        """Run a statement, and repeat it while the file is locked.

        SQLite's own timeout is not enough. It does not apply where a read lock must become a write lock, as in the
        change to WAL mode.
        """
        began_at = changed_at = time.monotonic()
        version = None
        while True:
            try:
                return self._db.execute(query, values)
            except sqlite3.OperationalError as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY:
                    raise
                now = time.monotonic()
                with suppress(sqlite3.OperationalError):
                    if (newest := self._db.execute("PRAGMA data_version").fetchall()) != version:
                        version, changed_at = newest, now
                if now > min(changed_at + _STUCK_S, began_at + _BUSY_S):
                    raise
            time.sleep(_PAUSE_S)

    def insert_all(self, query: str, rows: list[Row]) -> None:
        """Run a statement once for each row. The caller must have begun a transaction."""
        self._db.executemany(query, rows)

    @contextmanager
    def transaction(self) -> Generator[None]:
        self.cursor("BEGIN IMMEDIATE")
        try:
            yield
            self.cursor("COMMIT")
        except BaseException:
            self._db.rollback()
            raise

    def empty_wal(self) -> bool:
        """Try to move all that the WAL holds into the main file, and return whether that worked."""
        try:
            return not self.rows("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]
        except sqlite3.Error:
            return False

    def copy_to(self, path: str) -> None:
        """Copy the whole database to another file. This works even if the open files have been removed."""
        with closing(sqlite3.connect(path)) as copy:
            self._db.backup(copy)

    def close(self) -> None:
        self._db.close()
