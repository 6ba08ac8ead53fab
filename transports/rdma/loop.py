"""The plugin's one thread. It alone touches the queue pairs, and it sleeps until there is something to do."""

import logging
import os
import selectors
import threading
import time
from collections import deque
from collections.abc import Callable

_TEND_EVERY_S = 0.25

Job = Callable[[], object]

_logger = logging.getLogger("kvratchet")


class Loop:
    def __init__(self, tend: Job) -> None:
        """`maintain` is called regularly while anything is watched."""
        self._tend = tend
        self._jobs: deque[Job] = deque()
        self._lock = threading.Lock()
        self._stopped = False
        self._bell = os.eventfd(0, os.EFD_CLOEXEC)
        self._selector = selectors.DefaultSelector()
        self.watch(self._bell, self._run_jobs)
        self._thread = threading.Thread(target=self._run, name="kvratchet-rdma", daemon=True)
        self._thread.start()

    def call(self, job: Job) -> None:
        """From any thread."""
        with self._lock:
            if not self._stopped:
                self._jobs.append(job)
                os.eventfd_write(self._bell, 1)

    def watch(self, descriptor: int, on_readable: Job) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, on_readable)

    def unwatch(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            os.eventfd_write(self._bell, 1)
        self._thread.join()

    def close(self) -> None:
        self._selector.close()
        os.close(self._bell)

    def _run(self) -> None:
        watched, tend_at = self._selector.get_map(), 0.0
        while not self._stopped:
            for key, _ in self._selector.select(_TEND_EVERY_S if len(watched) > 1 else None):
                if watched.get(key.fd) is key:  # an earlier one may have closed it
                    _guarded(key.data)
            if (now := time.monotonic()) >= tend_at:
                tend_at = now + _TEND_EVERY_S
                _guarded(self._tend)

    def _run_jobs(self) -> None:
        os.eventfd_read(self._bell)
        for _ in range(len(self._jobs)):
            _guarded(self._jobs.popleft())


def _guarded(job: Job) -> None:
    try:
        job()
    except Exception:
        _logger.exception("the rdma transport met an error")
