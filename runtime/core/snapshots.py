"""Encodes an engine's state as a snapshot, and restores an engine from one."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

from msgspec import Raw, msgpack, structs

from ...events.codec import UNFIT, UNREADABLE, encode_leniently
from ...events.log.snapshot import Section, Snapshot
from ...events.log.store import LogError
from ...fsm import Entity, Machine
from ...fsm.engine import Engine
from ...fsm.entity_store import StoreSnapshot
from ...fsm.replay import other_code_message
from ...fsm.stored_meanings import check_meanings, meanings, of_events, of_removed_fields, without_upgraded
from ...fsm.upgrade import pending_upgrades
from ...fsm.user_store import UserStore
from .fingerprint import fingerprint

_ENTITIES_PER_CHUNK = 4096
"""Entities are encoded in chunks, so that other threads get the GIL in between."""
_NO_ENTITIES = StoreSnapshot[Any]([], [], [], {})


def capture(engine: Engine, time: float, retired: Mapping[str, Section]) -> Callable[[], bytes]:
    """Capture the engine's state, quickly enough to do so under the node's lock.

    Args:
        retired: The sections to keep for machines that the engine no longer has.

    Returns:
        A function that encodes the snapshot and needs no lock. It raises `LogError` if an entity's data would not be
            read back.
    """
    node, seq = engine.last_writer, engine.seq
    saved = {store.machine: store.snapshot() for store in engine.stores.values()}
    described = {store.machine: (meanings_of(store), store.rebuilds) for store in engine.user_stores}

    def encoded() -> bytes:
        sections = {m.name: _to_section(m, contents, *described.get(m, ({}, 0))) for m, contents in saved.items()}
        return encode_leniently(Snapshot(node, seq, time, {**retired, **sections}))

    return encoded


def restore(engine: Engine, snapshot: Snapshot, rebuilt: Collection[str] = ()) -> None:
    """Load a snapshot into the engine, skipping the machines that it lacks and the entities of those in `rebuilt`.

    Raises:
        ValueError: The snapshot does not fit a machine. The engine is then unchanged.
    """
    sections = {store: snapshot.machines[name] for name, store in engine.stores.items() if name in snapshot.machines}
    for store, section in sections.items():
        if section.is_retired:  # A new machine may have taken the name, and it starts without upgrades.
            sections[store] = structs.replace(section, upgrades=min(section.upgrades or 0, len(store.machine.upgrades)))
    decoded = {store: _from_section(store.machine, sections[store]) for store in sections if store.name not in rebuilt}
    for store, section in sections.items():
        if store.name in rebuilt:
            _check_events(store.machine, section)
    for store in engine.stores.values():
        contents = decoded.get(store, _NO_ENTITIES)
        if isinstance(store, UserStore):
            _restore_user_store(store, sections.get(store), contents, is_rebuilt=store.name in rebuilt)
        else:
            store.restore(contents)
    engine.restore_position(snapshot.node, snapshot.seq)


def _restore_user_store(
    store: UserStore[Any], section: Section | None, contents: StoreSnapshot[Any], *, is_rebuilt: bool
) -> None:
    """Replace all that a store has loaded. A standby's store may hold what an earlier snapshot gave it."""
    machine = store.machine
    stored, upgrades = (section.meanings, section.upgrades or 0) if section else ({}, 0)
    # Format 1 leaves the defaults to the code.
    format_1_code = section.fingerprint if section and section.upgrades is None and not is_rebuilt else None
    store.differs_from_log = store.was_format_1 = format_1_code is not None
    store.other_fingerprint = format_1_code if format_1_code and format_1_code != fingerprint(machine) else None
    store.event_meanings = without_upgraded(of_events(stored), machine.upgrades[upgrades:])
    store.removed_meanings = {} if is_rebuilt else of_removed_fields(machine, stored)
    store.rebuilds = section.rebuilds if section else 0
    store.load_snapshot(contents, upgrades)


def empty_section(machine: Machine[Any]) -> Section:
    return _to_section(machine, _NO_ENTITIES, {}, 0)


def meanings_of(store: UserStore[Any]) -> dict[str, str]:
    """Return the enum values, tuple orders and unstored defaults of a store's fields, removed ones included."""
    return store.event_meanings | meanings(store.machine) | (store.removed_meanings if store.has_removed_values else {})


def _check_events(machine: Machine[Any], section: Section) -> None:
    """Raise `ValueError` if the machine would misread its stored events."""
    try:
        machine.check_events(section.meanings, section.upgrades or 0)
    except ValueError as error:
        raise ValueError(f"does not fit machine {machine.name}: {error}") from None


def _to_section(
    machine: Machine[Any], contents: StoreSnapshot[Any], described: dict[str, str], rebuilds: int
) -> Section:
    """Encode one machine's part of a snapshot."""

    def chunks(entities: list[Entity[Any]]) -> list[Raw]:
        starts = range(0, len(entities), _ENTITIES_PER_CHUNK)
        return [_encode_chunk(machine, entities[start : start + _ENTITIES_PER_CHUNK]) for start in starts]

    unfinished = [state for state in machine.states.values() if not state.final]
    return Section(
        fingerprint(machine),
        {state.name: state.waits_for for state in unfinished},
        [state.name for state in unfinished if not machine.tree.can_expire(state.name)],
        chunks(contents.open),
        chunks(contents.tombstones),
        [time for time, _ in contents.evictions],
        contents.gone,
        None if machine.is_built_in else len(machine.upgrades),
        contents.deadlines,
        described,
        contents.removed,
        rebuilds,
    )


def _encode_chunk(machine: Machine[Any], entities: list[Entity[Any]]) -> Raw:
    """Encode some entities, and check that users' data decodes.

    Each step has checked its data, but `heapq` can change it later. The records before a snapshot will be dropped, so a
    mistake would be permanent.
    """
    try:
        data = encode_leniently(entities)
        if not machine.is_built_in and machine.has_mutable_types:
            _decode_chunk(data, machine.initial_data.__class__)
    except UNFIT as error:
        raise LogError(f"the data of machine {machine.name} does not fit its annotations: {error}") from None
    return Raw(data)


def _decode_chunk(chunk: bytes | Raw, data: type) -> list[Entity[Any]]:
    return msgpack.decode(chunk, type=cast(Any, list)[cast(Any, Entity)[data]])


def _from_section(machine: Machine[Any], section: Section) -> StoreSnapshot[Any]:
    """Decode one machine's part of a snapshot, except for users' data. Raises `ValueError` if it does not fit."""
    is_format_1 = section.upgrades is None and (section.open or section.tombstones)
    if is_format_1 and section.fingerprint not in (fingerprint(machine), *machine.accepts):
        raise ValueError(other_code_message(machine.name, section.fingerprint))
    try:
        upgrades = pending_upgrades(machine.upgrades, section.upgrades or 0)
        check_meanings(machine, section.meanings, upgrades)
        data = machine.initial_data.__class__ if machine.is_built_in else Raw
        open, tombstones = (
            [entity for chunk in chunks for entity in _decode_chunk(chunk, data)]
            for chunks in (section.open, section.tombstones)
        )
    except (*UNREADABLE, TypeError, ValueError) as error:
        raise ValueError(f"does not fit machine {machine.name}: {error}") from None
    evictions = [(time, entity.key) for time, entity in zip(section.evicted_at, tombstones, strict=True)]
    return StoreSnapshot(open, tombstones, evictions, section.gone, section.deadlines, section.removed)
