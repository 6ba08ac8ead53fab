"""Decides when each request of a trace is sent. A session's turn waits for the turn before it."""

import heapq
import math

import numpy as np

from ..traces.trace import Trace


class Arrivals:
    """The requests that are still to be sent. Times are in seconds from the start of the run.

    With a concurrency, the trace's times are ignored, and a session counts as in progress while its user thinks.
    """

    def __init__(self, trace: Trace, concurrency: int | None) -> None:
        if concurrency is not None and concurrency < 1:
            raise ValueError(f"a concurrency is at least 1, not {concurrency}")
        self._trace, self._concurrency = trace, concurrency
        self._followers = trace.later_turns()
        is_first = np.ones(len(trace), bool)
        is_first[[row for rows in self._followers.values() for row in rows]] = False
        self._firsts, self._next_first = np.flatnonzero(is_first), 0
        self._ready: list[tuple[float, int]] = []
        """A heap of the time and the row of each turn whose earlier turn has ended."""
        self.in_progress = 0
        self._awaited = 0

    @property
    def depends_on_endings(self) -> bool:
        """Whether a request's end could bring the next arrival forward."""
        return self._awaited > 0 or self._concurrency is not None

    def next(self, now_s: float) -> tuple[float, int] | None:
        """Return the time and the row of the next request, or None if none can be sent before another has ended."""
        limit, options = self._concurrency, self._ready[:1]
        if limit is not None and self.in_progress >= limit:
            return None
        if self._next_first < len(self._firsts):
            row = self._firsts.item(self._next_first)
            if limit is None:
                options.append((self._trace.time_s.item(row), row))
            elif self.in_progress + len(self._ready) < limit:
                options.append((now_s, row))
        return min(options, default=None)

    def sent(self, row: int) -> None:
        """Note that the request which `next` returned has been sent."""
        if self._ready and self._ready[0][1] == row:
            heapq.heappop(self._ready)
        else:
            self._next_first += 1
        self.in_progress += 1
        self._awaited += row in self._followers

    def ended(self, row: int, at_s: float) -> None:
        """Note that a request has ended, whether or not it failed."""
        self.in_progress -= 1
        self._awaited -= row in self._followers
        for turn in self._followers.get(row, ()):
            think_s, recorded_s = self._trace.think_s.item(turn), self._trace.time_s.item(turn)
            if not math.isnan(think_s):
                heapq.heappush(self._ready, (at_s + think_s, turn))
            else:
                heapq.heappush(self._ready, (at_s if self._concurrency else max(at_s, recorded_s), turn))
