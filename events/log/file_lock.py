"""Keeps a second writer away from a stream of a log file."""

import fcntl
import os
from contextlib import suppress

from .private_files import FILE_MODE, descriptors_lock
from .sqlite_files import identity_of
from .store import LogError

_claimed_here: dict[tuple[int, str], "StreamLock"] = {}
"""By process and lock file. A POSIX lock is not inherited by a fork, but neither does it bar its own process."""


def lock_file(log: str | os.PathLike[str], stream: str) -> str:
    """The path of a file that exists while that node runs, and after it was killed."""
    return f"{os.path.realpath(log)}-{stream}.lock"


def is_locked(path: str) -> bool:
    """Whether a running node holds this lock file. One that cannot be opened counts as held."""
    with descriptors_lock:
        if (os.getpid(), path) in _claimed_here:
            return True
        try:
            with open(path, "r+b") as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False


class StreamLock:
    """A lock on a file beside the log. One on the log itself would disturb SQLite's own."""

    def __init__(self, log: str | os.PathLike[str], stream: str) -> None:
        self._path = lock_file(log, stream)
        self._key = (os.getpid(), self._path)
        self._taken = f"{os.fspath(log)}: a running node named {stream} already writes to it"
        with descriptors_lock:
            if self._key in _claimed_here:
                raise LogError(self._taken)
            self._descriptor, self._identity = self._lock()
            _claimed_here[self._key] = self

    def is_held(self) -> bool:
        return _claimed_here.get(self._key) is self

    def keep(self) -> None:
        """Locks a new file if ours was removed. Raises `LogError` if another node has done so first."""
        if identity_of(self._path) != self._identity:
            old, (self._descriptor, self._identity) = self._descriptor, self._lock()
            os.close(old)

    def release(self) -> None:
        if self.is_held():
            with suppress(OSError):
                if identity_of(self._path) == self._identity:
                    os.remove(self._path)
            os.close(self._descriptor)
            del _claimed_here[self._key]

    def _lock(self) -> tuple[int, tuple[int, int]]:
        """Returns the locked file's descriptor and identity."""
        while True:
            try:
                descriptor = os.open(self._path, os.O_CREAT | os.O_WRONLY, FILE_MODE)
            except OSError as error:
                raise LogError(f"{self._path}: {error.strerror}") from None
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(descriptor)
                raise LogError(self._taken) from None
            # No links means that the previous holder removed the file after we opened it, so we try again.
            if (status := os.fstat(descriptor)).st_nlink:
                return descriptor, (status.st_dev, status.st_ino)
            os.close(descriptor)
