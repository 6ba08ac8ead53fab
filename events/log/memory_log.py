"""The in-memory log of a node that was given no path."""

import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence

from .store import SNAPSHOT_EVERY_BYTES, RecordBatch

RING_BYTES = 4 * 2**20


class MemoryLog:
    """A `LogStore` that keeps the newest batches of one stream in memory, up to `limit_bytes`.

    It asks for snapshots only if it has no limit.
    """

    name = "the log in memory"
    is_indexed = False

    def __init__(self, limit_bytes: float = RING_BYTES, snapshot_every_bytes: float = SNAPSHOT_EVERY_BYTES) -> None:
        self.snapshot_every_bytes = snapshot_every_bytes if limit_bytes == math.inf else math.inf
        self._batches: deque[RecordBatch] = deque()
        self._snapshots: dict[int, bytes] = {}
        self._remaining_bytes = limit_bytes

    def append(self, batches: Sequence[RecordBatch]) -> None:
        for batch in batches:
            self._batches.append(batch)
            self._remaining_bytes -= len(batch.payload)
        while self._remaining_bytes < 0 and len(self._batches) > 1:
            self._remaining_bytes += len(self._batches.popleft().payload)

    def add_snapshot(self, stream: str, seq: int, payload: bytes, span_bytes: int) -> None:
        self._snapshots[seq] = payload

    def streams(self) -> list[str]:
        return [self._batches[0].stream] if self._batches else []

    def truncated_through(self, stream: str) -> int:
        return self._batches[0].first_seq - 1 if self._batches else 0

    def batches(self, stream: str, after: int = 0, topics: Collection[bytes] | None = None) -> Iterator[RecordBatch]:
        return iter([batch for batch in self._batches.copy() if batch.first_seq > after])

    def snapshots(self, stream: str) -> list[int]:
        return list(self._snapshots)

    def snapshot(self, stream: str, seq: int) -> bytes:
        return self._snapshots[seq]

    def close(self) -> None:
        """Do nothing. The batches stay readable, so a node can be dumped after it has closed."""
