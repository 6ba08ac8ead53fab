"""Where a node's entities stood after any record, and which of them have waited too long."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import inf
from typing import Any

import msgspec
from msgspec import Raw, Struct

from ..events.event import Failure
from ..events.log.snapshot import described
from ..events.log.sql_log import SqlLog
from ..events.log.store import DamagedLogError, LogStore
from ..events.record import APPLIED, Record
from ..fsm.engine import Engine
from ..fsm.machine import Machine
from ..fsm.room.hold import HOLD, QUARANTINED
from ..fsm.table import NO_DEADLINE, Entity
from ..runtime.core.recovery import Recovery
from ..runtime.services import BUILT_IN

_WORRYING = {
    "hold": {QUARANTINED},
    "worker": {"wait2start", "abnormal", "draining"},
    "registration": {"registering"},
    "assignment": {"assigned", "producing"},
    "router_call": {"pending"},
    "barrier_leader": {"gathering"},
    "barrier_member": {"arrived"},
    "group_rank": {"busy"},
}
"""The built-in states that have no deadline, and yet should not last."""


class EntityStatus(Struct):
    node: str
    machine: str
    key: str
    state: str
    since: float
    waits_for: str | None
    """None if it has ended, or if the log does not say."""
    should_end: bool
    failure: Failure | None
    data: Any
    """None without its machine's code."""

    @property
    def is_quarantined(self) -> bool:
        return (self.machine, self.state) == (HOLD.name, QUARANTINED)


@dataclass
class StreamState:
    seq: int
    time: float
    entities: list[EntityStatus]
    damage: str | None


def state_of(
    store: LogStore, stream: str, machines: Iterable[Machine[Any]] = (), until: float = inf, *, ended_too: bool = False
) -> StreamState:
    """If the log is damaged, as of the last record before that."""
    engine, rebuilt, damage = Engine(stream, (*BUILT_IN, *machines)), Recovery(), None
    rebuilt.begin(engine, store, stream, until)
    foreign: dict[tuple[str, str], Entity[Any]] = {
        (name, key): Entity(key, state, None, None, since)
        for name in rebuilt.unknown_machines
        for section in ([rebuilt.snapshot.machines[name]] if rebuilt.snapshot else ())
        for chunk in (*section.open, *section.tombstones * ended_too)
        for key, state, _, _, since, *_ in msgspec.msgpack.decode(chunk)
    }

    def follow(record: Record[Raw]) -> None:
        if record.verdict == APPLIED and record.before != record.after:
            foreign[record.machine, record.key] = Entity(record.key, record.after, None, None, record.time)

    try:
        rebuilt.replay_tail(engine, store, stream, until, follow)
    except DamagedLogError as error:
        damage = str(error)
    entities = [*_known(engine, stream, ended_too), *_foreign(foreign, store, stream, ended_too)]
    return StreamState(engine.seq, rebuilt.time, sorted(entities, key=lambda entity: entity.since), damage)


def present_time(store: SqlLog, stream: str, last_record_at: float) -> float:
    """A node that is stuck writes nothing, so unless it has closed its log, that is the time now."""
    return max(time.time(), last_record_at) if store.is_written(stream) else last_record_at


def _known(engine: Engine, stream: str, ended_too: bool) -> Iterator[EntityStatus]:
    for name, population in engine.stores.items():
        for e in (*population.open.values(), *(population.tombstones.values() if ended_too else ())):
            state = population.states[e.state]
            should_end = not state.final and (state.deadline != NO_DEADLINE or e.state in _WORRYING.get(name, ()))
            if ended_too or not state.final:
                waits_for = None if state.final else state.waits_for
                yield EntityStatus(stream, name, e.key, e.state, e.since, waits_for, should_end, e.failure, e.data)


def _foreign(
    entities: dict[tuple[str, str], Entity[Any]], store: LogStore, stream: str, ended_too: bool
) -> Iterator[EntityStatus]:
    sections = described(store, stream) if entities else {}
    for (name, key), entity in entities.items():
        section = sections.get(name)
        waits_for = section.waits_for.get(entity.state) if section else None
        should_end = section is not None and waits_for is not None and entity.state not in section.unhurried
        if ended_too or section is None or waits_for is not None:
            yield EntityStatus(stream, name, key, entity.state, entity.since, waits_for, should_end, None, None)
