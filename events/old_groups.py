"""Drops the streams of earlier worker groups from a log. Each group has new node names, so they would pile up."""

import re
import secrets
from collections import defaultdict

from .reading import last_writer
from .sql_log import SqlLog

_KEEP_BYTES = 10**9
_KEEP_GROUPS = 200

_MEMBER = re.compile(r"(group-[0-9a-f]{8})(-\d+)?")


def new_group_name() -> str:
    """The name of a launched group's leader. Its ranks add `-RANK`."""
    return f"group-{secrets.token_hex(4)}"


def drop_old_groups(log: SqlLog) -> None:
    """Keeps the groups that run, and the newest of the others until they reach either limit."""
    groups = defaultdict[str, list[str]](list)
    for stream in log.streams():
        if match := _MEMBER.fullmatch(stream):
            groups[match[1]].append(stream)
    stopped = set(log.stopped([stream for streams in groups.values() for stream in streams]))
    ended = [name for name, streams in groups.items() if stopped.issuperset(streams)]
    ended.sort(key=lambda name: int((last_writer(log, name) or "#0").partition("#")[2]), reverse=True)
    kept_bytes = 0
    for count, name in enumerate(ended):
        if kept_bytes < _KEEP_BYTES and count < _KEEP_GROUPS:
            kept_bytes += sum(map(log.size_of, groups[name]))
        else:
            for stream in groups[name]:
                log.drop(stream)
