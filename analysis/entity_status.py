"""Rebuilds the state of a node's entities as of any record, for the commands `state` and `stuck`."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import inf
from typing import Any

import msgspec
from msgspec import Raw, Struct

from ..events.event import Failure
from ..events.log.snapshot import latest_sections
from ..events.log.sql_log import SqlLog
from ..events.log.store import DamagedLogError, LogStore
from ..events.record import APPLIED, Record
from ..fsm import Entity, Machine
from ..fsm.engine import Engine
from ..fsm.room.hold import HOLD, QUARANTINED
from ..runtime.core.recovery import Recovery
from ..runtime.services import BUILT_IN

_TRANSIENT_STATES = {
    "hold": {QUARANTINED},
    "worker": {"wait2start", "abnormal", "draining"},
    "registration": {"registering"},
    "assignment": {"assigned", "producing"},
    "router_call": {"pending"},
    "barrier_leader": {"gathering"},
    "barrier_member": {"arrived"},
    "group_rank": {"busy"},
}
"""The built-in states that have no deadline but should not last, by machine."""


class EntityStatus(Struct):
    """The state of one entity, and what it waits for."""

    node: str
    machine: str
    key: str
    state: str
    since: float
    """When the entity entered its state, in seconds on its node's clock."""
    waits_for: str | None
    """What the entity waits for. It is None if the entity has ended, or if the log does not say."""
    should_end: bool
    """Whether the state is meant to be temporary, so that a long stay in it means that the entity is stuck."""
    failure: Failure | None
    data: Any
    """The entity's data, or None if its machine's code was not given."""

    @property
    def is_quarantined(self) -> bool:
        return (self.machine, self.state) == (HOLD.name, QUARANTINED)


@dataclass
class StreamState:
    """A node's entities after the record `seq`, with the longest in its state first."""

    seq: int
    time: float
    entities: list[EntityStatus]
    damage: str | None
    """A description of the damage that stopped the reading early, or None."""


def read_stream_state(
    store: LogStore,
    stream: str,
    machines: Iterable[Machine[Any]] = (),
    until: float = inf,
    *,
    include_ended: bool = False,
) -> StreamState:
    """Rebuild a node's state from its stream. If the log is damaged, stop at the last record before the damage.

    Args:
        machines: The user's machines. Entities of machines that are not given have a state, but no data.
        until: The `seq` of the last record to apply.
        include_ended: Whether to include the entities that have ended.
    """
    engine, recovery, damage = Engine(stream, (*BUILT_IN, *machines)), Recovery(), None
    recovery.begin(engine, store, stream, until)
    unknown: dict[tuple[str, str], Entity[Any]] = {
        (name, key): Entity(key, state, None, None, since)
        for name in recovery.unknown_machines
        for section in ([recovery.snapshot.machines[name]] if recovery.snapshot else ())
        for chunk in (*section.open, *section.tombstones * include_ended)
        for key, state, _, _, since, *_ in msgspec.msgpack.decode(chunk)
    }

    def track_unknown(record: Record[Raw]) -> None:
        if record.verdict == APPLIED and record.before != record.after:
            unknown[record.machine, record.key] = Entity(record.key, record.after, None, None, record.time)

    try:
        recovery.replay_tail(engine, store, stream, until, track_unknown)
    except DamagedLogError as error:
        damage = str(error)
    entities = [
        *_known_statuses(engine, stream, include_ended),
        *_unknown_statuses(unknown, store, stream, include_ended),
    ]
    return StreamState(engine.seq, recovery.time, sorted(entities, key=lambda entity: entity.since), damage)


def current_time(store: SqlLog, stream: str, last_record_at: float) -> float:
    """Return the time up to which waits are measured: now, or `last_record_at` if the node has closed its log.

    A stuck node writes nothing, so the time of its last record would hide how long it has waited.
    """
    return max(time.time(), last_record_at) if store.has_writer(stream) else last_record_at


def _known_statuses(engine: Engine, stream: str, include_ended: bool) -> Iterator[EntityStatus]:
    """Yield the statuses of the entities whose machines the engine has."""
    for name, entity_store in engine.stores.items():
        for e in (*entity_store.open.values(), *(entity_store.tombstones.values() if include_ended else ())):
            state = entity_store.states[e.state]
            should_end = not state.final and (
                entity_store.machine.tree.can_expire(e.state) or e.state in _TRANSIENT_STATES.get(name, ())
            )
            if include_ended or not state.final:
                waits_for = None if state.final else state.waits_for
                yield EntityStatus(stream, name, e.key, e.state, e.since, waits_for, should_end, e.failure, e.data)


def _unknown_statuses(
    entities: dict[tuple[str, str], Entity[Any]], store: LogStore, stream: str, include_ended: bool
) -> Iterator[EntityStatus]:
    """Yield the statuses of entities whose machines were not given, using the newest snapshot's list of states."""
    sections = latest_sections(store, stream) if entities else {}
    for (name, key), entity in entities.items():
        section = sections.get(name)
        waits_for = section.waits_for.get(entity.state) if section else None
        should_end = section is not None and waits_for is not None and entity.state not in section.unhurried
        if include_ended or section is None or waits_for is not None:
            yield EntityStatus(stream, name, key, entity.state, entity.since, waits_for, should_end, None, None)
