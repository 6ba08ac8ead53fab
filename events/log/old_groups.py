"""Drops the streams of earlier worker groups from a log. Each group has new node names, so they would pile up."""

import re
import secrets
from collections import defaultdict
from collections.abc import Set
from contextlib import suppress

from .key_index import index_hash
from .new_names import summarize_stream
from .reading import UNDECODED_EVENTS, decode_batch, last_writer
from .sql_log import SqlLog
from .store import DamagedLogError

_KEEP_BYTES = 10**9
_KEEP_GROUPS = 200

_GROUP_NODE_NAME = re.compile(r"(group-[0-9a-f]{8})(-\d+)?")


def new_group_name() -> str:
    """Return a random node name for the leader of a launched group. Its ranks append `-RANK`."""
    return f"group-{secrets.token_hex(4)}"


def drop_old_groups(log: SqlLog, built_in: Set[str], leading: Set[str]) -> None:
    """Drop the streams of stopped groups, except for the newest ones up to `_KEEP_GROUPS` or `_KEEP_BYTES`.

    A user's node may have a name like a group's, so a stream is dropped only if its records show that it is a group's.

    Args:
        built_in: The names of the built-in machines. A launched group has no others.
        leading: The names of the machines that only a group's leader runs.
    """
    groups = defaultdict[str, list[str]](list)
    for stream in log.streams():
        if match := _GROUP_NODE_NAME.fullmatch(stream):
            groups[match[1]].append(stream)
    stopped = set(log.stopped_streams([stream for streams in groups.values() for stream in streams]))
    ended = [name for name, streams in groups.items() if stopped.issuperset(streams) and _has_led(log, name, leading)]
    ended.sort(key=lambda name: int((last_writer(log, name) or "#0").partition("#")[2]), reverse=True)
    kept_bytes = 0
    for count, name in enumerate(ended):
        if kept_bytes < _KEEP_BYTES and count < _KEEP_GROUPS:
            kept_bytes += sum(map(log.size_of, groups[name]))
        elif all(summarize_stream(log, stream)[0] <= built_in for stream in groups[name]):
            for stream in reversed(groups[name]):  # The leader goes last, since its records identify the group.
                log.drop(stream)


def _has_led(log: SqlLog, name: str, leading: Set[str]) -> bool:
    """Return whether the node has led a group with the node's own name, as the leader of a launched group does."""
    with suppress(DamagedLogError):
        for batch in log.batches(name, topics=[index_hash(name)]):
            records = decode_batch(log, batch, UNDECODED_EVENTS)
            if any(record.machine in leading and record.key.startswith(f"{name}@") for record in records):
                return True
    return False
