"""Finds out what a log's retention has dropped, so that results can report the loss and cover the right period."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from ...events.log.reading import UNDECODED_EVENTS, StoredRecord, read_store, read_stream
from ...events.log.snapshot import Snapshot, first_readable
from ...events.log.store import DamagedLogError, LogStore
from ...events.record import APPLIED
from ...fsm.serving.request import REQUEST
from ...fsm.serving.worker import WORKER, WorkerData
from ...fsm.table import NEW, Entity


class Dropped(NamedTuple):
    """The records at the start of one stream that retention has dropped."""

    records: int
    """How many records were dropped."""
    until: float
    """The time of the first record that is kept."""
    requests: int | None
    """How many requests were submitted in the dropped records. None if there is no snapshot to count them from."""
    block_sizes: set[int]
    """The block sizes of the workers in the snapshot, whose registrations may have been dropped."""


def dropped_from(store: LogStore) -> dict[str, Dropped]:
    """Return what was dropped from each stream that has lost its start."""
    truncated = {stream: store.truncated_through(stream) for stream in store.streams()}
    return {stream: _describe_dropped(store, stream, records) for stream, records in truncated.items() if records}


def kept_records(store: LogStore, dropped: Mapping[str, Dropped]) -> Iterator[StoredRecord]:
    """Yield every record after those that `dropped` counts, stream by stream.

    Raises:
        DamagedLogError: A stream is damaged. This is raised after the other streams have been read.
        LogError: The writer has dropped more records meanwhile, which would leave a gap in the results.
    """
    return read_store(store, after={stream: each.records for stream, each in dropped.items()})


def requests_text(count: int | None) -> str:
    return "an unknown number of earlier requests" if count is None else f"{count:,} earlier requests"


def _describe_dropped(store: LogStore, stream: str, truncated: int) -> Dropped:
    """Describe the dropped start of one stream.

    The dropped requests are all those that a snapshot has seen, less those whose records before it are still kept.
    """
    snapshot = first_readable(store, stream, [seq for seq in store.snapshots(stream) if seq >= truncated])
    until, kept_before_snapshot = None, 0
    with suppress(DamagedLogError):  # The damage is reported later, by `kept_records`.
        for batch, records in read_stream(store, stream, UNDECODED_EVENTS, truncated):
            until = records[0].time if until is None else until
            if snapshot is None or batch.first_seq > snapshot.seq:
                break
            kept_before_snapshot += sum(
                (r.machine, r.before, r.verdict) == (REQUEST.name, NEW, APPLIED) and r.seq <= snapshot.seq
                for r in records
            )
    if snapshot is None:
        return Dropped(truncated, until or 0, None, set())
    requests = _requests_so_far(snapshot) - kept_before_snapshot
    return Dropped(truncated, snapshot.time if until is None else until, requests, _block_sizes(snapshot))


def _requests_so_far(snapshot: Snapshot) -> int:
    """Return how many requests were submitted before the snapshot, whether open, closed or evicted."""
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
