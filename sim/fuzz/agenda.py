"""What a loop means to do later, by its node's clock."""

from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from itertools import count

from ...runtime import Node

Action = Callable[[], object]

_ROUNDING_S = 1e-9
"""A wait can end this short of its time, since each node's clock is the world's with a skew."""


class Agenda:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._planned: list[tuple[float, int, Action]] = []
        self._serials = count()

    def __bool__(self) -> bool:
        return bool(self._planned)

    def add(self, seconds: float, action: Action) -> None:
        heappush(self._planned, (self._node.now() + seconds, next(self._serials), action))

    def idle_s(self) -> float | None:
        """How long the loop may wait for something else."""
        return max(0, self._planned[0][0] - self._node.now()) if self._planned else None

    def take_due(self) -> Iterator[Action]:
        while self._planned and self._planned[0][0] <= self._node.now() + _ROUNDING_S:
            yield heappop(self._planned)[2]
