"""Bounds the queue inside an engine, so that under overload requests wait at the coordinator instead.

There they are served by priority, go to whichever worker is free first, and can be refused early. An engine's capacity
is not known, so the bound follows how long its attempts take to their first token.
"""

import math

FIRST_LIMIT, LOWEST_LIMIT = 16, 8
TARGET_SHARE = 0.25
"""The share of a request's `max_wait` that it should take at most from its dispatch to its first token."""


class EngineQueue:
    """The attempts with a `max_wait` that are waiting for one worker, and the most that it should have."""

    __slots__ = ("length", "limit")

    def __init__(self) -> None:
        self.length = 0
        self.limit = FIRST_LIMIT

    def adapt(self, waited_s: float, max_wait_s: float) -> None:
        """Adjust the limit to the time that an attempt has taken to its first token. It has left the queue."""
        length, target_s = self.length + 1, TARGET_SHARE * max_wait_s
        if waited_s > target_s:
            self.limit = max(LOWEST_LIMIT, min(self.limit, math.ceil(length * target_s / waited_s)))
        elif 2 * length > self.limit:  # A short queue says nothing of how quickly a longer one would move.
            self.limit += 1
