"""Rebuilds every node's state from its log, checking each record against its machine."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from ..events.log.locations import open_log
from ..events.log.reading import read_stream
from ..events.log.snapshot import read_snapshot
from ..events.log.store import DamagedLogError, Digest, LogError, LogStore
from ..fsm.engine import Engine
from ..fsm.machine import Machine
from ..fsm.outcome import FULL_RECORDS
from ..fsm.replay import replay as replay_records
from ..runtime.core.recovery import Recovery
from ..runtime.services import BUILT_IN

Outcomes = dict[str, dict[str, int]]
"""Counts of entities, by machine and then by state."""


@dataclass
class Replay:
    """The result of replaying some logs."""

    records: int = 0
    """How many records were replayed."""
    skipped: int = 0
    """How many records precede the snapshots from which the replay began."""
    digest: str = ""
    """A hash of the replayed records, which does not depend on how they were batched."""
    outcomes: Outcomes = field(default_factory=Outcomes)
    mismatches: list[str] = field(default_factory=list[str])
    """A message for each record that its machine disagrees with, and for any damage."""
    unchecked: Counter[str] = field(default_factory=Counter[str])
    """How many records were not checked because their machine was not given, by machine."""


def outcomes_of(engines: Iterable[Engine]) -> Outcomes:
    """Count the entities of all these engines, by machine and state."""
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for engine in engines:
        for name, entity_store in engine.stores.items():
            totals[name] += entity_store.outcomes()
    return {name: dict(sorted(counts.items())) for name, counts in sorted(totals.items()) if counts}


def replay(paths: Iterable[str | os.PathLike[str]], machines: Iterable[Machine[Any]] = ()) -> Replay:
    """Replay every stream of the logs through the built-in machines and the given ones.

    A stream whose first records were dropped is replayed from its oldest snapshot. Damage counts as a mismatch.

    Raises:
        LogError: A log cannot be opened, or two logs hold a stream of the same name.
    """
    result, digest = Replay(), Digest()
    known = (*BUILT_IN, *machines)
    engines: dict[str, Engine] = {}
    for path in paths:
        try:
            with closing(open_log(path, "read")) as store:
                for stream in store.streams():
                    if stream in engines:
                        raise LogError(f"{store.name}: an earlier log also holds {stream}; replay them one by one")
                    engines[stream] = Engine(stream, known)
                    _replay_stream(store, stream, engines[stream], digest, result)
        except DamagedLogError as error:
            result.mismatches.append(str(error))
    result.digest, result.outcomes = digest.hex(), outcomes_of(engines.values())
    return result


def _replay_stream(store: LogStore, stream: str, engine: Engine, digest: Digest, result: Replay) -> None:
    """Replay one stream into `engine`, verify its snapshots, and add the findings to `digest` and `result`."""
    try:
        snapshots, truncated_through = store.snapshots(stream), store.truncated_through(stream)
        if truncated_through:
            Recovery().begin(engine, store, stream, until=min(snapshots, default=0))
            result.skipped += engine.seq
        for batch, records in read_stream(store, stream, FULL_RECORDS, engine.seq):
            digest.add(batch)
            result.records += len(records)
            for record, mismatch in replay_records(engine, records, "check"):
                if mismatch is None:
                    result.unchecked[record.machine] += 1
                else:
                    where = f"{store.name}: {stream}, record {record.seq}, {record.machine} {record.key}"
                    result.mismatches.append(f"{where}: {mismatch}")
        for seq in store.snapshots(stream):
            read_snapshot(store, stream, seq)
    except DamagedLogError as error:
        result.mismatches.append(str(error))
