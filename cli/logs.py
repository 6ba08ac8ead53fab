"""What the commands that read logs have in common."""

import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from ..events.log.locations import is_url, open_log
from ..events.log.sql_log import SqlLog
from ..events.peers import node_name_of
from ..fsm.machine import Machine
from .naming import find_machine
from .output import UsageError, complain


def logs_and_machines(names: Sequence[str]) -> tuple[list[str], list[Machine[Any]]]:
    machines = [name for name in names if ":" in name and not (is_url(name) or os.path.exists(name))]
    if len(machines) == len(names):
        raise UsageError(f"no such file: {names[0]}")
    return [name for name in names if name not in machines], list(map(find_machine, machines))


@contextmanager
def opened(paths: Iterable[str]) -> Generator[list[SqlLog]]:
    """Each file once. A folder stands for the logs in it."""
    files = {os.path.realpath(file): file for path in paths for file in files_in(path)}
    with ExitStack() as stack:
        yield [stack.enter_context(closing(open_log(file, "read"))) for file in files.values()]


def files_in(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    # One that is empty is being made, or its node was killed at that.
    if not (files := sorted(str(file) for file in Path(path).glob("*.db") if file.is_file() and file.stat().st_size)):
        raise UsageError(f"{path}: this folder has no .db file")
    return files


def streams_of(stores: Sequence[SqlLog], node: str | None) -> list[tuple[SqlLog, str]]:
    streams = [(store, stream) for store in stores for stream in store.streams()]
    chosen = [(store, stream) for store, stream in streams if is_of(stream, node)]
    if node is not None and not chosen:
        raise UsageError(f"no node is named {node!r}: there is {', '.join(stream for _, stream in streams) or 'none'}")
    return chosen


def is_of(stream: str, node: str | None) -> bool:
    return node in (None, stream, node_name_of(stream))


def as_json(value: msgspec.Struct) -> dict[str, Any]:
    """By field name, with bytes in Base64 and NaN as null."""
    return msgspec.json.decode(msgspec.json.encode(msgspec.structs.asdict(value)))


def status_after(damage: Iterable[str | None]) -> int:
    found = list(filter(None, damage))
    for message in found:
        complain(message)
    return 1 if found else 0
