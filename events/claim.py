"""Keeps a second writer away from a stream of a log file."""

import fcntl
import os
from contextlib import suppress

from .log import LogError
from .private_files import FILE_MODE

_claimed_here: dict[tuple[int, str], "StreamClaim"] = {}
"""By process and lock file. A POSIX lock is not inherited by a fork, but neither does it bar its own process."""


def lock_file(log: str | os.PathLike[str], stream: str) -> str:
    """It is there while that node runs, and after it was killed."""
    return f"{os.path.realpath(log)}-{stream}.lock"


class StreamClaim:
    """A lock on a file beside the log. One on the log itself would disturb SQLite's own."""

    def __init__(self, log: str | os.PathLike[str], stream: str) -> None:
        self._path = lock_file(log, stream)
        self._key = (os.getpid(), self._path)
        taken = LogError(f"{os.fspath(log)}: a running node named {stream} already writes to it")
        if _claimed_here.setdefault(self._key, self) is not self:
            raise taken
        try:
            self._descriptor = self._lock()
        except OSError as error:
            del _claimed_here[self._key]
            raise (LogError(f"{self._path}: {error.strerror}") if error.filename else taken) from None

    def release(self) -> None:
        if _claimed_here.get(self._key) is self:
            with suppress(FileNotFoundError):
                os.remove(self._path)
            os.close(self._descriptor)
            del _claimed_here[self._key]

    def _lock(self) -> int:
        while True:
            descriptor = os.open(self._path, os.O_CREAT | os.O_WRONLY, FILE_MODE)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(descriptor)
                raise
            if os.fstat(descriptor).st_nlink:  # or else its last holder removed it as we opened it
                return descriptor
            os.close(descriptor)
