"""Gives each of an engine's processes a log file of its own, and removes old ones that no engine will open again.

SQLite's WAL needs all of a file's writers on one host, and an engine's folder is often shared between hosts. A hidden
owner file beside each log is locked while its process runs, and says who that is.
"""

import fcntl
import glob
import os
import re
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from ...events import LogError

_ENDED_LOGS_KEPT = 8
_LOCK_TRIES, _LOCK_PAUSE_S = 20, 0.05
"""A process that looks for old logs holds each lock for a moment."""
_URL = re.compile(r"://|password\s*=|^\s*\w+:", re.IGNORECASE)


class Owner(msgspec.Struct, frozen=True):
    """The process that writes a log.

    Attributes:
        name: Its engine's name.
        replica: Its engine's data-parallel index.
        is_named: The settings name the engine or its file. Otherwise each start has a new file.
    """

    name: str
    replica: int
    rank: int
    is_named: bool


class LogFile:
    """A log's path that no other process of a connector uses until `release`.

    Args:
        path: The `log` setting, or None for the default.
    Raises:
        LogError: The folder cannot be written, or an engine of this name is running in it.
    """

    def __init__(self, path: str | None, owner: Owner) -> None:
        rank, replica = f".rank{owner.rank}" * (owner.rank > 0), f".dp{owner.replica}" * (owner.replica > 0)
        by_name = Path(f"{owner.name}{rank}.db") if path is None else _marked(path, f".{owner.name}{rank}")
        self.path = by_name if path is None else _marked(path, replica + rank)
        try:
            self._descriptor = _lock_patiently(self.path)
            if self._descriptor is None and not ((holder := _owner_of(self.path)) and holder.name == owner.name):
                self.path, self._descriptor = by_name, _lock_patiently(by_name)  # Two engines were given one path.
            if self._descriptor is None:
                raise LogError(f"{self.path}: a running engine named {owner.name} already writes to it")
            # A file that the user named is never removed, whatever its engine is called.
            recorded = msgspec.structs.replace(owner, is_named=owner.is_named or self.path != by_name)
            os.ftruncate(self._descriptor, 0)
            os.write(self._descriptor, msgspec.json.encode(recorded))
        except OSError as error:
            raise LogError(f"{self.path}: cannot open the log: {error.strerror}") from None
        _remove_old_logs(self.path.parent, owner)

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def is_url(log: str) -> bool:
    """Return whether `log` names a database, or is a mistyped attempt at that, which may hold a password."""
    return _URL.search(log) is not None


def _marked(path: str, mark: str) -> Path:
    stem, extension = os.path.splitext(path)
    return Path(f"{stem}{mark}{extension}")


def _owner_file(log: Path) -> Path:
    log = Path(os.path.realpath(log))
    return log.with_name(f".{log.name}.owner")


def _owner_of(log: Path) -> Owner | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(_owner_file(log).read_bytes(), type=Owner)
    return None


def _lock_patiently(log: Path) -> int | None:
    for _ in range(_LOCK_TRIES):
        if (descriptor := _lock(log)) is not None:
            return descriptor
        time.sleep(_LOCK_PAUSE_S)
    return None


def _lock(log: Path) -> int | None:
    """Return the descriptor of the log's locked owner file, or None if another process has it."""
    descriptor = os.open(_owner_file(log), os.O_CREAT | os.O_RDWR, 0o666)
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(descriptor).st_nlink:  # Otherwise it was removed as we opened it.
            return descriptor
    os.close(descriptor)
    return None


def _remove_old_logs(folder: Path, ours: Owner) -> None:
    """Remove all but the newest ended logs that engines without a name wrote from our replica and rank."""
    started: dict[Path, int] = {}
    for file in folder.glob(".*.owner"):
        log = file.with_name(file.name[1:].removesuffix(".owner"))
        owner = _owner_of(log)
        if owner and not owner.is_named and (owner.replica, owner.rank) == (ours.replica, ours.rank):
            with suppress(OSError):
                started[log] = file.stat().st_mtime_ns
    ended = 0
    for log in sorted(started, key=started.__getitem__, reverse=True):
        with suppress(OSError):  # Another user's log is not ours to remove.
            if (descriptor := _lock(log)) is None:
                continue
            try:
                ended += 1
                if ended > _ENDED_LOGS_KEPT:
                    _remove(log)
            finally:
                os.close(descriptor)


def _remove(log: Path) -> None:
    locks = log.parent.glob(f"{glob.escape(log.name)}-*.lock")
    for file in (log, Path(f"{log}-wal"), Path(f"{log}-shm"), *locks, _owner_file(log)):
        file.unlink(missing_ok=True)
