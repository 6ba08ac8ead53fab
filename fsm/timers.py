"""When each waiting entity's deadline passes, and when what it owes is sent again."""

import math
from collections.abc import Iterable
from heapq import heapify, heappop, heappush

from msgspec import Struct
from msgspec.structs import replace

MIN_DEADLINE_S = 0.001
"""A state that expires at once into itself must not keep the engine in one instant for ever."""
MAX_RESEND_BACKOFF = 8
"""The pause between re-sends doubles up to this multiple of the first."""


class TimerEntry(Struct, order=True, gc=False):
    """One entity's timers. It is its own heap entry, to keep an entity small."""

    queued_at: float
    """Its place in the heap: never after either time below, but possibly before both."""
    seq: int
    machine: str
    key: str
    deadline_at: float
    deadline_s: float
    resend_at: float
    resend_s: float


class Timers:
    """Most timers are moved later or cancelled before they are due, so both are done without the heap."""

    def __init__(self, machines: Iterable[str], resend_s: float) -> None:
        self.earliest = math.inf
        """Nothing is due before this."""
        self._resend_s = resend_s
        self._waits: dict[str, dict[str, TimerEntry]] = {name: {} for name in machines}
        self._heap: list[TimerEntry] = []
        self._compact_above = 1024

    def arm(self, machine: str, key: str, seq: int, now: float, deadline_s: float, resend: bool) -> None:
        deadline_at = now + (deadline_s if deadline_s > MIN_DEADLINE_S else MIN_DEADLINE_S)
        resend_at = now + self._resend_s if resend else math.inf
        due = resend_at if resend_at < deadline_at else deadline_at
        waits = self._waits[machine]
        wait = waits.get(key)
        if wait is not None and wait.queued_at <= due:
            wait.deadline_at = deadline_at
            wait.deadline_s = deadline_s
            wait.resend_at = resend_at
            wait.resend_s = self._resend_s
        elif due < math.inf:
            wait = waits[key] = TimerEntry(due, seq, machine, key, deadline_at, deadline_s, resend_at, self._resend_s)
            heappush(self._heap, wait)
            if due < self.earliest:
                self.earliest = due
            if len(self._heap) > self._compact_above:
                self._compact()

    def cancel(self, machine: str, key: str) -> None:
        self._waits[machine].pop(key, None)

    def pop_due(self, now: float) -> tuple[TimerEntry, bool] | None:
        """The next wait that is due, and whether for its deadline or, if not, for a re-send."""
        heap = self._heap
        # Tidying a little ahead spares the driver empty wake-ups. Further out, entries may yet move again.
        while heap and heap[0].queued_at <= now + self._resend_s:
            wait = heap[0]
            if self._waits[wait.machine].get(wait.key) is not wait:
                heappop(heap)
                continue
            due = min(wait.deadline_at, wait.resend_at)
            if due > wait.queued_at:
                self._requeue_first(due)
            elif due > now:
                break
            elif wait.deadline_at <= now:
                wait.deadline_at = math.inf
                return wait, True
            else:
                wait.resend_s = min(2 * wait.resend_s, MAX_RESEND_BACKOFF * self._resend_s)
                wait.resend_at = now + wait.resend_s
                return wait, False
        self.earliest = heap[0].queued_at if heap else math.inf
        return None

    def resend_now(self, machines: Iterable[str], now: float) -> None:
        """What their entities owe goes again at once, and its pauses start afresh."""
        for waits in (self._waits[machine] for machine in machines):
            for key, wait in waits.items():
                if wait.resend_at < math.inf:
                    due = min(now, wait.deadline_at)
                    waits[key] = replace(wait, queued_at=due, resend_at=now, resend_s=self._resend_s / 2)
                    heappush(self._heap, waits[key])
                    self.earliest = min(self.earliest, due)

    def postpone_deadlines(self, seconds: float) -> None:
        for wait in self._heap:
            wait.deadline_at += seconds

    def _requeue_first(self, due: float) -> None:
        wait = heappop(self._heap)
        if due < math.inf:
            wait.queued_at = due
            heappush(self._heap, wait)
        else:
            self.cancel(wait.machine, wait.key)

    def _compact(self) -> None:
        self._heap = [wait for waits in self._waits.values() for wait in waits.values()]
        heapify(self._heap)
        self._compact_above = 1024 + 2 * len(self._heap)
