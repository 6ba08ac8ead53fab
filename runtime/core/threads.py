"""Background threads for a live node.

`ThreadPoolExecutor` will not do: it refuses work once the main thread has returned, while a server's
other threads, and so its nodes, may run on for months.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

_logger = logging.getLogger("kvratchet")


def guarded(job: Callable[..., None], *arguments: object) -> None:
    """Call `job`, and log any exception. A bug in one step must not stop the node's heartbeats, timers or log."""
    try:
        job(*arguments)
    except Exception:
        _logger.exception("internal error")


class Threads:
    """A pool of up to `limit` threads, which start as they are needed. Only one thread may call it at a time."""

    def __init__(self, limit: int, name: str) -> None:
        self._limit = limit
        self._name = name
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []
        self._abandoned = False

    def run(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        if len(self._threads) < self._limit and not self._idle.acquire(blocking=False):
            thread = threading.Thread(target=self._work, name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)

    def finish(self, timeout: float = math.inf) -> bool:
        """Stop the threads once every job so far is done, and wait for that. A job that calls this does not wait for
        itself.

        Returns False if the time ran out. The jobs that have not begun are then dropped.
        """
        for _ in self._threads:
            self._jobs.put(None)
        end = time.monotonic() + timeout
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(min(max(0, end - time.monotonic()), threading.TIMEOUT_MAX))
                self._abandoned = self._abandoned or thread.is_alive()
        return not self._abandoned

    def abandon(self) -> None:
        """Drop the jobs that have not begun, and leave the others to end by themselves."""
        self._abandoned = True
        self.finish(timeout=0)

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None and not self._abandoned:
            guarded(job)
            del job  # An idle thread must not keep alive what its last job refers to.
            self._idle.release()
