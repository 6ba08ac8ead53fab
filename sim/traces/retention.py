"""Finds out what a log's retention has dropped, so that figures from the rest can say so and cover the right period."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from ...events.log.reading import EVENTS_AS_DICTS, UNDECODED_EVENTS, Stored, read_stream
from ...events.log.snapshot import Snapshot, read_snapshot
from ...events.log.store import DamagedLogError, LogStore
from ...events.record import APPLIED
from ...fsm.serving.request import REQUEST
from ...fsm.serving.worker import WORKER, WorkerData
from ...fsm.table import NEW, Entity


class Dropped(NamedTuple):
    """The start of one stream, which its log no longer keeps."""

    records: int
    until: float
    """The time of the first record that is kept."""
    requests: int | None
    """How many were submitted in it. None if no snapshot can tell."""
    block_sizes: set[int]
    """Those of the workers that were registered, whose registrations may have been dropped."""


def dropped_from(store: LogStore) -> dict[str, Dropped]:
    """Returns what was dropped, for each stream that lacks its start."""
    forgotten = {stream: store.truncated_through(stream) for stream in store.streams()}
    return {stream: _dropped(store, stream, records) for stream, records in forgotten.items() if records}


def kept_records(store: LogStore, dropped: Mapping[str, Dropped]) -> Iterator[Stored]:
    """Yields every record after those that `dropped` counts, stream by stream.

    Raises:
        DamagedLogError: After the other streams, if one is damaged.
        LogError: The writer has dropped more meanwhile, which would leave a gap in the figures.
    """
    damage: list[str] = []
    for stream in store.streams():
        try:
            after = dropped[stream].records if stream in dropped else 0
            for _, records in read_stream(store, stream, EVENTS_AS_DICTS, after):
                yield from records
        except DamagedLogError as error:
            damage.append(str(error))
    if damage:
        raise DamagedLogError("; ".join(damage))


def requests_text(count: int | None) -> str:
    return "an unknown number of earlier requests" if count is None else f"{count:,} earlier requests"


def _dropped(store: LogStore, stream: str, forgotten: int) -> Dropped:
    snapshot = next(_sound_snapshots(store, stream, forgotten), None)
    until, kept_before_snapshot = None, 0
    with suppress(DamagedLogError):  # Whoever reads the records reports it.
        for batch, records in read_stream(store, stream, UNDECODED_EVENTS, forgotten):
            until = records[0].time if until is None else until
            if snapshot is None or batch.first_seq > snapshot.seq:
                break
            kept_before_snapshot += sum(
                (r.machine, r.before, r.verdict) == (REQUEST.name, NEW, APPLIED) and r.seq <= snapshot.seq
                for r in records
            )
    if snapshot is None:
        return Dropped(forgotten, until or 0, None, set())
    requests = _requests_so_far(snapshot) - kept_before_snapshot
    return Dropped(forgotten, snapshot.time if until is None else until, requests, _block_sizes(snapshot))


def _sound_snapshots(store: LogStore, stream: str, forgotten: int) -> Iterator[Snapshot]:
    for seq in store.snapshots(stream):
        if seq >= forgotten:
            with suppress(DamagedLogError):
                yield read_snapshot(store, stream, seq)


def _requests_so_far(snapshot: Snapshot) -> int:
    if (section := snapshot.machines.get(REQUEST.name)) is None:
        return 0
    chunks = (msgspec.msgpack.decode(chunk, type=list[msgspec.Raw]) for chunk in (*section.open, *section.tombstones))
    return sum(map(len, chunks)) + sum(section.gone.values())


def _block_sizes(snapshot: Snapshot) -> set[int]:
    section = snapshot.machines.get(WORKER.name)
    chunks: list[Any] = section.open if section else []
    workers = (
        worker.data for chunk in chunks for worker in msgspec.msgpack.decode(chunk, type=list[Entity[WorkerData]])
    )
    return {worker.endpoint.block_tokens for worker in workers if worker.endpoint and worker.endpoint.block_tokens}
