"""The handles that changed since their owner last asked."""

from typing import Generic, TypeVar

from ..hosting.host import Host

UNREAD_LIMIT = 10_000
"""Kept before the first read. A program that never asks must not grow for it."""

T = TypeVar("T")


class Changes(Generic[T]):
    def __init__(self, host: Host) -> None:
        self._host = host
        self._changed: dict[T, None] = {}
        self._ever_read = self._interrupted = False

    def add(self, handle: T) -> None:
        self._changed[handle] = None
        if self._ever_read:
            self._host.waits.wake(self)
        elif len(self._changed) > 2 * UNREAD_LIMIT:
            self._changed = dict.fromkeys(list(self._changed)[-UNREAD_LIMIT:])

    def interrupt(self) -> None:
        """The next `take` returns at once, even with nothing."""
        self._interrupted = True
        self._host.waits.wake(self)

    def discard(self, handle: T) -> None:
        self._changed.pop(handle, None)

    def take(self, timeout: float | None) -> list[T]:
        self._ever_read = True
        if not self._changed:
            self._host.driver.polled()
            if timeout != 0:
                self._host.waits.until(self, self.has_any, timeout)
        return self._take_now()

    async def take_async(self, timeout: float | None) -> list[T]:
        self._ever_read = True
        await self._host.waits.until_async(self, self.has_any, timeout)
        return self._take_now()

    def _take_now(self) -> list[T]:
        with self._host.lock:
            changed, self._changed, self._interrupted = self._changed, {}, False
            if not changed and (self._host.closed or (self._host.deposed and self._host.durable)):
                self._host.check_open()
        return list(changed)

    def has_any(self) -> bool:
        return bool(self._changed) or self._interrupted
