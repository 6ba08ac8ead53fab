"""Applies stored records to an engine, without running reactions."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal

from msgspec import Raw

from ..events.record import APPLIED
from .engine import RAISED, REFUSED, Engine
from .entity_store import EntityStore
from .outcome import FullRecord
from .upgrade import upgraded_state
from .user_store import UserStore

Mode = Literal["restore", "rebuild", "check"]
"""What a replay does with the records of users' machines. Those of built-in machines are always stepped again.

- `restore` takes each entity from its stored outcome. It steps only the applied events of log format 1, which has none.
- `rebuild` steps the applied events.
- `check` steps the ignored and rejected ones too.
"""


def replay(
    engine: Engine, records: Iterable[FullRecord[Raw]], mode: Mode, skipped: Collection[str] = ()
) -> Iterator[tuple[FullRecord[Raw], str | None]]:
    """Apply records to the engine's state, except those of the machines named in `skipped`.

    Yields:
        Each record that disagrees with its machine, with a description of how. Also each record of a machine that the
            engine lacks, with None.
    """
    stores, seq = engine.stores, engine.seq
    try:
        for record in records:
            if record.seq != (seq := seq + 1):
                expected, seq = seq, record.seq
                yield record, f"it stands where record {expected} is due"
                continue
            if record.node != engine.last_writer:
                engine.begin_incarnation(record.node)
            if (store := stores.get(record.machine)) is None:
                yield record, None
            elif record.reason and record.reason.startswith((REFUSED, RAISED)):
                store.evict(record.time)
            elif not isinstance(store, UserStore):
                if mismatch := _step_again(store, record):
                    yield record, mismatch
            elif store.name not in skipped and (mismatch := _replay_users_record(store, record, mode)):
                yield record, mismatch
    finally:
        engine.seq = engine.completed_seq = seq


def other_code_message(machine: str, fingerprint: str) -> str:
    """Return the end of the error about a log of format 1 whose machine has changed. It names the remedies."""
    return (
        f"was made by other code of machine {machine}, in log format 1, which needs that code to be read. Open the log"
        f" once with that code. Or pass accepts=[{fingerprint!r}] to the machine, to keep the entities of the last"
        " snapshot and apply the events after it with today's code"
    )


def _replay_users_record(store: UserStore[Any], record: FullRecord[Raw], mode: Mode) -> str | None:
    if record.verdict != APPLIED and mode != "check":
        store.evict(record.time)
        return None
    if mode == "restore":
        if record.outcome is not None:
            store.load_outcome(record, record.outcome)
            return None
        if store.other_fingerprint not in (None, *store.machine.accepts):
            return f"it {other_code_message(store.name, store.other_fingerprint)}"
        store.differs_from_log = store.was_format_1 = True
    return _step_again(store, record)


def _step_again(store: EntityStore[Any], record: FullRecord[Raw]) -> str | None:
    """Step a record's event. If the machine does not do what the record says, return a description of that."""
    event = None
    try:
        event = store.stored_event(record) if isinstance(store, UserStore) else store.decode(record.event)
        row, before, after = store.step_again(record.key, event, record.time, record.seq)
    except Exception as error:
        return f"its event is unreadable: {error}" if event is None else f"the machine raises {error!r}"
    move = record.before, record.after
    if upgrades := store.machine.upgrades[record.upgrades :]:
        move = upgraded_state(upgrades, record.before), upgraded_state(upgrades, record.after)
    if (before.state, after.state) == move and row.verdict == record.verdict:
        return None
    logged = f"the log says {record.verdict}, {record.before} -> {record.after}"
    return f"{logged}; the machine says {row.verdict}, {before.state} -> {after.state}"
