"""Where simulated nodes keep their logs. A node's disk outlives its crashes."""

import math
import os
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager

from ..events.log.locations import Location, display_location, is_url, open_log
from ..events.log.memory_log import RING_BYTES, MemoryLog
from ..events.log.reading import read_store
from ..events.log.sql_log import SqlLog
from ..events.log.store import SNAPSHOT_EVERY_BYTES, Digest, LogError, LogStore, RecordBatch

_LAST_SIMULATED = 10**9
"""A live incarnation is a time in microseconds."""


class Disk:
    def __init__(self, node: str, store: LogStore, digest: Digest) -> None:
        self.name = f"the log of {node}"
        self.is_indexed, self.snapshot_every_bytes = store.is_indexed, store.snapshot_every_bytes
        self.failures = 0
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

    def streams(self) -> list[str]:
        return self._store.streams()

    def truncated_through(self, stream: str) -> int:
        return self._store.truncated_through(stream)

    def batches(self, stream: str, after: int = 0, topics: Collection[bytes] | None = None) -> Iterator[RecordBatch]:
        return self._store.batches(stream, after, topics)

    def snapshots(self, stream: str) -> list[int]:
        return self._store.snapshots(stream)

    def snapshot(self, stream: str, seq: int) -> bytes:
        return self._store.snapshot(stream, seq)

    def close(self) -> None:
        pass

    def _check_works(self) -> None:
        if self.failures:
            raise LogError(f"{self.name}: cannot write the log: the disk has failed")


class Disks:
    def __init__(self, path: Location | None) -> None:
        self._path = path
        self.digest = Digest()
        self.forgetful: set[str] = set()
        """Nodes that keep only a ring, since nobody will read their past."""
        self.snapshot_every_bytes = SNAPSHOT_EVERY_BYTES
        self._file = None if path is None else _create(path)
        self._disks: dict[str, Disk] = {}

    def of(self, node: str) -> Disk:
        if node not in self._disks:
            limit_bytes = RING_BYTES / 16 if node in self.forgetful else math.inf
            store = self._file or MemoryLog(limit_bytes, self.snapshot_every_bytes)
            self._disks[node] = Disk(node, store, self.digest)
        return self._disks[node]

    @contextmanager
    def readable(self) -> Generator[list[LogStore]]:
        if self._path is None:
            yield [self._disks[node] for node in sorted(self._disks.keys() - self.forgetful)]
        else:
            with closing(open_log(self._path, "read")) as store:
                yield [store]

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _create(path: Location) -> SqlLog:
    """Replaces an earlier simulation's log, which its seed can make again, and nothing else."""
    if is_url(path) or (os.path.isfile(path) and os.path.getsize(path)):
        with closing(open_log(path, "write" if is_url(path) else "read")) as old:
            incarnations = (int(record.node.partition("#")[2]) for record in read_store(old))
            if any(map(old.has_writer, old.streams())) or any(number > _LAST_SIMULATED for number in incarnations):
                raise LogError(f"{display_location(path)}: it is the log of a live node; choose another")
            old.erase()
    return open_log(path, "write")
