"""The timers of waiting entities: when each one's deadline passes, and when what it owes is sent again."""

import math
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush, heapreplace

from msgspec import Struct
from msgspec.structs import replace

MIN_DEADLINE_S = 0.001
"""The shortest deadline, unless a machine has exact deadlines.

Without a minimum, a state that expires at once into itself would never let time pass.
"""
MAX_RESEND_BACKOFF = 8
"""The pause between re-sends doubles up to this multiple of the first."""


class TimerEntry(Struct, order=True, gc=False):
    """One entity's deadline and next re-send. It is also the heap's entry, which saves memory."""

    queued_at: float
    """The time by which the heap orders it. This is never after `deadline_at` or `resend_at`, but may be earlier."""
    seq: int
    machine: str
    """The name of the entity's machine. For the timer of an enclosing state, the engine adds that state's name."""
    key: str
    deadline_at: float
    deadline_s: float
    resend_at: float
    resend_s: float
    """The current pause between re-sends."""


class Timers:
    """A heap of timers, with at most one live entry for each entity.

    Most timers are moved later or cancelled before they are due. Neither touches the heap: an entry is put right, or
    dropped, when it reaches the top.
    """

    def __init__(self, machines: Iterable[str], resend_s: float, exact: Iterable[str]) -> None:
        """`exact` names the machines whose deadlines may be shorter than `MIN_DEADLINE_S`."""
        self.earliest = math.inf
        """A time before which no timer is due."""
        self._resend_s = resend_s
        self._exact = frozenset(exact)
        self._entries: dict[str, dict[str, TimerEntry]] = {name: {} for name in machines}
        self._heap: list[TimerEntry] = []
        self._compact_above = 1024

    def arm(self, machine: str, key: str, seq: int, now: float, since: float, deadline_s: float, resend: bool) -> None:
        """Set an entity's deadline, which counts from `since`, and if `resend` its first re-send. They replace any
        earlier ones.
        """
        deadline_at = since + (deadline_s if deadline_s > MIN_DEADLINE_S or machine in self._exact else MIN_DEADLINE_S)
        resend_at = now + self._resend_s if resend else math.inf
        due = resend_at if resend_at < deadline_at else deadline_at
        timer = self._entries[machine].get(key)
        if timer is not None and timer.queued_at <= due:
            timer.deadline_at = deadline_at
            timer.deadline_s = deadline_s
            timer.resend_at = resend_at
            timer.resend_s = self._resend_s
        elif due < math.inf:
            self._push(TimerEntry(due, seq, machine, key, deadline_at, deadline_s, resend_at, self._resend_s))

    def deadline_at(self, machine: str, key: str) -> float:
        timer = self._entries[machine].get(key)
        return math.inf if timer is None else timer.deadline_at

    def is_resending(self, machine: str, key: str) -> bool:
        timer = self._entries[machine].get(key)
        return timer is not None and timer.resend_at < math.inf

    def start_resending(self, machine: str, key: str, seq: int, now: float) -> None:
        """Set an entity's first re-send, and leave its deadline as it is."""
        resend_at, entries = now + self._resend_s, self._entries[machine]
        timer = entries.get(key) or TimerEntry(math.inf, seq, machine, key, math.inf, math.inf, math.inf, 0)
        if timer.queued_at > resend_at:
            self._push(timer := replace(timer, queued_at=resend_at))
        timer.resend_at, timer.resend_s = resend_at, self._resend_s

    def cancel(self, machine: str, key: str) -> None:
        self._entries[machine].pop(key, None)

    def due(self, now: float) -> Iterator[tuple[TimerEntry, bool]]:
        """Yield each timer that is due, with True for its deadline or False for a re-send.

        The caller may arm and cancel timers in between. `earliest` is brought up to date at the end.
        """
        heap = self._heap
        # Tidying a little ahead spares the driver empty wake-ups. Entries that are further out may yet move again.
        while heap and heap[0].queued_at <= now + self._resend_s:
            timer = heap[0]
            due = min(timer.deadline_at, timer.resend_at)
            if self._entries[timer.machine].get(timer.key) is not timer:
                heappop(heap)
            elif due == math.inf:
                self.cancel(timer.machine, timer.key)
            elif due > timer.queued_at:
                timer.queued_at = due
                heapreplace(heap, timer)
            elif due > now:
                break
            elif timer.deadline_at <= now:
                timer.deadline_at = math.inf
                yield timer, True
            else:
                timer.resend_s = min(2 * timer.resend_s, MAX_RESEND_BACKOFF * self._resend_s)
                timer.resend_at = now + timer.resend_s
                yield timer, False
        self.earliest = heap[0].queued_at if heap else math.inf

    def resend_now(self, machines: Iterable[str], now: float) -> None:
        """Make every re-send of these machines' entities due at once, and start its back-off afresh."""
        for entries in (self._entries[machine] for machine in machines):
            for key, timer in entries.items():
                if timer.resend_at < math.inf:
                    due = min(now, timer.deadline_at)
                    entries[key] = replace(timer, queued_at=due, resend_at=now, resend_s=self._resend_s / 2)
                    heappush(self._heap, entries[key])
                    self.earliest = min(self.earliest, due)

    def postpone_deadlines(self, machines: Iterable[str], seconds: float) -> None:
        for machine in machines:
            for timer in self._entries[machine].values():
                timer.deadline_at += seconds

    def _push(self, timer: TimerEntry) -> None:
        self._entries[timer.machine][timer.key] = timer
        heappush(self._heap, timer)
        if timer.queued_at < self.earliest:
            self.earliest = timer.queued_at
        if len(self._heap) > self._compact_above:
            self._compact()

    def _compact(self) -> None:
        """Drop the cancelled entries from the heap. The list stays the same object, because `due` may be using it."""
        self._heap[:] = [timer for entries in self._entries.values() for timer in entries.values()]
        heapify(self._heap)
        self._compact_above = 1024 + 2 * len(self._heap)
