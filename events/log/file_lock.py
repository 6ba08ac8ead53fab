"""The lock files that keep a second writer away from a stream of a SQLite log."""

import fcntl
import os
from contextlib import suppress

from .private_files import FILE_MODE, descriptors_lock
from .sqlite_files import identity_of
from .store import LogError

_held_locks: dict[tuple[int, str], "StreamLock"] = {}
"""The locks of this process, by process id and path.

A POSIX lock does not exclude the process that holds it, so this table does. The process id is in the key because a
forked child inherits the table but not the locks.
"""


def lock_file(log: str | os.PathLike[str], stream: str) -> str:
    """Return the path of a stream's lock file, which exists while the node runs and remains if the node is killed."""
    return f"{os.path.realpath(log)}-{stream}.lock"


def is_locked(path: str) -> bool:
    """Return whether a running node holds this lock file. A file that exists but cannot be opened counts as held."""
    with descriptors_lock:
        if (os.getpid(), path) in _held_locks:
            return True
        try:
            with open(path, "r+b") as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False


class StreamLock:
    """An exclusive lock on one stream of a log file. Creating it raises `LogError` if the stream is already locked.

    It locks a separate file beside the log, because a lock on the log itself would disturb SQLite's own locks.
    """

    def __init__(self, log: str | os.PathLike[str], stream: str) -> None:
        self._path = lock_file(log, stream)
        self._key = (os.getpid(), self._path)
        self._in_use_message = f"{os.fspath(log)}: a running node named {stream} already writes to it"
        with descriptors_lock:
            if self._key in _held_locks:
                raise LogError(self._in_use_message)
            self._descriptor, self._identity = self._lock()
            _held_locks[self._key] = self

    def is_held(self) -> bool:
        return _held_locks.get(self._key) is self

    def relock_if_removed(self) -> None:
        """Lock a new file if ours was removed. Raise `LogError` if another node has locked one first."""
        if identity_of(self._path) != self._identity:
            old, (self._descriptor, self._identity) = self._descriptor, self._lock()
            os.close(old)

    def release(self) -> None:
        """Release the lock and remove its file, unless the path now leads to another node's file."""
        if self.is_held():
            with suppress(OSError):
                if identity_of(self._path) == self._identity:
                    os.remove(self._path)
            os.close(self._descriptor)
            del _held_locks[self._key]

    def _lock(self) -> tuple[int, tuple[int, int]]:
        """Create and lock the file, and return its descriptor and identity."""
        while True:
            try:
                descriptor = os.open(self._path, os.O_CREAT | os.O_WRONLY, FILE_MODE)
            except OSError as error:
                raise LogError(f"{self._path}: {error.strerror}") from None
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(descriptor)
                raise LogError(self._in_use_message) from None
            # A file without links was removed by its previous holder after we opened it, so we try again.
            if (status := os.fstat(descriptor)).st_nlink:
                return descriptor, (status.st_dev, status.st_ino)
            os.close(descriptor)
