"""Decides whether a node may join a log under a name that is new to that log."""

import math
import time
from collections.abc import Set
from contextlib import suppress

from ..peers import is_rank, name_of, node_name_of
from ..record import APPLIED
from .reading import UNDECODED_EVENTS, read_stream
from .snapshot import first_readable
from .sql_log import SqlLog
from .store import DamagedLogError, Leased, LogError

_NAMES_SHOWN = 5


class RenamedError(LogError):
    """A node's name is new to a log in which a stopped node left entities of the same machines."""


def register_stream(log: SqlLog, node: str, machines: Set[str]) -> None:
    """Add a node's stream to the log, unless the node may be an earlier one under a new name.

    A node finds its entities by its name, so a renamed node would silently lose them.

    Args:
        node: The incarnation, as `name#number`. The number is its start time, in microseconds.
        machines: The names of the user's machines that survive a restart.

    Raises:
        RenamedError: The name is new, and a node that has stopped left entities of one of those machines.
    """
    stream, others = name_of(node), log.streams()
    if stream in others:
        return
    # In old logs, a stream that has a snapshot but no record is not listed, although it is not new.
    if machines and not log.snapshots(stream):
        # Start times cannot be compared in a shared database, since its hosts do not share a clock.
        started_at = math.inf if isinstance(log, Leased) else int(node.partition("#")[2]) / 1e6
        held: dict[str, set[str]] = {}
        for other in others:
            if is_rank(stream) and is_rank(other) and node_name_of(stream) == node_name_of(other):
                continue
            found, written_at = summarize_stream(log, other)
            # A node that wrote after this one started ran at the same time, so it is a different node.
            if found & machines and not started_at < written_at <= time.time():
                held[other] = found & machines
        if stopped := log.stopped_streams(list(held)):
            raise RenamedError(_renamed_message(log, stream, stopped, held[stopped[0]]))
    log.add_stream(stream)


def summarize_stream(log: SqlLog, stream: str) -> tuple[set[str], float]:
    """Return the machines of which a stream may have entities, and the time of its last record."""
    machines, written_at, after = set[str](), 0.0, log.truncated_through(stream)
    if snapshot := first_readable(log, stream, reversed(log.snapshots(stream))):
        machines = {name for name, section in snapshot.machines.items() if section.open or section.tombstones}
        written_at, after = snapshot.time, snapshot.seq
    with suppress(DamagedLogError):  # Damage to another node's stream must not stop this node.
        for _, records in read_stream(log, stream, UNDECODED_EVENTS, after, may_skip=True):
            machines.update(record.machine for record in records if record.verdict == APPLIED)
            written_at = records[-1].time
    return machines, written_at


def _renamed_message(log: SqlLog, stream: str, stopped: list[str], machines: set[str]) -> str:
    names = " or ".join(map(repr, stopped[:_NAMES_SHOWN]))
    return (
        f"{log.name}: it holds machine {', '.join(sorted(machines))} under the node name {names}, and nothing under"
        f" {stream!r}. To go on with those entities, give the node that name again. If {stream!r} is another node,"
        f" give it a log of its own, or add it to this one by opening it once without machines=:"
        f" Node({node_name_of(stream)!r}, log=...{', rank=..., world_size=...' * is_rank(stream)}).close()"
    )
