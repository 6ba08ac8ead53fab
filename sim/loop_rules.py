"""Refuses a real sleep in a simulated loop, which would hold up the whole world while no virtual time passes."""

import inspect
import sysconfig
import threading
import time
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from greenlet import getcurrent, greenlet


def _is_library_code(frame: FrameType) -> bool:
    """Return whether the frame runs kvratchet, the standard library or an installed package."""
    path = Path(frame.f_code.co_filename)
    return (
        str(frame.f_globals.get("__name__")).startswith("kvratchet.")
        or path.is_relative_to(sysconfig.get_path("stdlib"))
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    )


class _SleepGuard:
    """Stands in for `time.sleep` while any loop is under way, and passes on the calls from all other code."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loops: dict[greenlet, str] = {}
        self._real_sleep = time.sleep

    def __call__(self, seconds: float, /) -> None:
        name, here = self._loops.get(getcurrent()), inspect.currentframe()
        # A library waits for something real, and the loop's author cannot make it call node.sleep().
        if name is not None and here and here.f_back and not _is_library_code(here.f_back):
            raise RuntimeError(f"the loop of {name} called time.sleep(), which takes no virtual time: use node.sleep()")
        self._real_sleep(seconds)

    @contextmanager
    def watching(self, name: str) -> Generator[None]:
        """Refuse `time.sleep` in the calling loop, which belongs to the node `name`, until the block ends."""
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
