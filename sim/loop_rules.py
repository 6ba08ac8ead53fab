"""Refuses a real sleep in a simulated loop, which would hold up the whole world while no virtual time passes."""

import threading
import time
from collections.abc import Generator
from contextlib import contextmanager

from greenlet import getcurrent, greenlet


class _SleepGuard:
    """Stands in for `time.sleep` while any loop is under way, and passes on the calls from all other code."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loops: dict[greenlet, str] = {}
        self._real_sleep = time.sleep

    def __call__(self, seconds: float, /) -> None:
        if (name := self._loops.get(getcurrent())) is not None:
            raise RuntimeError(f"the loop of {name} called time.sleep(), which takes no virtual time: use node.sleep()")
        self._real_sleep(seconds)

    @contextmanager
    def watching(self, name: str) -> Generator[None]:
        with self._lock:
            # A replacement that the test has put there, such as one that calls node.sleep(), is left alone.
            if time.sleep is self._real_sleep:
                time.sleep = self
            self._loops[loop := getcurrent()] = name
        try:
            yield
        finally:
            with self._lock:
                del self._loops[loop]
                if not self._loops and time.sleep is self:
                    time.sleep = self._real_sleep


without_real_sleeps = _SleepGuard().watching
