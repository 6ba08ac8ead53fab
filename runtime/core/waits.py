"""Who waits for what on one node. Every call that waits, blocking or awaitable, does so here."""

import math
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from .driver import Driver, Wakeable

W = TypeVar("W", bound=Wakeable)


class Waits:
    def __init__(self, driver: Driver, lock: "threading.RLock", has_stopped: Callable[[], bool]) -> None:
        self._driver = driver
        self._lock = lock
        self._has_stopped = has_stopped
        self._waiters: dict[object, dict[Wakeable, None]] = {}

    def until(self, topic: object, ready: Callable[[], object], timeout: float | None) -> bool:
        """`ready` is checked whenever `topic` is woken. False if time ran out or the node stopped."""
        end = None if timeout is None else self._driver.now() + check_timeout(timeout)
        while not isinstance(turn := self._enlist(topic, ready, end, self._driver.waiter), bool):
            waiter, remaining = turn
            try:
                end = end if waiter.wait(remaining) else -math.inf
            finally:
                self._forget(topic, waiter)
        return turn

    async def until_async(self, topic: object, ready: Callable[[], object], timeout: float | None) -> bool:
        end = None if timeout is None else self._driver.now() + check_timeout(timeout)
        await self._driver.sleep_async(0)  # first, so that a loop of these cannot starve other tasks
        while not isinstance(turn := self._enlist(topic, ready, end, self._driver.async_waiter), bool):
            waiter, remaining = turn
            try:
                end = end if await waiter.wait(remaining) else -math.inf
            finally:
                self._forget(topic, waiter)
        return turn

    def wake(self, topic: object) -> None:
        for waiter in self._waiters.pop(topic, ()):
            waiter.wake()

    def wake_all(self) -> None:
        for topic in list(self._waiters):
            self.wake(topic)

    def _enlist(
        self, topic: object, ready: Callable[[], object], end: float | None, new_waiter: Callable[[], W]
    ) -> bool | tuple[W, float | None]:
        """How the wait ends, or else a waiter and the time that is left."""
        with self._lock:
            if ready():
                return True
            remaining = None if end is None else end - self._driver.now()
            if self._has_stopped() or (remaining is not None and remaining <= 0):
                return False
            waiter = new_waiter()
            self._waiters.setdefault(topic, {})[waiter] = None
            return waiter, remaining

    def _forget(self, topic: object, waiter: Wakeable) -> None:
        with self._lock:
            if (waiters := self._waiters.get(topic)) is not None:
                waiters.pop(waiter, None)
                if not waiters:
                    del self._waiters[topic]


def check_timeout(timeout: Any) -> float:
    """What is left of a caller's time may be negative."""
    try:
        if timeout is None or not math.isnan(timeout):
            return math.inf if timeout is None else float(timeout)
    except TypeError:
        pass
    raise ValueError(f"timeout is a number of seconds, or None for no limit, not {timeout!r}")
