"""Stops a simulated loop that blocks in real time, which would hold up the whole world for ever."""

import signal
import threading
import time
from types import FrameType

from greenlet import getcurrent

from .blocking_calls import is_users_call
from .scheduler import Scheduler, StalledError

_TICK_S = 1.0
_IDLE_TICKS = 3
_MIN_CPU_S = 0.1
"""A process that uses less CPU than this in one tick is blocked, and not computing."""
_SIGNAL = signal.SIGURG
"""Only a signal interrupts a lock's `acquire`. This one is ignored by default, so a late one does no harm."""


class Watchdog:
    """Watches one world's loops from a thread. It works only for a world on the main thread, which gets signals."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._threads_before: set[threading.Thread] | None = None
        self._thread: threading.Thread | None = None
        self._stopped = threading.Lock()
        self._has_polled = False

    def start(self) -> None:
        """Begin to watch, unless that has begun."""
        if self._threads_before is not None:
            return
        handler = signal.getsignal(_SIGNAL)
        is_free = handler == signal.SIG_DFL or isinstance(getattr(handler, "__self__", None), Watchdog)
        if is_free and threading.current_thread() is threading.main_thread():
            signal.signal(_SIGNAL, self._interrupt)
            self._stopped.acquire()
            self._thread = threading.Thread(target=self._watch, name="kvratchet-watchdog", daemon=True)
            self._thread.start()
        self._threads_before = set(threading.enumerate())

    def stop(self) -> None:
        if (thread := self._thread) is not None:
            self._thread = None
            self._stopped.release()
            thread.join()
            if signal.getsignal(_SIGNAL) == self._interrupt:
                signal.signal(_SIGNAL, signal.SIG_DFL)

    def has_real_threads(self) -> bool:
        """Return whether a thread that started after the world's first loop is still running."""
        return not set(threading.enumerate()) <= (self._threads_before or set())

    def _watch(self) -> None:
        scheduler, idle_ticks = self._scheduler, 0
        steps, polls, cpu_s = scheduler.steps, scheduler.polls, time.process_time()
        while not self._stopped.acquire(timeout=_TICK_S):
            last_cpu_s, cpu_s = cpu_s, time.process_time()
            if scheduler.steps != steps or not scheduler.is_running() or cpu_s - last_cpu_s > _MIN_CPU_S:
                steps, polls, idle_ticks = scheduler.steps, scheduler.polls, 0
            elif (idle_ticks := idle_ticks + 1) >= _IDLE_TICKS and signal.getsignal(_SIGNAL) == self._interrupt:
                self._has_polled = scheduler.polls > polls + 1
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        """Raise in the loop, unless it waits for something real: in a library or a debugger, or for a thread."""
        process = self._scheduler.loops.get(getcurrent())
        if process is None or frame is None:
            return
        if self._has_polled or (is_users_call(frame) and (process.has_several_loops or not self.has_real_threads())):
            raise StalledError(
                f"a loop of {process.name} has been blocked for {_IDLE_TICKS * _TICK_S:g} s of real time, in which"
                " nothing else in the world can run. Wait with the node's calls, time.sleep(), queue.Queue or"
                " threading.Event, and hold no lock while you wait"
            )
