"""The in-memory log of a node that was given no path."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Iterator, Sequence

from .store import SNAPSHOT_EVERY_BYTES, Position, RecordBatch

RING_BYTES = 4 * 2**20
_FOLLOWER_BYTES = 256 * 2**20
"""The most that is kept in addition for a follower that is behind."""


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
        self._positions: dict[str, Position] = {}
        self._remaining_bytes = limit_bytes

    def append(self, batches: Sequence[RecordBatch]) -> None:
        for batch in batches:
            self._batches.append(batch)
            self._remaining_bytes -= len(batch.payload)
        while self._remaining_bytes < 0 and len(self._batches) > 1 and not self._is_oldest_needed():
            self._remaining_bytes += len(self._batches.popleft().payload)

    def add_snapshot(self, stream: str, seq: int, payload: bytes, span_bytes: int) -> None:
        self._snapshots[seq] = payload

    def streams(self) -> list[str]:
        return [self._batches[0].stream] if self._batches else []

    def truncated_through(self, stream: str) -> int:
        return self._batches[0].first_seq - 1 if self._batches else 0

    def batches(self, stream: str, after: int = 0, topics: Collection[bytes] | None = None) -> Iterator[RecordBatch]:
        batches = list(self._batches)
        return iter(batches[bisect_right(batches, after, key=lambda batch: batch.last_seq) :])

    def snapshots(self, stream: str) -> list[int]:
        return list(self._snapshots)

    def snapshot(self, stream: str, seq: int) -> bytes:
        return self._snapshots[seq]

    def positions(self, stream: str) -> dict[str, Position]:
        return dict(self._positions)

    def save_position(self, stream: str, follower: str, position: Position | None) -> None:
        if position is None:
            self._positions.pop(follower, None)
        else:
            self._positions[follower] = position

    def close(self) -> None:
        """Do nothing. The batches stay readable, so a node can be dumped after it has closed."""

    def _is_oldest_needed(self) -> bool:
        oldest = self._batches[0]
        return any(
            oldest.first_seq - 1 <= p.seq < oldest.last_seq
            and -self._remaining_bytes <= min(p.keep_bytes, _FOLLOWER_BYTES)
            for p in self._positions.values()
        )
