"""The log of a node that was given no path."""

from collections import deque
from collections.abc import Iterator, Sequence

from .log import Batch

RING_BYTES = 4 * 2**20


class MemoryLog:
    """Keeps the newest batches, up to a number of bytes."""

    name = "the log in memory"

    def __init__(self, limit_bytes: float = RING_BYTES) -> None:
        self._batches: deque[Batch] = deque()
        self._room_bytes = limit_bytes

    def append(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            self._batches.append(batch)
            self._room_bytes -= len(batch.payload)
        while self._room_bytes < 0 and len(self._batches) > 1:
            self._room_bytes += len(self._batches.popleft().payload)

    def streams(self) -> list[str]:
        return sorted({batch.stream for batch in self._batches})

    def batches(self, stream: str) -> Iterator[Batch]:
        return iter([batch for batch in self._batches if batch.stream == stream])

    def close(self) -> None:
        pass
