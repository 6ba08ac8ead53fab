"""Makes the standard library's sleeps and waits take virtual time, where a simulated loop's own code calls them.

`Event`, `Queue`, `Semaphore` and `Barrier` all wait in `Condition.wait`. A library that calls one of these waits for
something real, such as a subprocess, so its calls are passed on unchanged.
"""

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
from typing import Any, NamedTuple, cast

from greenlet import getcurrent, greenlet

from .scheduler import VirtualWaiter

_PRIMITIVES = (threading.__file__, queue.__file__)
_frame_at: Callable[[int], FrameType] = vars(sys)["_getframe"]


class Clock(NamedTuple):
    """What a loop's calls need of its simulated process."""

    now: Callable[[], float]
    sleep: Callable[[float], None]
    waiter: Callable[[], VirtualWaiter]
    has_real_threads: Callable[[], bool]


def is_library_code(frame: FrameType) -> bool:
    """Return whether the frame runs kvratchet, the standard library or an installed package."""
    return str(frame.f_globals.get("__name__")).startswith("kvratchet.") or is_library_file(frame.f_code.co_filename)


@cache
def is_library_file(name: str) -> bool:
    path = Path(name)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or name.startswith("<frozen ") or path.is_relative_to(sysconfig.get_path("stdlib"))


_clocks: dict[greenlet, Clock] = {}
_lock = threading.Lock()


def _clock_of_caller(*, needs_no_threads: bool) -> Clock | None:
    """Return the clock of the simulated loop whose own code has called the stand-in that calls this, if one has."""
    if (clock := _clocks.get(getcurrent())) is None:
        return None
    frame: FrameType | None = _frame_at(2)
    while frame is not None and frame.f_code.co_filename in _PRIMITIVES:
        frame = frame.f_back
    # A real thread may be what ends the wait, and it does not follow virtual time.
    if frame is None or is_library_code(frame) or (needs_no_threads and clock.has_real_threads()):
        return None
    return clock


_real_sleep, _real_monotonic, _real_wait = time.sleep, time.monotonic, threading.Condition.wait


def _sleep(seconds: float, /) -> None:
    clock = _clock_of_caller(needs_no_threads=False)
    (clock.sleep if clock else _real_sleep)(seconds)


def _monotonic() -> float:
    clock = _clock_of_caller(needs_no_threads=False)
    return clock.now() if clock else _real_monotonic()


def _monotonic_for_waits() -> float:
    clock = _clock_of_caller(needs_no_threads=True)
    return clock.now() if clock else _real_monotonic()


class _Notified(NamedTuple):
    """Stands in for the lock that `Condition.notify` releases."""

    release: Callable[[], None]


def _wait(self: threading.Condition, timeout: float | None = None) -> bool:
    condition = cast(Any, self)
    if (clock := _clock_of_caller(needs_no_threads=True)) is None or not condition._is_owned():
        return _real_wait(self, timeout)
    waiter = clock.waiter()
    condition._waiters.append(entry := _Notified(waiter.wake))
    held = condition._release_save()
    try:
        return waiter.wait(None if timeout is None else max(timeout, 1e-6))
    finally:
        condition._acquire_restore(held)
        with suppress(ValueError):
            condition._waiters.remove(entry)


_STAND_INS: list[tuple[object, str, object, object]] = [
    (time, "sleep", _real_sleep, _sleep),
    (time, "monotonic", _real_monotonic, _monotonic),
    (threading, "_time", _real_monotonic, _monotonic_for_waits),
    (queue, "time", _real_monotonic, _monotonic_for_waits),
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
