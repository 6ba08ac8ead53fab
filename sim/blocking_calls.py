"""Makes the standard library's sleeps and waits take virtual time, where a simulated loop's own code calls them.

`Event`, `Queue`, `Semaphore` and `Barrier` all wait in `Condition.wait`. A library that calls one of these waits for
something real, such as a subprocess, so its calls are passed on unchanged.
"""

import concurrent.futures
import queue
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeVar, cast

from greenlet import getcurrent, greenlet

from .scheduler import VirtualWaiter

T = TypeVar("T")

_FUTURES_FILE = sys.modules[concurrent.futures.Future.__module__].__file__
_PRIMITIVE_FILES = (threading.__file__, queue.__file__, _FUTURES_FILE)
_frame_at: Callable[[int], FrameType] = vars(sys)["_getframe"]


class Clock(NamedTuple):
    """What a loop's calls need of its simulated process."""

    now: Callable[[], float]
    sleep: Callable[[float], None]
    waiter: Callable[[], VirtualWaiter]
    may_wait_for_thread: Callable[[], bool]
    """Returns whether a real thread may be what ends a wait. Such a wait must take real time."""


def call_for_user(function: Callable[..., T], *arguments: object) -> T:
    """Call a function as if the user's own code did, as for `asyncio.to_thread(queue.get)`."""
    return function(*arguments)


def is_users_call(frame: FrameType | None) -> bool:
    """Return whether the frame runs a user's own code, or a queue, event or future that such code has called."""
    while frame is not None and frame.f_code.co_filename in _PRIMITIVE_FILES:
        if frame.f_code is threading.Thread.start.__code__:
            return False
        if frame.f_code.co_filename == _FUTURES_FILE and _has_pool_threads():
            return False
        frame = frame.f_back
    if frame is None or frame.f_code is call_for_user.__code__:
        return frame is not None
    is_ours = str(frame.f_globals.get("__name__")).startswith("kvratchet.")
    return not (is_ours or is_library_file(frame.f_code.co_filename))


def _has_pool_threads() -> bool:
    """Return whether any executor has a real thread or process, which may be working on a future."""
    modules = (sys.modules.get(f"concurrent.futures.{name}") for name in ("thread", "process"))
    registries = (getattr(module, name, ()) for module in modules for name in ("_threads_queues", "_threads_wakeups"))
    return any(thread.is_alive() for threads in registries for thread in list(threads))


@cache
def is_library_file(name: str) -> bool:
    """Return whether a source file belongs to the standard library or to an installed package."""
    path = Path(name)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or name.startswith("<frozen ") or path.is_relative_to(sysconfig.get_path("stdlib"))


_clocks: dict[greenlet, Clock] = {}
_lock = threading.Lock()


def _clock_for_sleeps() -> Clock | None:
    """Return the running loop's clock, if the user's code has made the call that a stand-in is handling."""
    clock = _clocks.get(getcurrent())
    return clock if clock is not None and is_users_call(_frame_at(2)) else None


def _clock_for_waits() -> Clock | None:
    clock = _clocks.get(getcurrent())
    return clock if clock is not None and is_users_call(_frame_at(2)) and not clock.may_wait_for_thread() else None


_real_sleep, _real_monotonic, _real_wait = time.sleep, time.monotonic, threading.Condition.wait


def _sleep(seconds: float, /) -> None:
    clock = _clock_for_sleeps()
    (clock.sleep if clock else _real_sleep)(seconds)


def _monotonic() -> float:
    clock = _clock_for_sleeps()
    return clock.now() if clock else _real_monotonic()


def _monotonic_in_timeouts() -> float:
    clock = _clock_for_waits()
    return clock.now() if clock else _real_monotonic()


class _Notified:
    """Stands in for the lock that `Condition.notify` releases."""

    def __init__(self, waiter: VirtualWaiter) -> None:
        self._waiter = waiter

    def release(self) -> None:
        if self._waiter.is_dead():
            raise RuntimeError("the waiter is gone")  # `notify` then goes on to the next waiter.
        self._waiter.wake_from_any_thread()


def _wait(self: threading.Condition, timeout: float | None = None) -> bool:
    condition = cast(Any, self)
    if (clock := _clock_for_waits()) is None or not condition._is_owned():
        return _real_wait(self, timeout)
    waiter = clock.waiter()
    condition._waiters.append(entry := _Notified(waiter))
    held = condition._release_save()
    try:
        return waiter.wait(None if timeout is None else max(timeout, 1e-6))
    finally:
        if waiter.is_dead():  # Another dead loop may hold the lock for ever.
            self.acquire(blocking=False)
        else:
            condition._acquire_restore(held)
        with suppress(ValueError):
            condition._waiters.remove(entry)


_STAND_INS: list[tuple[object, str, object, object]] = [
    (time, "sleep", _real_sleep, _sleep),
    (time, "monotonic", _real_monotonic, _monotonic),
    (threading, "_time", _real_monotonic, _monotonic_in_timeouts),
    (queue, "time", _real_monotonic, _monotonic_in_timeouts),
    (threading.Condition, "wait", _real_wait, _wait),
]


@contextmanager
def in_virtual_time(clock: Clock) -> Generator[None]:
    """Make the calling loop's own sleeps and waits follow `clock` until the block ends."""
    with _lock:
        for owner, name, real, stand_in in _STAND_INS:
            if getattr(owner, name) is real:  # A replacement that the test has put there is left alone.
                setattr(owner, name, stand_in)
        _clocks[loop := getcurrent()] = clock
    try:
        yield
    finally:
        with _lock:
            del _clocks[loop]
            for owner, name, real, stand_in in () if _clocks else _STAND_INS:
                if getattr(owner, name) is stand_in:
                    setattr(owner, name, real)
