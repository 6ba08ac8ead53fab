"""Helpers for the commands that read logs."""

import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from ..events.log.locations import is_url, open_log
from ..events.log.sql_log import SqlLog
from ..events.log.sqlite_log import is_of_another_program
from ..events.peers import node_name_of
from ..fsm.machine import Machine
from .lookup import find_machine
from .output import UsageError, print_error


def split_logs_and_machines(names: Sequence[str]) -> tuple[list[str], list[Machine[Any]]]:
    """Split the arguments into the locations of logs and the machines that are named as `module:name`."""
    machines = [name for name in names if ":" in name and not (is_url(name) or os.path.exists(name))]
    if len(machines) == len(names):
        raise UsageError(f"no such file: {names[0]}")
    return [name for name in names if name not in machines], list(map(find_machine, machines))


@contextmanager
def open_logs(paths: Iterable[str], skipped: set[str] | None = None) -> Generator[list[SqlLog]]:
    """Open the logs for reading, each file once. A folder stands for the logs in it, as `log_files_in` finds them."""
    files = {os.path.realpath(file): file for path in paths for file in log_files_in(path, skipped)}
    with ExitStack() as stack:
        yield [stack.enter_context(closing(open_log(file, "read"))) for file in files.values()]


def log_files_in(path: str, skipped: set[str] | None = None) -> list[str]:
    """Return the logs in a folder, or the path itself if it is not a folder. Warn of other programs' databases.

    Args:
        skipped: The databases that earlier calls have warned of, which are not checked again. This call adds to it.
    """
    if not os.path.isdir(path):
        return [path]
    # An empty file is skipped: its node is still creating it, or was killed while doing so.
    if not (files := sorted(str(file) for file in Path(path).glob("*.db") if file.is_file() and file.stat().st_size)):
        raise UsageError(f"{path}: this folder has no .db file")
    skipped = set() if skipped is None else skipped
    for file in files:
        if file not in skipped and is_of_another_program(file):
            print_error(f"warning: skipping {file}, which is a SQLite database but not a kvratchet log")
            skipped.add(file)
    if not (logs := [file for file in files if file not in skipped]):
        raise UsageError(f"{path}: this folder has no kvratchet log")
    return logs


def select_streams(stores: Sequence[SqlLog], node: str | None) -> list[tuple[SqlLog, str]]:
    """Return the streams of the named node, or all if `node` is None. Raise `UsageError` for an unknown name."""
    streams = [(store, stream) for store in stores for stream in store.streams()]
    chosen = [(store, stream) for store, stream in streams if matches_node(stream, node)]
    if node is not None and not chosen:
        raise UsageError(f"no node is named {node!r}: there is {', '.join(stream for _, stream in streams) or 'none'}")
    return chosen


def matches_node(stream: str, node: str | None) -> bool:
    """Return whether `--node` selects a stream. A node's name selects all of its ranks, and None selects any."""
    return node in (None, stream, node_name_of(stream))


def as_json(value: msgspec.Struct) -> dict[str, Any]:
    """Convert a struct to a JSON object by field name, with bytes in Base64 and NaN as null."""
    return msgspec.json.decode(msgspec.json.encode(msgspec.structs.asdict(value)))


def report_damage(damage: Iterable[str | None]) -> int:
    """Print each message about damage, and return the exit status: 1 if there was any, or else 0."""
    found = list(filter(None, damage))
    for message in found:
        print_error(message)
    return 1 if found else 0
