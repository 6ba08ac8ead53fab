"""The timed actions of a fuzzed loop."""

from collections.abc import Callable, Iterable, Iterator
from heapq import heappop, heappush
from itertools import count
from typing import TypeVar

from ...runtime import Node

T = TypeVar("T")
Action = Callable[[], object]

_ROUNDING_S = 1e-9
"""How early a wait can end, because a node's clock is the world's clock plus a skew."""


class Schedule:
    """The actions that a loop will run later, by its node's clock. It is true while any is left."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._planned: list[tuple[float, int, Action]] = []
        self._serials = count()

    def __bool__(self) -> bool:
        return bool(self._planned)

    def add(self, seconds: float, action: Action) -> None:
        """Plan an action for that many seconds from now."""
        heappush(self._planned, (self._node.now() + seconds, next(self._serials), action))

    def idle_s(self) -> float | None:
        """Return the seconds until the next action is due, or None if there is none."""
        return max(0, self._planned[0][0] - self._node.now()) if self._planned else None

    def serve(self, changes: Callable[[float | None], Iterable[T]], follow: Callable[[T], None]) -> None:
        """Loop for ever: call `follow` with whatever `changes(timeout)` returns, and run the actions that are due."""
        while True:
            for changed in changes(self.idle_s()):
                follow(changed)
            for action in self.take_due():
                action()

    def take_due(self) -> Iterator[Action]:
        while self._planned and self._planned[0][0] <= self._node.now() + _ROUNDING_S:
            yield heappop(self._planned)[2]
