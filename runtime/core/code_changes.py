"""Compares what a snapshot says about users' machines with today's code, and keeps that description up to date."""

from typing import Any

from msgspec import structs

from ...events.log.snapshot import Section, Snapshot
from ...fsm import Machine
from ...fsm.engine import Engine
from ...fsm.stored_meanings import meanings, of_events
from .fingerprint import fingerprint
from .snapshots import empty_section, meanings_of


def retired_sections(snapshot: Snapshot | None, engine: Engine) -> dict[str, Section]:
    """Return a section for each machine that the engine no longer has. It keeps the enum values of its events."""
    return {
        name: Section(
            s.fingerprint, s.waits_for, s.unhurried, [], [], [], {}, s.upgrades, meanings=kept, is_retired=True
        )
        for name, s in _sections_of(snapshot).items()
        if name not in engine.stores and (kept := of_events(s.meanings))
    }


def can_store_meanings(snapshot: Snapshot | None, machine: Machine[Any], *, may_amend: bool) -> bool:
    """Return whether the snapshot has the machine's enum values, or `with_meanings` may add them.

    They may not be added if the machine has a new upgrade, because the snapshot's entities are not converted yet.
    """
    section = _section_or_empty(snapshot, machine)
    has_them = meanings(machine).items() <= section.meanings.items()
    return has_them or (may_amend and (section.upgrades or 0) == len(machine.upgrades))


def with_meanings(snapshot: Snapshot | None, engine: Engine) -> Snapshot | None:
    """Return the snapshot with today's enum values, tuple orders and unstored defaults added. None if it has them."""
    amended = dict[str, Section]()
    for store in engine.user_stores:
        section = _section_or_empty(snapshot, store.machine)
        if (merged := section.meanings | meanings(store.machine)) != section.meanings:
            amended[store.name] = structs.replace(section, meanings=merged)
    snapshot = snapshot or Snapshot("", 0, 0.0, {})
    return structs.replace(snapshot, machines=snapshot.machines | amended) if amended else None


def _section_or_empty(snapshot: Snapshot | None, machine: Machine[Any]) -> Section:
    return _sections_of(snapshot).get(machine.name) or empty_section(machine)


def described_code(snapshot: Snapshot | None) -> object:
    """Return what a snapshot says about the code of users' machines, for comparing it with another snapshot."""
    sections = _sections_of(snapshot).items()
    return {name: (s.fingerprint, s.upgrades, s.meanings, s.rebuilds) for name, s in sections if s.upgrades is not None}


def matches_machines(snapshot: Snapshot | None, engine: Engine) -> bool:
    """Return whether the snapshot describes each of the user's machines as it is now."""
    return all(
        (section := _sections_of(snapshot).get(store.name)) is not None
        and (section.fingerprint, section.upgrades) == (fingerprint(store.machine), len(store.machine.upgrades))
        for store in engine.user_stores
    )


def has_meanings(snapshot: Snapshot | None, engine: Engine) -> bool:
    """Return whether the snapshot has today's enum values, tuple orders and unstored defaults of users' machines."""
    stored = {name: section.meanings for name, section in _sections_of(snapshot).items()}
    return all(stored.get(store.name, {}) == meanings_of(store) for store in engine.user_stores)


def _sections_of(snapshot: Snapshot | None) -> dict[str, Section]:
    return snapshot.machines if snapshot else {}
