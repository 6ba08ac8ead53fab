"""The log file of a running node, which keeps the node's records where a restart will find them."""

import logging
import math
import os
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, contextmanager

from .file_lock import StreamLock
from .private_files import copy_rights, create_file, create_folder
from .sqlite_files import COMPANIONS, OpenFiles, remove_files
from .sqlite_log import SqliteLog
from .store import LogError, Mode, RecordBatch

_RESTORING = "(restoring)"
"""Used in place of a stream name in the names of the restore's lock and copy. It is not a valid node name."""
_CHECKPOINT_S = 5.0
"""How long after its commit another node may still be copying the WAL into the main file."""

_logger = logging.getLogger("kvratchet")


class LockedLog(SqliteLog):
    """Writes one stream, which nobody else may claim until this is closed or its process ends.

    `append` returns only once the batches are in the files that the path leads to. If those were removed or replaced,
    it first writes the log there again, from the files that it still has open. The exception is a log that is not
    durable and whose folder is gone when its node closes.
    """

    def __init__(self, path: str | os.PathLike[str], mode: Mode, stream: str, keep_bytes: float = math.inf) -> None:
        super().__init__(path, mode, keep_bytes=keep_bytes)
        self._stream = stream
        self._mode: Mode = mode
        self._unconfirmed: int | None = None
        """The first record of batches that were committed although `append` raised."""
        self._has_paused = self._is_closing = False
        self._other_commit_at = -math.inf
        self._status: os.stat_result | None = None
        """The main file as last seen. A restore needs its mode and group after the file is gone."""
        try:
            with self._explained("open"):
                self._note_files()
                self._last_seq = self.end(stream)
            self._claim = StreamLock(path, stream)
        except LogError:
            super().close()
            raise

    def append(self, batches: Sequence[RecordBatch]) -> None:
        if batches[0].first_seq != self._unconfirmed:
            super().append(batches)
            self._unconfirmed, self._last_seq = batches[0].first_seq, batches[-1].last_seq
        if not self._is_discarded():
            self._confirm(may_pause=self._mode == "durable")
        self._unconfirmed = None

    def expect_close(self) -> None:
        """Tells the log that any further appends are the last ones of a node that is closing."""
        self._is_closing = True

    def close(self) -> None:
        if not self._claim.is_held():
            return super().close()
        self.expect_close()
        try:
            if self._is_discarded():
                _logger.warning("%s: its folder is gone, so the records of %s are not kept", self.name, self._stream)
            else:
                self._check_not_overwritten()
                self._confirm(may_pause=False)
        except LogError as error:
            _logger.error("%s", error)
        finally:
            super().close()
            self._claim.release()

    @contextmanager
    def _writing(self, stream: str) -> Generator[None]:
        self._check_not_overwritten()
        with super()._writing(stream):
            self._note_other_writers()
            yield
        self._stamp = self._main_stamp() or self._stamp

    def _is_discarded(self) -> bool:
        """Whether to leave the log removed. A temporary folder often goes before its node is closed at exit."""
        may_discard = self._is_closing and self._mode != "durable"
        return may_discard and not os.path.isdir(os.path.dirname(os.path.realpath(self._path)))

    def _note_other_writers(self) -> bool:
        """Returns whether another connection has committed since the last call."""
        before, self._data_version = self._data_version, self._column("PRAGMA data_version")
        if self._data_version != before:
            self._other_commit_at = time.monotonic()
        return self._data_version != before

    def _may_be_checkpointed(self) -> bool:
        """Whether another node may be changing the main file because of a commit that we have already seen."""
        if time.monotonic() > self._other_commit_at + _CHECKPOINT_S:
            return False
        others = [stream for stream in self.streams() if stream != self._stream]
        return self.stopped(others) != others

    def _check_not_overwritten(self) -> None:
        """Refuses a main file that something other than SQLite has written over, as `cp` does."""
        if (stamp := self._main_stamp()) is None or stamp == self._stamp:
            return
        # Other writers change the file too, and the full check is too slow to follow each of their changes.
        is_explained = stamp[0] >= self._stamp[0] and (self._note_other_writers() or self._may_be_checkpointed())
        if not is_explained and not (stamp[0] and self._is_whole()):
            raise LogError(self._lost(f"{self._path} was overwritten"))
        self._stamp = stamp

    def _main_stamp(self) -> tuple[int, int] | None:
        """The main file's size and time of change, or None if the path no longer leads to it."""
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        if (status.st_dev, status.st_ino) != self._main:
            return None
        self._status = status
        return status.st_size, status.st_mtime_ns

    def _is_whole(self) -> bool:
        try:
            with closing(SqliteLog(self._path, "read")) as found:
                is_sound = found._column("PRAGMA integrity_check(1)") == ["ok"]
                return is_sound and found.end(self._stream) == self._last_seq
        except LogError:
            return False

    def _note_files(self) -> None:
        self._data_version = self._column("PRAGMA data_version")  # As a read, it also creates the WAL.
        self._files = OpenFiles(self._path, self._main)
        self._stamp = self._main_stamp() or (0, 0)

    def _confirm(self, *, may_pause: bool) -> None:
        with self._explained("write"):
            if (trouble := self._files.trouble()) is None:
                self._claim.keep()
            elif self._files.has_rival_wal():
                raise LogError(self._lost(f"{trouble}, and another node has written to the log since"))
            elif may_pause and not self._has_paused:
                # Wait once before restoring: an `rm` that is still running would delete the new files too.
                self._has_paused = True
                self._db.empty_wal()
                raise LogError(f"{self.name}: cannot write the log: {trouble}")
            else:
                try:
                    with self._explained("restore"):
                        is_restored = self._restore()
                except LogError as error:
                    raise LogError(self._lost(f"{trouble} ({error})")) from None
                if not is_restored:
                    raise LogError(f"{self.name}: cannot write the log: {trouble}, and another node is restoring it")
                _logger.warning("%s: %s, so %s has written its log there again", self.name, trouble, self._stream)
        self._has_paused = False

    def _restore(self) -> bool:
        """Writes the log to its path again. Returns False if it is the turn of another node that shares the file."""
        real = os.path.realpath(self._path)
        self._db.empty_wal()  # A main file that was only moved then has every record.
        create_folder(os.path.dirname(real))
        self._claim.keep()
        with ExitStack() as stack:
            try:
                stack.callback(StreamLock(real, _RESTORING).release)
            except LogError:
                return False
            if self._files.main_is_in_place() or not os.path.exists(real):
                self._copy_to(real)
            else:
                self._files.remove_companions()
            found = stack.enter_context(closing(SqliteLog(self._path, self._mode)))
            self._complete(found)
            self._db, found._db = found._db, self._db
            self._main, self._wal = found._main, found._wal
            self._note_files()
        return True

    def _copy_to(self, real: str) -> None:
        """Puts a whole copy in place. It is a new file, so the nodes that share the old one notice and follow."""
        copy = f"{real}-{_RESTORING}"
        try:
            remove_files(copy, "", "-journal", *COMPANIONS)
            create_file(copy)
            self._db.copy_to(copy)
            if self._status is not None:
                copy_rights(self._status, copy)
            remove_files(real, *COMPANIONS)
            os.replace(copy, real)
        finally:
            remove_files(copy, "")

    def _complete(self, found: SqliteLog) -> None:
        """Copies our missing records to `found`. Its records of our stream must be a prefix of ours."""
        stream, end = self._stream, found.end(self._stream)
        query = "SELECT first_seq, checksum FROM batches WHERE stream = ? AND first_seq <= ? ORDER BY 1 DESC LIMIT 1"
        is_same_so_far = found._rows(query, stream, end) == self._rows(query, stream, end)
        if end and not (is_same_so_far and self.truncated_through(stream) <= end <= self._last_seq):
            raise LogError(f"the file there has other records of {stream}")
        with found._writing(stream):
            if not end:
                found._rows("INSERT OR REPLACE INTO streams VALUES (?, ?)", stream, self.truncated_through(stream))
            for table, seq, after in (("batches", "first_seq", end), ("snapshots", "seq", end - 1)):
                query = f"SELECT * FROM {table} WHERE stream = ? AND {seq} > ?"
                with closing(self._db.cursor(query, stream, after)) as rows:
                    for row in rows:
                        found._rows(f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", *row)

    def _lost(self, why: str) -> str:
        return (
            f"{self.name}: cannot write the log: {why}. A restart would not find the records of {self._stream};"
            " to keep its state, call dump_log with a new path, and start it from there"
        )
