"""Registers pools with a library that cannot take ranges which overlap, as Mooncake and NIXL cannot."""

import threading
from collections import deque
from collections.abc import Callable

from .memory import Memory
from .plugin import UnavailableError

Pin = Callable[[range, Memory], Callable[[], object]]
"""Registers addresses of a pool and returns what unregisters them, or raises `UnavailableError`."""


class PinnedRanges:
    """The ranges of addresses that a library has registered. Pools in the same memory share one range."""

    def __init__(self, library: str, pin: Pin) -> None:
        self.has_had_rooms = False
        """Whether peers may hold the keys of the ranges, so that no range can be replaced by a wider one."""
        self._library, self._pin = library, pin
        self._lock = threading.Lock()
        self._spans: dict[Memory, list[range]] = {}
        """The addresses of each pool."""
        self._unpinners: dict[range, Callable[[], object]] = {}
        self._to_release: deque[Memory] = deque()
        """Pools that the library has yet to unregister.

        They stay allocated until then, or it would mistake a new pool at the same address for the old one.
        """

    def add(self, memory: Memory) -> None:
        """Register a pool. This blocks."""
        spans = [range(address, address + length) for address, length in memory.regions()]
        with self._lock:
            self._release()
            try:
                for span in spans:
                    self._cover(span, memory)
                self._spans[memory] = spans
            finally:
                self._unpin_unused()

    def remove(self, memory: Memory) -> None:
        """Unregister a pool on another thread."""
        self._to_release.append(memory)
        threading.Thread(target=self._lock_and_release, name="kvratchet-unpin", daemon=True).start()

    def close(self, *, unpin: bool) -> None:
        """Forget all pools. With `unpin`, unregister them first."""
        with self._lock:
            for unpinner in self._unpinners.values() if unpin else ():
                unpinner()
            self._unpinners.clear()
            self._spans.clear()

    def _lock_and_release(self) -> None:
        with self._lock:
            self._release()

    def _release(self) -> None:
        while self._to_release:
            memory = self._to_release.popleft()  # It stays allocated until it is unpinned.
            self._spans.pop(memory, None)
            self._unpin_unused()

    def _cover(self, span: range, memory: Memory) -> None:
        """Register these addresses, as one range with those that they overlap."""
        overlapped = [pinned for pinned in self._unpinners if _overlap(pinned, span)]
        whole = range(min(r.start for r in (span, *overlapped)), max(r.stop for r in (span, *overlapped)))
        if whole in self._unpinners:
            return
        if overlapped and self.has_had_rooms:
            raise UnavailableError(
                f"pool {memory.name!r} overlaps another, so {self._library} needs it before the first room opens"
            )
        for old in overlapped:
            self._unpinners.pop(old)()
        try:
            self._unpinners[whole] = self._pin(whole, memory)
        except UnavailableError:
            self._unpinners |= {old: self._pin(old, memory) for old in overlapped}
            raise

    def _unpin_unused(self) -> None:
        used = [span for spans in self._spans.values() for span in spans]
        for pinned in [pinned for pinned in self._unpinners if not any(_overlap(pinned, span) for span in used)]:
            self._unpinners.pop(pinned)()


def _overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop
