"""The SQLite log of a running node, which makes sure that a restart will find the node's records."""

import logging
import math
import os
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, contextmanager

from .file_lock import StreamLock
from .private_files import copy_permissions, create_file, create_folder
from .sqlite_files import COMPANION_SUFFIXES, OpenFiles, remove_files
from .sqlite_log import SqliteLog
from .store import LogError, Mode, RecordBatch

_RESTORING = "(restoring)"
"""Used in place of a stream name in the names of the restore's lock and copy. It is not a valid node name."""
_CHECKPOINT_S = 5.0
"""How long after its commit another node may still be copying the WAL into the main file."""

_logger = logging.getLogger("kvratchet")


class LockedLog(SqliteLog):
    """A SQLite log that writes one stream, and locks that stream until the log is closed or the process ends.

    `append` returns only once the batches are in the files that the path leads to. If those files were removed or
    replaced, it first *restores* the log: it writes the log to the path again, from the files that it still has open.
    The exception is a log that is not durable and whose folder is gone when its node closes.
    """

    def __init__(self, path: str | os.PathLike[str], mode: Mode, stream: str, keep_bytes: float = math.inf) -> None:
        super().__init__(path, mode, keep_bytes=keep_bytes)
        self._stream = stream
        self._mode: Mode = mode
        self._unconfirmed_seq: int | None = None
        """The `first_seq` of an append that was committed but then raised. Its retry must not insert it again."""
        self._has_paused = self._is_closing = False
        self._other_commit_at = -math.inf
        self._status: os.stat_result | None = None
        """The main file as last seen. A restore needs its mode and group after the file is gone."""
        try:
            with self._as_log_errors("open"):
                self._remember_files()
                self._last_seq = self.end(stream)
            self._stream_lock = StreamLock(path, stream)
        except LogError:
            super().close()
            raise

    def append(self, batches: Sequence[RecordBatch]) -> None:
        if batches[0].first_seq != self._unconfirmed_seq:
            super().append(batches)
            self._unconfirmed_seq, self._last_seq = batches[0].first_seq, batches[-1].last_seq
        if not self._should_stay_removed():
            self._ensure_files_in_place(may_pause=self._mode == "durable")
        self._unconfirmed_seq = None

    def expect_close(self) -> None:
        """Note that the node is closing, so that any further appends are its last."""
        self._is_closing = True

    def close(self) -> None:
        if not self._stream_lock.is_held():
            return super().close()
        self.expect_close()
        try:
            if self._should_stay_removed():
                _logger.warning("%s: its folder is gone, so the records of %s are not kept", self.name, self._stream)
            else:
                self._check_not_overwritten()
                self._ensure_files_in_place(may_pause=False)
        except LogError as error:
            _logger.error("%s", error)
        finally:
            super().close()
            self._stream_lock.release()

    @contextmanager
    def _write_transaction(self, stream: str) -> Generator[None]:
        self._check_not_overwritten()
        with super()._write_transaction(stream):
            self._poll_other_commits()
            yield
        self._stamp = self._main_stamp() or self._stamp

    def _should_stay_removed(self) -> bool:
        """Return whether the log's folder is gone and should not be recreated.

        A temporary folder is often removed before its node is closed at exit.
        """
        may_discard = self._is_closing and self._mode != "durable"
        return may_discard and not os.path.isdir(os.path.dirname(os.path.realpath(self._path)))

    def _poll_other_commits(self) -> bool:
        """Return whether another connection has committed since the last call, and note the time if so."""
        before, self._data_version = self._data_version, self._column("PRAGMA data_version")
        if self._data_version != before:
            self._other_commit_at = time.monotonic()
        return self._data_version != before

    def _may_be_checkpointed(self) -> bool:
        """Return whether another node may be changing the main file because of a commit that we have already seen."""
        if time.monotonic() > self._other_commit_at + _CHECKPOINT_S:
            return False
        others = [stream for stream in self.streams() if stream != self._stream]
        return self.stopped_streams(others) != others

    def _check_not_overwritten(self) -> None:
        """Raise `LogError` if something other than SQLite, such as `cp`, has written over the main file."""
        if (stamp := self._main_stamp()) is None or stamp == self._stamp:
            return
        # Other nodes change the file too, and the integrity check is too slow to run after each of their writes.
        is_explained = stamp[0] >= self._stamp[0] and (self._poll_other_commits() or self._may_be_checkpointed())
        if not is_explained and not (stamp[0] and self._is_intact()):
            raise LogError(self._unrecoverable_message(f"{self._path} was overwritten"))
        self._stamp = stamp

    def _main_stamp(self) -> tuple[int, int] | None:
        """Return the main file's size and modification time, or None if the path no longer leads to that file."""
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        if (status.st_dev, status.st_ino) != self._db.main_identity:
            return None
        self._status = status
        return status.st_size, status.st_mtime_ns

    def _is_intact(self) -> bool:
        """Return whether a new connection finds a sound file in which our stream ends at our last record."""
        try:
            with closing(SqliteLog(self._path, "read")) as at_path:
                return at_path.passes_integrity_check() and at_path.end(self._stream) == self._last_seq
        except LogError:
            return False

    def _remember_files(self) -> None:
        """Record the current state of the files, against which later changes are detected."""
        self._data_version = self._column("PRAGMA data_version")  # As a read, it also creates the WAL.
        self._files = OpenFiles(self._path, self._db.main_identity)
        self._stamp = self._main_stamp() or (0, 0)

    def _ensure_files_in_place(self, *, may_pause: bool) -> None:
        """Check that the path still leads to the open files, and restore the log if it does not.

        Args:
            may_pause: Whether to raise on first noticing a change, and so leave the restore to the caller's retry.

        Raises:
            LogError: A restart would not find our records, for now or for good.
        """
        with self._as_log_errors("write"):
            if (change := self._files.describe_change()) is None:
                self._stream_lock.relock_if_removed()
            elif self._files.has_conflicting_wal():
                raise LogError(self._unrecoverable_message(f"{change}, and another node has written to the log since"))
            elif may_pause and not self._has_paused:
                # Wait once before restoring: an `rm` that is still running would delete the new files too.
                self._has_paused = True
                self._db.empty_wal()
                raise LogError(f"{self.name}: cannot write the log: {change}")
            else:
                try:
                    with self._as_log_errors("restore"):
                        is_restored = self._restore()
                except LogError as error:
                    raise LogError(self._unrecoverable_message(f"{change} ({error})")) from None
                if not is_restored:
                    raise LogError(f"{self.name}: cannot write the log: {change}, and another node is restoring it")
                _logger.warning("%s: %s, so %s has written its log there again", self.name, change, self._stream)
        self._has_paused = False

    def _restore(self) -> bool:
        """Write the log to its path again, and switch to that file. Return False if another node is restoring it."""
        real = os.path.realpath(self._path)
        self._db.empty_wal()  # If the main file was only moved, this leaves every record in it.
        create_folder(os.path.dirname(real))
        self._stream_lock.relock_if_removed()
        with ExitStack() as stack:
            try:
                stack.callback(StreamLock(real, _RESTORING).release)
            except LogError:
                return False
            if self._files.main_is_in_place() or not os.path.exists(real):
                self._install_copy(real)
            else:
                self._files.remove_companions()
            at_path = stack.enter_context(closing(SqliteLog(self._path, self._mode)))
            self._copy_missing_records(at_path)
            self._db = at_path.exchange_connection(self._db)
            self._remember_files()
        return True

    def _install_copy(self, real: str) -> None:
        """Put a full copy of the log at the path. The copy is a new file, so nodes that share the old one notice."""
        copy = f"{real}-{_RESTORING}"
        try:
            remove_files(copy, "", "-journal", *COMPANION_SUFFIXES)
            create_file(copy)
            self._db.copy_to(copy)
            if self._status is not None:
                copy_permissions(self._status, copy)
            remove_files(real, *COMPANION_SUFFIXES)
            os.replace(copy, real)
        finally:
            remove_files(copy, "")

    def _copy_missing_records(self, at_path: SqliteLog) -> None:
        """Add the records that the file at the path lacks. What it has of our stream must be a prefix of ours."""
        stream, end = self._stream, at_path.end(self._stream)
        is_same_so_far = at_path.batch_checksum_at(stream, end) == self.batch_checksum_at(stream, end)
        if end and not (is_same_so_far and self.truncated_through(stream) <= end <= self._last_seq):
            raise LogError(f"the file there has other records of {stream}")
        at_path.import_stream(self._db, stream, end, self.truncated_through(stream))

    def _unrecoverable_message(self, why: str) -> str:
        return (
            f"{self.name}: cannot write the log: {why}. A restart would not find the records of {self._stream};"
            " to keep its state, call dump_log with a new path, and start it from there"
        )
