"""Counts the process's free file descriptors, and raises the limit on them when they run low."""

import errno
import math
import os
import resource
import select
import threading
import time
from collections import deque
from contextlib import suppress
from enum import Enum, auto

PER_PEER = 3
"""The descriptors that one peer takes: a connection in each direction, and our ZMQ socket for sending."""
SPARE = 32
"""New peers are refused when fewer descriptors than this would be left, so that existing peers can be served."""

SHORTAGE_S = 1
"""How long a shortage must last to be reported. A burst of handshakes causes a shorter one."""

_COUNT_BATCH = 512
"""How many descriptor numbers are polled at once, and how many free ones a count seeks beyond those wanted."""
_COUNT_EVERY_S = 0.25
_RECOUNT_S = 0.02
_RESERVATION_S = 2
_EXHAUSTED = (errno.EMFILE, errno.ENFILE)


def describe_limit() -> str:
    """Return the error message for a process that has run out of descriptors."""
    return (
        f"the process is at its limit of {_limits()[0]:,} open files, so it cannot take on more peers;"
        f" each needs {PER_PEER}. Raise the hard limit (ulimit -Hn, RLIMIT_NOFILE)"
    )


class Admission(Enum):
    """Whether to accept a new peer. `NOT_YET` means that descriptors are short, and to ask again soon."""

    YES = auto()
    NOT_YET = auto()
    NO = auto()


class Descriptors:
    """Decides whether there are enough descriptors to make or accept a connection. Any thread may use it.

    When `accept` finds no free descriptor, ZMQ retries in a busy loop. Connections are therefore refused in their
    handshake while some descriptors are still free, and one is held in reserve in case other code takes the rest.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free = 0
        """A lower bound on the free descriptors at the last count, minus those taken since."""
        self._counted_at = -math.inf
        self._counted_all = False
        self._reservations: deque[float] = deque()
        """The time at which each peer was admitted that we have not yet connected back to."""
        self._short_since = math.inf
        self._reserve: int | None = None
        self._ran_out = False

    def take(self, needed: int, keep_free: int) -> bool:
        """Return whether `needed` can be opened with `keep_free` left over, and if so count them as open."""
        with self._lock:
            if not self._has_free(needed + keep_free):
                return False
            self._free -= needed
            return True

    def admit(self) -> Admission:
        """Decide whether to accept a new peer. If so, reserve descriptors for our connection back to it."""
        with self._lock:
            now, reservations = time.monotonic(), self._reservations
            while reservations and now - reservations[0] > _RESERVATION_S:
                reservations.popleft()
            if not self._has_free(SPARE + (PER_PEER - 1) * (len(reservations) + 1)):
                self._short_since = min(self._short_since, now)
                if now - self._short_since < SHORTAGE_S:
                    return Admission.NOT_YET
                self._ran_out = True
                return Admission.NO
            self._free, self._short_since = self._free - 1, math.inf
            reservations.append(now)
            return Admission.YES

    def note_dial(self) -> None:
        """Release one reservation that `admit` made."""
        with self._lock:
            if self._reservations:
                self._reservations.popleft()

    def note_shortage(self) -> None:
        """Record that the process has run out, for the next `maintain` to report."""
        self._ran_out = True

    def maintain(self) -> bool:
        """Raise the limit ahead of need. Return whether the process has run out since the last call."""
        with self._lock:
            try:
                lowest_free = os.open(os.devnull, os.O_RDONLY)
            except OSError as error:
                if error.errno in _EXHAUSTED and not _double_limit():
                    self._ran_out = True
                    self._release_reserve()
            else:
                if 2 * lowest_free > _limits()[0]:
                    _double_limit()
                if self._reserve is None and self._has_free(SPARE):
                    self._reserve = lowest_free
                else:
                    os.close(lowest_free)
            if self._short_since < math.inf and self._has_free(2 * SPARE):
                self._short_since = math.inf
            ran_out, self._ran_out = self._ran_out, False
            return ran_out

    def close(self) -> None:
        with self._lock:
            self._release_reserve()

    def _release_reserve(self) -> None:
        if self._reserve is not None:
            os.close(self._reserve)
            self._reserve = None

    def _has_free(self, wanted: int) -> bool:
        """Return whether `wanted` descriptors are free. If the last count is stale, recount and raise the limit."""
        now = time.monotonic()
        age_s = now - self._counted_at
        if age_s > _COUNT_EVERY_S or (self._free < wanted and (age_s > _RECOUNT_S or not self._counted_all)):
            free = _count_free(wanted + _COUNT_BATCH)
            while free < wanted + _COUNT_BATCH and _double_limit():
                free = _count_free(wanted + _COUNT_BATCH)
            self._free, self._counted_at, self._counted_all = free, now, free < wanted + _COUNT_BATCH
        return self._free >= wanted


def _limits() -> tuple[int, int]:
    """Return the soft and hard limits on open files, with a large number in place of "unlimited"."""
    soft, hard = (2**20 if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(resource.RLIMIT_NOFILE))
    return soft, hard


def _count_free(enough: int) -> int:
    """Count the unused descriptor numbers below the soft limit, from the top, until `enough` are found.

    Listing /proc/self/fd would need a descriptor, and would wait for the GIL once for each entry.
    """
    free = 0
    for top in range(_limits()[0], 0, -_COUNT_BATCH):
        poller = select.poll()
        for number in range(max(0, top - _COUNT_BATCH), top):
            poller.register(number, 0)
        free += sum(events == select.POLLNVAL for _, events in poller.poll(0))
        if free >= enough:
            break
    return free


def _double_limit() -> bool:
    """Double the soft limit, as far as the hard limit allows. Return whether it rose."""
    soft, hard = _limits()
    if soft < hard:
        with suppress(OSError, ValueError):
            _, exact_hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * soft, hard), exact_hard))
            return True
    return False
