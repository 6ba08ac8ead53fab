"""The order in which the writes to one peer are sent."""

import heapq
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterable
from itertools import count
from typing import Generic, TypeVar

W = TypeVar("W", bound=Hashable)
P = TypeVar("P")


class WriteQueue(Generic[W, P]):
    """The unsent parts of writes. It is not thread-safe.

    Half of the bytes go to the oldest write, and half to the write of the smallest room. So a small room does not wait
    for a large one, a large one is never starved, and rooms of one size finish one after another. A room's size is
    what it had in the queue when the write was added.
    """

    def __init__(self) -> None:
        self.parts = self.bytes = 0
        self._writes: OrderedDict[W, tuple[int, deque[tuple[P, int]]]] = OrderedDict()
        """Each write's ticket and its parts, oldest first."""
        self._by_size: list[tuple[int, int, W]] = []
        """A heap of the writes. Those that have left the queue are dropped from it later."""
        self._room_bytes: Counter[int] = Counter()
        self._arrivals = count()
        self._lead_of_oldest = 0
        """How many more bytes have been taken in the turns of the oldest write than in those of the smallest."""

    def add(self, write: W, ticket: int, parts: Iterable[tuple[P, int]]) -> int:
        """Queue a write's parts, each with its size. Return how many bytes its room now has in the queue."""
        self._writes[write] = ticket, (queued := deque(parts))
        self._count(ticket, len(queued), sum(size for _, size in queued))
        heapq.heappush(self._by_size, (self._room_bytes[ticket], next(self._arrivals), write))
        return self._room_bytes[ticket]

    def take(self) -> tuple[W, P] | None:
        """Remove the part whose turn it is, and return it with its write. Return None if the queue is empty."""
        if not self._writes:
            return None
        is_oldests_turn = self._lead_of_oldest < 0
        write = next(iter(self._writes)) if is_oldests_turn else self._by_size[0][2]
        part, size = self._take_part(write)
        self._lead_of_oldest += size if is_oldests_turn else -size
        return write, part

    def take_small(self, max_room_bytes: int) -> tuple[W, P] | None:
        """Like `take`, but take from the smallest room, and only if it is no larger than that."""
        if self.smallest_room_bytes > max_room_bytes:
            return None
        write = self._by_size[0][2]
        return write, self._take_part(write)[0]

    @property
    def smallest_room_bytes(self) -> float:
        return self._by_size[0][0] if self._by_size else math.inf

    def writes(self) -> list[W]:
        return list(self._writes)

    def discard(self, write: W) -> None:
        """Remove what is left of a write, if anything."""
        if (queued := self._writes.pop(write, None)) is None:
            return
        ticket, parts = queued
        self._count(ticket, -len(parts), -sum(size for _, size in parts))
        if len(self._by_size) > 2 * len(self._writes):
            self._by_size = sorted(entry for entry in self._by_size if entry[2] in self._writes)
        while self._by_size and self._by_size[0][2] not in self._writes:
            heapq.heappop(self._by_size)

    def _take_part(self, write: W) -> tuple[P, int]:
        ticket, parts = self._writes[write]
        part, size = parts.popleft()
        self._count(ticket, -1, -size)
        if not parts:
            self.discard(write)
        return part, size

    def _count(self, ticket: int, parts: int, size: int) -> None:
        self.parts += parts
        self.bytes += size
        self._room_bytes[ticket] += size
        if not self._room_bytes[ticket]:
            del self._room_bytes[ticket]
