"""Collects the handles that have changed since their owner last called `changes()`."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from ..core import Host

UNREAD_LIMIT = 10_000
"""How many handles are kept for the first read. This bounds the memory of a program that never reads."""
UNREAD_BYTES = 64 * 2**20
"""The limit on the results and metadata that those handles hold."""
COLLECTED_BYTES = 4 * 2**20
"""The same limit for handles whose owner has had the outcome from `wait`, and so is unlikely to read them."""

T = TypeVar("T")


class _Budget(Generic[T]):
    """Counts the bytes that some handles hold, and keeps the handles in order of age."""

    def __init__(self) -> None:
        self._sizes: OrderedDict[T, int] = OrderedDict()
        self._total = 0

    def add(self, handle: T, size: int, limit_bytes: int, drop: Callable[[T], None]) -> None:
        """Count a handle, and then remove the oldest and pass them to `drop` until the rest fit. One always stays."""
        self._total += size - self._sizes.get(handle, 0)
        self._sizes[handle] = size
        while len(self._sizes) > 1 and (self._total > limit_bytes or len(self._sizes) > UNREAD_LIMIT):
            self.discard(oldest := next(iter(self._sizes)))
            drop(oldest)

    def discard(self, handle: T) -> None:
        if self._sizes:
            self._total -= self._sizes.pop(handle, 0)

    def clear(self) -> None:
        self._sizes.clear()
        self._total = 0


class Changes(Generic[T]):
    """The handles that have changed since the last `take`, each once, in the order of their first change.

    Until the first `take`, the owner may never read them, so only the newest are kept.
    """

    def __init__(self, host: Host) -> None:
        self._host = host
        self._changed: dict[T, None] = {}
        self._unread = _Budget[T]()
        self._collected = _Budget[T]()
        self._ever_read = self._interrupted = False

    def add(self, handle: T, size: int = 0) -> None:
        """Note that a handle has changed. `size` is the bytes that would be freed if the handle were dropped."""
        self._changed[handle] = None
        if self._ever_read:
            self._host.waits.wake(self)
            return
        if size:
            self._unread.add(handle, size, UNREAD_BYTES, self.discard)
        if len(self._changed) > 2 * UNREAD_LIMIT:
            for oldest in list(self._changed)[:-UNREAD_LIMIT]:
                self.discard(oldest)

    def mark_result_read(self, handle: T, size: int) -> None:
        """Note that the handle's owner has had its outcome, so that the handle need not be kept for long."""
        if size or self._ever_read:
            with self._host.lock:
                if handle in self._changed:
                    self._unread.discard(handle)
                    self._collected.add(
                        handle, size, UNREAD_BYTES if self._ever_read else COLLECTED_BYTES, self.discard
                    )

    def interrupt(self) -> None:
        """Make the next `take` return at once, even if nothing has changed."""
        self._interrupted = True
        self._host.waits.wake(self)

    def discard(self, handle: T) -> None:
        if handle in self._changed:
            del self._changed[handle]
            self._unread.discard(handle)
            self._collected.discard(handle)

    def peek(self) -> list[T]:
        """Return the changed handles without taking them."""
        return list(self._changed)

    def take(self, timeout: float | None) -> list[T]:
        """Return the changed handles and forget them, after waiting up to `timeout` seconds for the first.

        Raises `RuntimeError` if there are none and the node has stopped.
        """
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
        """Return whether `take` would return without waiting."""
        return bool(self._changed) or self._interrupted
