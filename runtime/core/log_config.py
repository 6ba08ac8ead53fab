"""Chooses where a live node's records go, and dumps to a log those that it has only in memory."""

import os
from contextlib import closing
from dataclasses import dataclass
from numbers import Real

from ...events.log.locations import is_url, open_log
from ...events.log.log_folder import log_file_name, remove_old_logs
from ...events.log.memory_log import MemoryLog
from ...events.log.private_files import create_folder
from ...events.log.store import LogError, LogStore
from ...events.peers import name_of
from .host import Host
from .snapshots import capture

_MIN_GB = 0.0001


@dataclass(frozen=True)
class LogConfig:
    """A node's `log` and `log_gb` arguments."""

    path: str | os.PathLike[str] | None
    keep_gb: float

    def __post_init__(self) -> None:
        if not (isinstance(self.keep_gb, Real) and self.keep_gb >= _MIN_GB):
            raise ValueError(f"log_gb is at least {_MIN_GB}, or math.inf to keep all, not {self.keep_gb!r}")
        if self.path == ":memory:":
            raise ValueError("for a log in memory, leave log= out")

    def open(self, stream: str, incarnation: int, durable: bool) -> LogStore:
        """Open the log at `path`. Without a path, make a new file in `KVRATCHET_LOG_DIR`, or else a log in memory."""
        path = self.path
        if path is None and durable:
            raise ValueError("a durable node or a standby needs a log: pass log=")
        if path is None and (folder := os.environ.get("KVRATCHET_LOG_DIR")):
            try:
                create_folder(folder)
            except OSError as error:
                raise LogError(f"KVRATCHET_LOG_DIR is {folder}: {error.strerror}") from None
            remove_old_logs(folder)
            # Use a new file, because turning logs on must not make a node resume, or clash with another of its name.
            path = os.path.join(folder, log_file_name(stream, incarnation))
        if path is None:
            return MemoryLog()
        return open_log(path, "durable" if durable else "write", claim=stream, keep_bytes=self.keep_gb * 1e9)


def dump(host: Host, path: str | os.PathLike[str]) -> None:
    """Write a node's state, and the records that it has in memory, to a new log."""
    stream, log = name_of(host.peer), host.log_writer.log
    if not is_url(path) and os.path.lexists(path):
        raise LogError(f"{os.fspath(path)}: it exists; a dump goes to a new file")
    if not isinstance(log, MemoryLog) and host.log_writer.error is None:
        raise LogError(f"the records of {stream} are not in memory, but in {log.name}")
    with host.lock:
        if not host.is_closed:
            host.flush()
        engine, waiting = host.engine, host.log_writer.backlog()
        in_memory = log.batches(stream) if isinstance(log, MemoryLog) else ()
        stored = [batch for batch in in_memory if not waiting or batch.first_seq < waiting[0].first_seq]
        seq = engine.seq
        encode = capture(engine, host.driver.now(), host.log_writer.retired) if seq == engine.completed_seq else None
    with closing(open_log(path, "durable")) as file:
        if stream in file.streams():
            raise LogError(f"{file.name}: it has records of {stream}; a dump goes to a new stream")
        if stored or waiting:
            file.append(stored + waiting)
        elif seq:
            file.add_stream(stream, seq)
        if encode is not None:
            file.add_snapshot(stream, seq, encode(), 0)
        for follower, position in list(host.log_writer.positions.items()):
            file.save_position(stream, follower, position)
