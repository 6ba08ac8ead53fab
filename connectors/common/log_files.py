"""Gives each of an engine's processes a log file of its own, and removes old ones that no engine will open again.

SQLite's WAL needs all of a file's writers on one host, and an engine's folder is often shared between hosts. Beside
each log is a hidden owner file, which names the process that writes the log and is locked while that process runs.
"""

import fcntl
import glob
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from ...events import LogError

_ENDED_LOGS_KEPT = 8
"""The limit applies to closed and killed logs separately, so that clean restarts never displace a crash."""
_LONG_RUN_S = 60.0
_LOCK_TRIES, _LOCK_PAUSE_S = 20, 0.05
"""Locking is retried because a process that looks for old logs holds each lock for a moment."""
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
        by_name = Path(f"{owner.name}{rank}.db") if path is None else _with_infix(path, f".{owner.name}{rank}")
        self.path = by_name if path is None else _with_infix(path, replica + rank)
        try:
            self._descriptor = _lock_with_retries(self.path)
            if self._descriptor is None and not ((holder := _owner_of(self.path)) and holder.name == owner.name):
                self.path, self._descriptor = by_name, _lock_with_retries(by_name)  # Two engines were given one path.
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
        """Let other processes use the path."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def is_url(log: str) -> bool:
    """Return whether `log` is a database URL. A mistyped URL counts too: its password must not become a file name."""
    return _URL.search(log) is not None


def _with_infix(path: str, infix: str) -> Path:
    """Return the path with `infix` inserted before its extension."""
    stem, extension = os.path.splitext(path)
    return Path(f"{stem}{infix}{extension}")


def _owner_file(log: Path) -> Path:
    log = Path(os.path.realpath(log))
    return log.with_name(f".{log.name}.owner")


def _owner_of(log: Path) -> Owner | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(_owner_file(log).read_bytes(), type=Owner)
    return None


def _lock_with_retries(log: Path) -> int | None:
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


class _Run(msgspec.Struct, frozen=True, order=True):
    """The log of an engine that has ended. Runs sort by their last write."""

    written_at: float
    started_at: float
    log: Path
    was_killed: bool


def _remove_old_logs(folder: Path, ours: Owner) -> None:
    """Remove old logs that engines without a name wrote from our replica and rank."""
    runs = sorted(_ended_runs(folder, ours))
    closed, killed = [run for run in runs if not run.was_killed], [run for run in runs if run.was_killed]
    for run in {*closed[:-_ENDED_LOGS_KEPT], *killed[:-_ENDED_LOGS_KEPT]} - _first_crashes(killed):
        with suppress(OSError):  # Another user's log is not ours to remove.
            if (descriptor := _lock(run.log)) is not None:
                try:
                    _remove(run.log)
                finally:
                    os.close(descriptor)


def _ended_runs(folder: Path, ours: Owner) -> Iterator[_Run]:
    """Yield the logs that unnamed engines wrote from our replica and rank, and that no process has locked."""
    for file in folder.glob(".*.owner"):
        log = file.with_name(file.name[1:].removesuffix(".owner"))
        owner = _owner_of(log)
        if owner and not owner.is_named and (owner.replica, owner.rank) == (ours.replica, ours.rank):
            with suppress(OSError):
                started_at = file.stat().st_mtime
                if (descriptor := _lock(log)) is not None:
                    os.close(descriptor)
                    yield _Run(_last_write(log) or started_at, started_at, log, bool(_node_locks(log)))


def _last_write(log: Path) -> float | None:
    """Return when the log or its WAL was last written. An empty WAL does not count, since a reader may leave one."""
    files = [file.stat() for file in (log, Path(f"{log}-wal")) if file.exists()]
    return max((file.st_mtime for file in files if file.st_size), default=None)


def _first_crashes(killed: list[_Run]) -> set[_Run]:
    """Return the runs that may have begun a crash loop: the oldest, and those far longer than every later one."""
    first, longest_s = set(killed[:1]), _LONG_RUN_S / 2
    for run in reversed(killed):
        if (seconds := run.written_at - run.started_at) > 2 * longest_s:
            first.add(run)
        longest_s = max(longest_s, seconds)
    return first


def _node_locks(log: Path) -> list[Path]:
    """Return the lock files beside a log. A node leaves its lock file behind only if it is killed."""
    return list(log.parent.glob(f"{glob.escape(log.name)}-*.lock"))


def _remove(log: Path) -> None:
    for file in (log, Path(f"{log}-wal"), Path(f"{log}-shm"), *_node_locks(log), _owner_file(log)):
        file.unlink(missing_ok=True)
