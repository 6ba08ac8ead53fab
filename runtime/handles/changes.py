"""The handles that changed since their owner last asked."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

from ..core import Host

UNREAD_LIMIT = 10_000
"""Handles that are kept for the first read. A program that never asks must not grow for it."""
UNREAD_BYTES = 64 * 2**20
"""Of the results and metadata that those handles hold."""
COLLECTED_BYTES = 4 * 2**20
"""The same for handles whose owner has had the outcome from `wait`, and so is unlikely to ask."""

T = TypeVar("T")


class _Budget(Generic[T]):
    """Handles in order of age, with the bytes that each holds."""

    def __init__(self) -> None:
        self._sizes: OrderedDict[T, int] = OrderedDict()
        self._total = 0

    def add(self, handle: T, size: int) -> None:
        self._total += size - self._sizes.get(handle, 0)
        self._sizes[handle] = size

    def discard(self, handle: T) -> None:
        self._total -= self._sizes.pop(handle, 0)

    def clear(self) -> None:
        self._sizes.clear()
        self._total = 0

    def take_excess(self, limit_bytes: int) -> Iterator[T]:
        """Removes and yields the oldest until the rest fit. The newest always stays."""
        while len(self._sizes) > 1 and (self._total > limit_bytes or len(self._sizes) > UNREAD_LIMIT):
            self.discard(oldest := next(iter(self._sizes)))
            yield oldest


class Changes(Generic[T]):
    def __init__(self, host: Host) -> None:
        self._host = host
        self._changed: dict[T, None] = {}
        self._unread = _Budget[T]()
        self._collected = _Budget[T]()
        self._ever_read = self._interrupted = False

    def add(self, handle: T, size: int = 0) -> None:
        """`size` is the bytes that would be freed if the handle were dropped."""
        self._changed[handle] = None
        if self._ever_read:
            self._host.waits.wake(self)
            return
        if size:
            self._unread.add(handle, size)
            for oldest in self._unread.take_excess(UNREAD_BYTES):
                self.discard(oldest)
        if len(self._changed) > 2 * UNREAD_LIMIT:
            for oldest in list(self._changed)[:-UNREAD_LIMIT]:
                self.discard(oldest)

    def collected(self, handle: T, size: int) -> None:
        """Notes that the handle's owner has had its outcome, so that it need not be kept for long."""
        if size or self._ever_read:
            with self._host.lock:
                if handle in self._changed:
                    self._unread.discard(handle)
                    self._collected.add(handle, size)
                    for oldest in self._collected.take_excess(UNREAD_BYTES if self._ever_read else COLLECTED_BYTES):
                        self.discard(oldest)

    def interrupt(self) -> None:
        """The next `take` returns at once, even with nothing."""
        self._interrupted = True
        self._host.waits.wake(self)

    def discard(self, handle: T) -> None:
        if handle in self._changed:
            del self._changed[handle]
            self._unread.discard(handle)
            self._collected.discard(handle)

    def peek(self) -> list[T]:
        return list(self._changed)

    def take(self, timeout: float | None) -> list[T]:
        self._ever_read = True
        if not self._changed:
            self._host.driver.note_poll()
            if timeout != 0:
                self._host.waits.wait(self, self.has_any, timeout)
        return self._take_now()

    async def take_async(self, timeout: float | None) -> list[T]:
        self._ever_read = True
        await self._host.waits.wait_async(self, self.has_any, timeout)
        return self._take_now()

    def _take_now(self) -> list[T]:
        with self._host.lock:
            changed, self._changed, self._interrupted = self._changed, {}, False
            if changed and not self._host.is_forked_copy:
                self._unread.clear()
                self._collected.clear()
            elif self._host.is_closed or (self._host.deposed and self._host.durable):
                self._host.check_open()
        return list(changed)

    def has_any(self) -> bool:
        return bool(self._changed) or self._interrupted
