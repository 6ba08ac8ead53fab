"""Names the files in `KVRATCHET_LOG_DIR`, where each start of a node leaves a log, and removes old ones."""

import logging
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass

from .file_lock import is_locked
from .reading import last_writer
from .sqlite_files import COMPANION_SUFFIXES, remove_files
from .sqlite_log import SqliteLog
from .store import DamagedLogError, LogError

# The limits apply separately to closed and to killed nodes, so clean restarts never displace the log of a crash.
_RECENT_LOGS_PER_NAME = 5
_MAX_LOGS = 200
_MAX_BYTES = 10 * 10**9
_LONG_RUN_S = 60.0

_FILE_NAME = re.compile(r"([\w.-]+)-(\d{16})\.db")

_logger = logging.getLogger("kvratchet")


@dataclass(frozen=True, order=True)
class _Run:
    """The log of one start of a node that no longer runs."""

    incarnation: int
    name: str
    path: str
    locks: tuple[str, ...]
    """The lock files that the node left behind. It has some only if it was killed."""
    size_bytes: int
    seconds: float
    """How long the node ran."""


def log_file_name(stream: str, incarnation: int) -> str:
    """Return the name of the log file for one start of a node."""
    return f"{stream.replace(':', '.')}-{incarnation}.db"


def remove_old_logs(folder: str) -> None:
    """Remove the logs of earlier starts that exceed the limits. A failure is only logged, so it stops no node."""
    try:
        real = os.path.realpath(folder)
        surplus = _runs_to_remove(sorted(_ended_runs(real)))
        locks = _lock_files(real, os.listdir(real))  # A node that was starting may have taken its lock by now.
        for run in surplus:
            if not any(map(is_locked, locks[os.path.basename(run.path)])) and _is_auto_created(run):
                remove_files(run.path, "-journal", *COMPANION_SUFFIXES)
                for path in (*run.locks, run.path):  # The log goes last, so that a later start can finish the job.
                    remove_files(path, "")
    except OSError as error:
        _logger.warning("cannot remove old logs from %s: %s", folder, error)


def _lock_files(folder: str, names: list[str]) -> defaultdict[str, list[str]]:
    """Return the paths of the lock files among these names, by the file name of their log."""
    locks = defaultdict[str, list[str]](list)
    for name in names:
        if name.endswith(".lock") and (match := _FILE_NAME.match(name)):
            locks[match[0]].append(os.path.join(folder, name))
    return locks


def _ended_runs(folder: str) -> Iterator[_Run]:
    """Yield the folder's logs that belong to this user and whose nodes no longer run."""
    locks = _lock_files(folder, names := os.listdir(folder))
    for match in filter(None, map(_FILE_NAME.fullmatch, names)):
        path, incarnation = os.path.join(folder, match[0]), int(match[2])
        with suppress(FileNotFoundError):  # Another node is removing it.
            files = [
                os.lstat(path),
                *(os.lstat(path + end) for end in COMPANION_SUFFIXES if os.path.lexists(path + end)),
            ]
            is_ours = stat.S_ISREG(files[0].st_mode) and files[0].st_uid == os.geteuid()
            if is_ours and not any(map(is_locked, locks[match[0]])):
                # The -shm file and an empty WAL are left out, since a mere reader changes their times.
                ended_at = max(file.st_mtime for file in files[:2] if file.st_size or file is files[0])
                size_bytes = sum(file.st_size for file in files)
                left = tuple(filter(os.path.exists, locks[match[0]]))  # The node may have closed since the listing.
                yield _Run(incarnation, match[1], path, left, size_bytes, ended_at - incarnation / 1e6)


def _runs_to_remove(runs: list[_Run]) -> set[_Run]:
    """Return the runs that exceed the limits. `runs` must be in the order of their starts."""
    by_name = defaultdict[str, list[_Run]](list)
    for run in runs:
        by_name[run.name].append(run)
    surplus = set(runs)
    for were_killed in (False, True):
        if same_kind := [run for run in runs if bool(run.locks) == were_killed]:
            chosen = [_worth_keeping(history, were_killed) for history in by_name.values()]
            notable = sorted((run for first, _ in chosen for run in first), reverse=True)
            recent = sorted((run for _, second in chosen for run in second), reverse=True)
            # Keep the oldest kill too, since a crash loop may use a new name at each start.
            surplus -= _within_limits([same_kind[-1], *same_kind[:were_killed], *notable, *recent])
    return surplus


def _worth_keeping(history: list[_Run], were_killed: bool) -> tuple[list[_Run], list[_Run]]:
    """Return the notable runs and the recent runs among one node name's killed runs, or among its closed ones.

    The newest run is notable. So are the likely starts of a crash loop, whose cause is usually in its first log: the
    first kill after a close, and a run that lasted much longer than those after it.
    """
    same_kind = [run for run in history if bool(run.locks) == were_killed]
    notable = same_kind[-1:]
    if were_killed:
        notable += [run for at, run in enumerate(history) if run.locks and not (at and history[at - 1].locks)]
    longest_s = _LONG_RUN_S / 2
    for run in reversed(same_kind):
        if run.seconds > 2 * longest_s:
            notable.append(run)
        longest_s = max(longest_s, run.seconds)
    return notable, same_kind[-_RECENT_LOGS_PER_NAME:]


def _within_limits(by_importance: list[_Run]) -> set[_Run]:
    """Return the runs that fit the limits, taking them in order. The first is kept whatever its size."""
    kept, remaining_bytes = set[_Run](), _MAX_BYTES
    for run in dict.fromkeys(by_importance):
        if not kept or (len(kept) < _MAX_LOGS and run.size_bytes <= remaining_bytes):
            kept.add(run)
            remaining_bytes -= run.size_bytes
    return kept


def _is_auto_created(run: _Run) -> bool:
    """Return whether only the incarnation in the file's name wrote to it. A user's own log may have a similar name."""
    try:
        with closing(SqliteLog(run.path, "read")) as log:
            return all(
                log_file_name(stream, run.incarnation) == os.path.basename(run.path)
                and last_writer(log, stream) in (None, f"{stream}#{run.incarnation}")
                for stream in log.streams()
            )
    except LogError as error:  # Any other log that we cannot read stays, since it may be of a newer format.
        return bool(run.locks) and (isinstance(error, DamagedLogError) or _is_unfinished(run.path))


def _is_unfinished(path: str) -> bool:
    """Return whether a kill interrupted the log's creation. SQLite uses a rollback journal only at that time."""
    with suppress(FileNotFoundError):  # Another node is removing it.
        return not os.path.getsize(path) or os.path.exists(f"{path}-journal")
    return False
