"""Where simulated nodes keep their logs. A node's disk outlives its crashes."""

import math
import os
from collections.abc import Generator, Sequence
from contextlib import closing, contextmanager

from ..events.log.locations import Location, display_location, is_url, open_log
from ..events.log.memory_log import RING_BYTES, MemoryLog
from ..events.log.reading import read_store
from ..events.log.sql_log import SqlLog
from ..events.log.store import SNAPSHOT_EVERY_BYTES, Digest, LogError, LogStore, Position, RecordBatch

_LAST_SIMULATED = 10**9
"""The highest incarnation that counts as simulated. A live one is a time in microseconds, and so is larger."""


class Disk:
    """One node's `LogStore`. It adds each batch to the world's digest, and refuses writes under a `FailLog` fault."""

    def __init__(self, node: str, store: LogStore, digest: Digest) -> None:
        self.name = f"the log of {node}"
        self.is_indexed, self.snapshot_every_bytes = store.is_indexed, store.snapshot_every_bytes
        # Reads never fail, so they go straight to the store.
        self.streams, self.batches, self.truncated_through = store.streams, store.batches, store.truncated_through
        self.snapshots, self.snapshot, self.positions = store.snapshots, store.snapshot, store.positions
        self.failures = 0
        """The number of `FailLog` faults on the disk."""
        self._store = store
        self._digest = digest

    def append(self, batches: Sequence[RecordBatch]) -> None:
        self._check_works()
        self._store.append(batches)
        for batch in batches:
            self._digest.add(batch)

    def add_snapshot(self, stream: str, seq: int, payload: bytes, span_bytes: int) -> None:
        self._check_works()
        self._store.add_snapshot(stream, seq, payload, span_bytes)

    def save_position(self, stream: str, follower: str, position: Position | None) -> None:
        self._check_works()
        self._store.save_position(stream, follower, position)

    def close(self) -> None:
        """Do nothing, because the disk outlives the node's incarnation."""

    def _check_works(self) -> None:
        if self.failures:
            raise LogError(f"{self.name}: cannot write the log: the disk has failed")


class Disks:
    """The disks of all nodes. They are in memory, or share one log at `path`."""

    def __init__(self, path: Location | None) -> None:
        self._path = path
        self.digest = Digest()
        """A hash of every record stored, by which two runs can be compared."""
        self.ring_only: set[str] = set()
        """The nodes that keep only their latest records, because nobody will read the rest."""
        self.snapshot_every_bytes = SNAPSHOT_EVERY_BYTES
        self._file = None if path is None else _create(path)
        self._disks: dict[str, Disk] = {}

    def of(self, node: str) -> Disk:
        """Return the disk of a node, and make it if it is new."""
        if node not in self._disks:
            limit_bytes = RING_BYTES / 16 if node in self.ring_only else math.inf
            store = self._file or MemoryLog(limit_bytes, self.snapshot_every_bytes)
            self._disks[node] = Disk(node, store, self.digest)
        return self._disks[node]

    @contextmanager
    def readable(self) -> Generator[list[LogStore]]:
        """Open the stores that hold the nodes' whole logs, for reading."""
        if self._path is None:
            yield [self._disks[node] for node in sorted(self._disks.keys() - self.ring_only)]
        else:
            with closing(open_log(self._path, "read")) as store:
                yield [store]

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _create(path: Location) -> SqlLog:
    """Open an empty log at `path`. Erase an earlier simulation's log, which its seed can make again, but no other."""
    if is_url(path) or (os.path.isfile(path) and os.path.getsize(path)):
        with closing(open_log(path, "write" if is_url(path) else "read")) as old:
            incarnations = (int(record.node.partition("#")[2]) for record in read_store(old))
            if any(map(old.has_writer, old.streams())) or any(number > _LAST_SIMULATED for number in incarnations):
                raise LogError(f"{display_location(path)}: it is the log of a live node; choose another")
            old.erase()
    return open_log(path, "write")
