"""Encodes an engine's state as a snapshot, and restores an engine from one."""

from collections.abc import Callable
from typing import Any, cast

from msgspec import Raw, Struct, msgpack, structs

from ...events.codec import UNREADABLE, encode
from ...events.log.snapshot import Section, Snapshot
from ...events.log.store import LogError
from ...fsm import NO_DEADLINE, Entity, Machine
from ...fsm.engine import Engine
from ...fsm.entity_store import StoreSnapshot
from ...fsm.frozen import PLAIN_TYPES, SCALARS
from .fingerprint import fingerprint

_ENTITIES_PER_CHUNK = 4096
"""Entities are encoded in chunks, so that other threads get the GIL in between."""


def capture(engine: Engine, time: float) -> Callable[[], bytes]:
    """Capture the engine's state, quickly enough to do so under the node's lock.

    Returns:
        A function that encodes the snapshot and needs no lock. It raises `LogError` if an entity's data would not be
            read back the same.
    """
    node, seq, saved = engine.node, engine.seq, {store.machine: store.snapshot() for store in engine.stores.values()}
    return lambda: encode(Snapshot(node, seq, time, {m.name: _to_section(m, each) for m, each in saved.items()}))


def restore(engine: Engine, snapshot: Snapshot) -> None:
    """Load a snapshot into the engine, skipping the machines that the engine lacks.

    Raises:
        ValueError: The snapshot does not fit a machine. The engine is then unchanged.
    """
    decoded = {
        store: _from_section(store.machine, snapshot.machines[name])
        for name, store in engine.stores.items()
        if name in snapshot.machines
    }
    for store, contents in decoded.items():
        store.restore(contents)
    engine.restore_position(snapshot.node, snapshot.seq)


def matches_machines(snapshot: Snapshot | None, engine: Engine) -> bool:
    """Return whether the snapshot has each of the user's machines, with its current fingerprint."""
    sections = snapshot.machines if snapshot else {}
    own = (store.machine for store in engine.stores.values() if not store.machine.is_built_in)
    return all(m.name in sections and sections[m.name].fingerprint == fingerprint(m) for m in own)


def _to_section(machine: Machine[Any], contents: StoreSnapshot[Any]) -> Section:
    """Encode one machine's part of a snapshot."""

    def chunks(entities: list[Entity[Any]]) -> list[Raw]:
        starts = range(0, len(entities), _ENTITIES_PER_CHUNK)
        return [_encode_chunk(machine, entities[start : start + _ENTITIES_PER_CHUNK]) for start in starts]

    unfinished = [state for state in machine.states.values() if not state.final]
    return Section(
        fingerprint(machine),
        {state.name: state.waits_for for state in unfinished},
        [state.name for state in unfinished if state.deadline == NO_DEADLINE],
        chunks(contents.open),
        chunks(contents.tombstones),
        [time for time, _ in contents.evictions],
        contents.gone,
    )


def _encode_chunk(machine: Machine[Any], entities: list[Entity[Any]]) -> Raw:
    """Encode some entities, and check that users' data decodes to the same values.

    Encoding checks no types, and the records before a snapshot will be dropped, so a mistake would be permanent.
    """
    try:
        data = encode(entities)
        if not machine.is_built_in:
            for original, decoded in zip(entities, _decode_chunk(machine, data), strict=True):
                if not _is_same(original.data, decoded.data):
                    raise TypeError(f"{original.data!r:.200} would come back as {decoded.data!r:.200}")
    except (*UNREADABLE, TypeError, OverflowError, UnicodeEncodeError) as error:
        raise LogError(f"the data of machine {machine.name} does not fit its annotations: {error}") from None
    return Raw(data)


def _decode_chunk(machine: Machine[Any], chunk: bytes | Raw) -> list[Entity[Any]]:
    return msgpack.decode(chunk, type=cast(Any, list)[cast(Any, Entity)[machine.initial_data.__class__]])


def _is_same(original: Any, decoded: Any) -> bool:
    """Return whether two values are equal and of the same types. A `Counter` equals the dict that it decodes to."""
    kind: type = PLAIN_TYPES.get(original.__class__) or original.__class__
    if kind is not decoded.__class__:
        return kind is int and original == decoded
    if kind in SCALARS:
        return True
    if issubclass(kind, Struct):
        return all(map(_is_same, structs.astuple(original), structs.astuple(decoded)))
    if issubclass(kind, dict):
        return _is_same([*original.items()], [*decoded.items()])
    if issubclass(kind, list | tuple):
        return len(original) == len(decoded) and all(map(_is_same, original, decoded))
    if issubclass(kind, set | frozenset):
        return original == decoded and {*map(type, original)} == {*map(type, decoded)}
    names = getattr(original, "__dataclass_fields__", ())
    return (
        all(_is_same(getattr(original, name), getattr(decoded, name)) for name in names)
        if names
        else original == decoded
    )


def _from_section(machine: Machine[Any], section: Section) -> StoreSnapshot[Any]:
    """Decode one machine's part of a snapshot. Raises `ValueError` if it does not fit the machine as it is now."""
    made_by = f"was made by other code of machine {machine.name}"
    if (section.open or section.tombstones) and section.fingerprint not in (fingerprint(machine), *machine.accepts):
        raise ValueError(f"{made_by} (to take its entities as they are, pass accepts=[{section.fingerprint!r}])")
    try:
        open, tombstones = (
            [entity for chunk in chunks for entity in _decode_chunk(machine, chunk)]
            for chunks in (section.open, section.tombstones)
        )
    except (*UNREADABLE, TypeError) as error:
        raise ValueError(f"{made_by}, whose data no longer reads: {error}") from None
    if unknown := {entity.state for entity in (*open, *tombstones)} - machine.states.keys():
        raise ValueError(f"{made_by}, which had the state {min(unknown)}")
    evictions = [(time, entity.key) for time, entity in zip(section.evicted_at, tombstones, strict=True)]
    return StoreSnapshot(open, tombstones, evictions, section.gone)
