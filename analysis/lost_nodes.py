"""Finds the signs in logs that a node is gone, so that its unfinished entities are not shown as if it still ran."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from ..events.event import TAG_FIELD
from ..events.log.reading import UNDECODED_EVENTS, StoredRecord, decode_batch, read_store
from ..events.log.snapshot import read_snapshot
from ..events.log.sql_log import SqlLog
from ..events.log.store import LogError, LogStore
from ..events.peers import incarnation_of, is_rank, name_of, node_name_of
from ..events.record import APPLIED
from ..fsm.peer.machine import DEAD, PEER, RECOVERED, SUSPECT, Departed
from ..fsm.table import Restarted
from .wording import time_text


class _StreamEnd(NamedTuple):
    """The incarnation that last wrote to a stream, and when it did."""

    node: str
    time: float


class LostNodes:
    """What some logs show about the nodes that have stopped writing to them. The logs are read only when asked."""

    def __init__(self, stores: Sequence[LogStore]) -> None:
        self._stores = stores
        self._notes: dict[tuple[LogStore, str], str | None] = {}
        self._peer_records: dict[str, list[StoredRecord]] = {}

    def note(self, store: LogStore, stream: str) -> str | None:
        """Return a sentence on when a stream ends and why its node seems gone, or None if no log shows that.

        The sentence is about the stream's last writer, since a node that restarts on its log takes the entities over.
        """
        if (store, stream) not in self._notes:
            note = None
            if (end := self._ends.get((store, stream))) and (signs := [*self._peer_sign(end), *self._later_run(end)]):
                note = f"The log of {stream} ends at {time_text(end.time)}; {', and '.join(signs)}."
            self._notes[store, stream] = note
        return self._notes[store, stream]

    @cached_property
    def _ends(self) -> dict[tuple[LogStore, str], _StreamEnd]:
        streams = ((store, stream) for store in self._stores for stream in store.streams())
        return {stream: end for stream in streams if (end := _end_of(*stream))}

    def _peer_sign(self, end: _StreamEnd) -> list[str]:
        """Return a phrase on what a peer recorded about this incarnation, unless something later contradicts it."""
        records = [r for r in self._records_about(end.node) if incarnation_of(r.key) == end.node]
        for r in records:
            if r.after == DEAD:
                return [f"{name_of(r.node)} recorded it as dead at {time_text(r.time)}"]
        for r in records:
            if r.event[TAG_FIELD] == Departed.__name__:
                return [f"{name_of(r.node)} recorded at {time_text(r.time)} that it {r.event['how']}"]
        last = max(records, key=lambda r: r.time, default=None)
        if last is None or last.after == RECOVERED or last.time < end.time:
            return []
        verdict = "silent" if last.after == SUSPECT else last.after
        return [f"{name_of(last.node)} recorded it as {verdict} at {time_text(last.time)}"]

    def _later_run(self, end: _StreamEnd) -> list[str]:
        """Return a phrase on the first incarnation of the same name that started after the stream's end, if any did."""
        known = {other.node for other in self._ends.values()} | {r.key for r in self._records_about(end.node)}
        after = max(end.time, _started_at(end.node))
        starts = [start for node in known if _can_replace(node, end.node) and (start := _started_at(node)) > after]
        return [f"a later node named {node_name_of(end.node)} started at {time_text(min(starts))}"] if starts else []

    def _records_about(self, node: str) -> list[StoredRecord]:
        """Return the applied records of the peer machine about any rank or incarnation of a node."""
        if (name := node_name_of(node)) not in self._peer_records:
            found = self._peer_records[name] = []
            for store in self._stores:
                with suppress(LogError):  # A log that cannot be read to its end may hide that the peer came back.
                    found += [r for r in read_store(store, [name]) if _is_about(r, name)]
        return self._peer_records[name]


def _is_about(record: StoredRecord, name: str) -> bool:
    is_of_peer = record.machine == PEER.name and node_name_of(record.key) == name
    return is_of_peer and record.verdict == APPLIED and record.event[TAG_FIELD] != Restarted.__name__


def _end_of(store: LogStore, stream: str) -> _StreamEnd | None:
    """Return the end of a stream, or None if the stream is empty or its end cannot be read."""
    with suppress(LogError):
        snapshot_seq = max(store.snapshots(stream), default=None)
        after = store.before_last_batch(stream) if isinstance(store, SqlLog) else snapshot_seq or 0
        batches = deque(store.batches(stream, after), maxlen=1)
        last = decode_batch(store, batches[0], UNDECODED_EVENTS)[-1] if batches else None
        # A node that has started but recorded nothing may show only in a snapshot.
        if snapshot_seq is not None and (last is None or snapshot_seq >= last.seq):
            snapshot = read_snapshot(store, stream, snapshot_seq)
            if last is None or snapshot.node != last.node:
                return _StreamEnd(snapshot.node, snapshot.time)
        return _StreamEnd(last.node, last.time) if last else None
    return None


def _can_replace(one: str, other: str) -> bool:
    """Return whether two incarnations have the same name, and are not different ranks that run side by side."""
    if is_rank(one) and is_rank(other):
        return name_of(one) == name_of(other)
    return node_name_of(one) == node_name_of(other)


def _started_at(node: str) -> float:
    """Return when a live incarnation started. Its number is that time in microseconds."""
    number = incarnation_of(node).partition("#")[2]
    return int(number) / 1e6 if number.isdecimal() else 0.0
