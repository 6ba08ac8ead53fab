"""The RDMA transport's only thread. No other thread uses the queue pairs while it runs."""

import logging
import os
import selectors
import threading
import time
from collections import deque
from collections.abc import Callable

_MAINTAIN_EVERY_S = 0.25

Job = Callable[[], object]

_logger = logging.getLogger("kvratchet")


class Loop:
    """A thread that runs queued jobs and the callbacks of readable descriptors, and otherwise sleeps."""

    def __init__(self, maintain: Job) -> None:
        """Start the thread. It calls `maintain` regularly while any descriptor is watched."""
        self._maintain = maintain
        self._jobs: deque[Job] = deque()
        self._lock = threading.Lock()
        self._stopped = False
        self._wake_fd = os.eventfd(0, os.EFD_CLOEXEC)
        self._selector = selectors.DefaultSelector()
        self.watch(self._wake_fd, self._run_jobs)
        self._thread = threading.Thread(target=self._run, name="kvratchet-rdma", daemon=True)
        self._thread.start()

    def call(self, job: Job) -> None:
        """Queue a job for the loop's thread, unless the loop has stopped. Any thread may call this."""
        with self._lock:
            if not self._stopped:
                self._jobs.append(job)
                os.eventfd_write(self._wake_fd, 1)

    def watch(self, descriptor: int, on_readable: Job) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, on_readable)

    def unwatch(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            os.eventfd_write(self._wake_fd, 1)
        self._thread.join()

    def close(self) -> None:
        self._selector.close()
        os.close(self._wake_fd)

    def _run(self) -> None:
        watched, maintain_at = self._selector.get_map(), 0.0
        while not self._stopped:
            for key, _ in self._selector.select(_MAINTAIN_EVERY_S if len(watched) > 1 else None):
                if watched.get(key.fd) is key:  # An earlier callback may have closed this descriptor.
                    _run_logging_errors(key.data)
            if (now := time.monotonic()) >= maintain_at:
                maintain_at = now + _MAINTAIN_EVERY_S
                _run_logging_errors(self._maintain)

    def _run_jobs(self) -> None:
        os.eventfd_read(self._wake_fd)
        for _ in range(len(self._jobs)):
            _run_logging_errors(self._jobs.popleft())


def _run_logging_errors(job: Job) -> None:
    try:
        job()
    except Exception:
        _logger.exception("the rdma transport met an error")
