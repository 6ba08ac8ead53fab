"""The process's file descriptors: how many are free, and raising the limit on them."""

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
"""A connection each way, and the ZMQ socket of ours."""
SPARE = 32
"""New peers are turned away when fewer than this would be left, so that those we have can still be served."""

SHORTAGE_S = 1
"""Many handshakes at once cause a shortage that passes. One that lasts this long is real."""

_PLENTY = 512
_COUNT_EVERY_S = 0.25
_RECOUNT_S = 0.02
_RESERVATION_S = 2
_EXHAUSTED = (errno.EMFILE, errno.ENFILE)


def describe_limit() -> str:
    """Returns the text of the error for a process that has run out."""
    return (
        f"the process is at its limit of {_limits()[0]:,} open files, so it cannot take on more peers;"
        f" each needs {PER_PEER}. Raise the hard limit (ulimit -Hn, RLIMIT_NOFILE)"
    )


class Admission(Enum):
    YES = auto()
    NOT_YET = auto()
    NO = auto()


class Descriptors:
    """Decides whether a connection may be made or let in. Any thread may use it.

    When `accept` finds no free descriptor, ZMQ tries again at once and without end. So connections are turned
    away in their handshake while some are still free, and one is held back in case other code takes the rest.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free = 0
        """At least this many were free at the last count, less those taken since."""
        self._counted_at = -math.inf
        self._counted_all = False
        self._reservations: deque[float] = deque()
        """When each peer was let in that we have not dialled yet."""
        self._short_since = math.inf
        self._reserve: int | None = None
        self._ran_out = False

    def take(self, needed: int, leaving: int) -> bool:
        """Returns whether that many may be opened with `leaving` still free, and if so counts them as open."""
        with self._lock:
            if not self._has(needed + leaving):
                return False
            self._free -= needed
            return True

    def admit(self) -> Admission:
        """Returns whether a new peer may stay. It reserves descriptors for our connection back to the peer."""
        with self._lock:
            now, reservations = time.monotonic(), self._reservations
            while reservations and now - reservations[0] > _RESERVATION_S:
                reservations.popleft()
            if not self._has(SPARE + (PER_PEER - 1) * (len(reservations) + 1)):
                self._short_since = min(self._short_since, now)
                if now - self._short_since < SHORTAGE_S:
                    return Admission.NOT_YET
                self._ran_out = True
                return Admission.NO
            self._free, self._short_since = self._free - 1, math.inf
            reservations.append(now)
            return Admission.YES

    def note_dial(self) -> None:
        """Releases one reservation that `admit` made."""
        with self._lock:
            if self._reservations:
                self._reservations.popleft()

    def note_shortage(self) -> None:
        self._ran_out = True

    def maintain(self) -> bool:
        """Raises the limit ahead of need. Returns whether the process has run out since the last call."""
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
                if self._reserve is None and self._has(SPARE):
                    self._reserve = lowest_free
                else:
                    os.close(lowest_free)
            if self._short_since < math.inf and self._has(2 * SPARE):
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

    def _has(self, wanted: int) -> bool:
        now = time.monotonic()
        age_s = now - self._counted_at
        if age_s > _COUNT_EVERY_S or (self._free < wanted and (age_s > _RECOUNT_S or not self._counted_all)):
            free = _count_free(wanted + _PLENTY)
            while free < wanted + _PLENTY and _double_limit():
                free = _count_free(wanted + _PLENTY)
            self._free, self._counted_at, self._counted_all = free, now, free < wanted + _PLENTY
        return self._free >= wanted


def _limits() -> tuple[int, int]:
    soft, hard = (2**20 if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(resource.RLIMIT_NOFILE))
    return soft, hard


def _count_free(enough: int) -> int:
    """Counts the unused numbers below the soft limit, from the top, until it has found enough.

    Listing /proc/self/fd would need a descriptor, and would wait for the GIL once for each entry.
    """
    free = 0
    for top in range(_limits()[0], 0, -_PLENTY):
        poller = select.poll()
        for number in range(max(0, top - _PLENTY), top):
            poller.register(number, 0)
        free += sum(events == select.POLLNVAL for _, events in poller.poll(0))
        if free >= enough:
            break
    return free


def _double_limit() -> bool:
    """Raises the soft limit, as far as the hard one allows. Returns whether it rose."""
    soft, hard = _limits()
    if soft < hard:
        with suppress(OSError, ValueError):
            _, exact_hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * soft, hard), exact_hard))
            return True
    return False
