"""Waiting, for threads and for tasks.

A call that waits is written once, as a generator. It yields `host.until(...)` wherever it has to wait, and gets back
whether the condition came true in time. `blocking` makes the method from it, and `awaitable` makes its twin:

    @blocking
    def wait(self, timeout: float | None = None) -> Waiting[bytes]:
        if not (yield self._host.until(self, self._has_ended, timeout)):
            raise TimeoutError(...)
        return self._result

    wait_async = awaitable(wait)
"""

import inspect
import math
import threading
from collections.abc import Callable, Generator
from functools import wraps
from types import CoroutineType
from typing import Any, ParamSpec, TypeVar, get_args

from ...events.real_numbers import is_number
from .driver import Driver, Wakeable

P = ParamSpec("P")
T = TypeVar("T")
W = TypeVar("W", bound=Wakeable)


class Waits:
    """The callers that wait on one node, by topic. A topic is any object that the waiter and the waker both know."""

    def __init__(self, driver: Driver, lock: "threading.RLock", has_stopped: Callable[[], bool]) -> None:
        self._driver = driver
        self._lock = lock
        self._has_stopped = has_stopped
        self._waiters: dict[object, dict[Wakeable, None]] = {}

    def wait(self, topic: object, ready: Callable[[], object], timeout: float | None) -> bool:
        """Block until `ready()` is true, and return False if the time runs out or the node stops first.

        `ready` runs under the node's lock: at once, and again whenever `topic` is woken. A topic that has a method
        `check_can_block` may refuse a wait that could never end.
        """
        end = None if timeout is None else self._driver.now() + check_timeout(timeout)
        while not isinstance(turn := self._add_waiter(topic, ready, end, self._driver.waiter), bool):
            waiter, remaining = turn
            try:
                if (check := getattr(topic, "check_can_block", None)) is not None:
                    check()
                end = end if waiter.wait(remaining) else -math.inf
            finally:
                self._remove_waiter(topic, waiter)
        return turn

    async def wait_async(self, topic: object, ready: Callable[[], object], timeout: float | None) -> bool:
        end = None if timeout is None else self._driver.now() + check_timeout(timeout)
        await self._driver.sleep_async(0)  # Always yield, so that a loop of these calls cannot starve other tasks.
        while not isinstance(turn := self._add_waiter(topic, ready, end, self._driver.async_waiter), bool):
            waiter, remaining = turn
            try:
                end = end if await waiter.wait(remaining) else -math.inf
            finally:
                self._remove_waiter(topic, waiter)
        return turn

    def wake(self, topic: object) -> None:
        """Make the callers that wait on `topic` check their conditions again. Call it with the lock held."""
        for waiter in self._waiters.pop(topic, ()):
            waiter.wake()

    def wake_all(self) -> None:
        for topic in list(self._waiters):
            self.wake(topic)

    def _add_waiter(
        self, topic: object, ready: Callable[[], object], end: float | None, new_waiter: Callable[[], W]
    ) -> bool | tuple[W, float | None]:
        """Return the result if the wait is over. Otherwise return a new waiter and the seconds that are left."""
        with self._lock:
            if ready():
                return True
            remaining = None if end is None else end - self._driver.now()
            if self._has_stopped() or (remaining is not None and remaining <= 0):
                return False
            waiter = new_waiter()
            self._waiters.setdefault(topic, {})[waiter] = None
            return waiter, remaining

    def _remove_waiter(self, topic: object, waiter: Wakeable) -> None:
        with self._lock:
            if (waiters := self._waiters.get(topic)) is not None:
                waiters.pop(waiter, None)
                if not waiters:
                    del self._waiters[topic]


Until = tuple[Waits, object, Callable[[], object], float | None]
"""The arguments of one call of `Waits.wait`."""
Waiting = Generator[Until, bool, T]
"""The body of a call that waits, and then returns a `T`."""


def run_blocking(waiting: Waiting[T]) -> T:
    """Run the body of a call, blocking on each wait that it yields, and return its result."""
    try:
        until = next(waiting)
        while True:
            until = waiting.send(Waits.wait(*until))
    except StopIteration as end:
        return end.value
    finally:
        waiting.close()


def blocking(body: Callable[P, Waiting[T]]) -> Callable[P, T]:
    """Turn a generator function that yields its waits into a function that blocks on each."""

    @wraps(body)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        return run_blocking(body(*arguments, **options))

    # `help` and the API reference should show what the caller gets, not the generator.
    signature = inspect.signature(body)
    result = get_args(signature.return_annotation)[-1]
    call.__annotations__ = {**body.__annotations__, "return": result}
    vars(call)["__signature__"] = signature.replace(return_annotation=result)
    return call


def awaitable(twin: Callable[P, T]) -> "Callable[P, CoroutineType[Any, Any, T]]":
    """Make the `_async` twin of a function that `blocking` has made."""
    body: Callable[P, Waiting[T]] = vars(twin)["__wrapped__"]

    @wraps(twin)
    async def call(*arguments: P.args, **options: P.kwargs) -> T:
        waiting = body(*arguments, **options)
        try:
            until = next(waiting)
            while True:
                until = waiting.send(await Waits.wait_async(*until))
        except StopIteration as end:
            return end.value
        finally:
            waiting.close()

    name = "aclose" if twin.__name__ == "close" else f"{twin.__name__}_async"
    call.__name__, call.__qualname__ = name, twin.__qualname__.removesuffix(twin.__name__) + name
    call.__doc__ = f"The awaitable twin of `{twin.__name__}`, with the same arguments, result and errors."
    return call


def check_timeout(timeout: Any) -> float:
    """Return a timeout in seconds, or infinity for None. It may be negative, as the rest of a caller's time may be."""
    if timeout is None:
        return math.inf
    if not is_number(timeout) or math.isnan(timeout):
        raise ValueError(f"timeout is a number of seconds, or None for no limit, not {timeout!r}")
    return float(timeout)
