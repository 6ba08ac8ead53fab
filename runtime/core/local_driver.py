"""The driver of a live node without sockets, which has real threads, time and files."""

import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import anyio

from ...events.log.store import LogStore
from ...transports.address import Site
from ...transports.discovery import Discovery, open_discovery
from ...transports.plugin import load_transport
from ...transports.tiers import LocalTierStore
from .driver import NO_SOCKET, DriverCallbacks
from .event_loops import EventLoop
from .log_config import LogConfig
from .threads import Threads, guarded
from .waiters import TaskWaiter, ThreadWaiter, run_to_end

WORK_THREADS = 32
_MIN_SUBSCRIBER_WAIT_S = 0.25
"""Subscribers get this long to catch up, even if the wait for blocks has used up the time for closing."""

_logger = logging.getLogger("kvratchet")


class LocalDriver:
    """Implements `Driver` for a node that talks to no other. One private thread fires the timer."""

    flush_s = 0.05
    is_simulated = dead = False

    def __init__(self, log: LogConfig) -> None:
        self.site = Site("127.0.0.1", 0)
        self.address = ""
        self.incarnation = time.time_ns() // 1000
        self._log_config = log
        self._clock_offset = time.time() - time.monotonic()
        self._tick_at = math.inf
        self._asleep = threading.Lock()
        """The timer's thread sleeps by waiting for this lock. Unlike an `Event`, it is safe from Ctrl-C."""
        self._is_stopping = False
        self._thread: threading.Thread | None = None
        self._log_thread = Threads(1, "kvratchet-log")
        self._logging_thread = Threads(1, "kvratchet-logging")
        self._delivery_threads = Threads(sys.maxsize, "kvratchet-subscribers")
        self._handler_threads = Threads(WORK_THREADS, "kvratchet-work")
        self._background_threads = Threads(sys.maxsize, "kvratchet-job")

        # Each of these methods of `Driver` is an existing callable with the same arguments.
        self.waiter = ThreadWaiter
        self.async_waiter = TaskWaiter
        self.async_runner = EventLoop
        self.in_thread = run_to_end
        self.load_transport = load_transport
        self.open_tiers = LocalTierStore
        self.run_log_write = self._log_thread.run
        self.run_logging = self._logging_thread.run
        self.run_delivery = self._delivery_threads.run
        self.run_effect_handler = self._handler_threads.run
        self.run_in_background = self._background_threads.run

    def now(self) -> float:
        """Return the Unix time. It advances steadily from the node's start, even if the system clock is set."""
        return self._clock_offset + time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def sleep_async(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    def all_gather(self, group: Any, data: bytes) -> list[bytes]:
        from ...transports.collective import all_gather  # It imports torch, which is slow and optional.

        return all_gather(group, data)

    def note_poll(self) -> None:
        """Do nothing, because real time passes by itself."""

    def watch_blocks(self, describe_held: Callable[[], str | None]) -> None:
        """Do nothing, because only a simulation knows when all work has ended."""

    def open_log(self, stream: str, durable: bool) -> LogStore:
        return self._log_config.open(stream, self.incarnation, durable)

    def open_discovery(self, url: str | None, lease_s: float) -> Discovery | None:
        return None if url is None else open_discovery(url, lease_s)

    def start(self, callbacks: DriverCallbacks) -> None:
        self._thread = threading.Thread(target=self._run, args=[callbacks], name="kvratchet", daemon=True)
        # Start the log's thread now. Inside a step, a Ctrl-C could cause it to be started twice.
        self._log_thread.run(lambda: None)
        self._thread.start()

    def wake_at(self, time: float) -> None:
        self._tick_at = time
        self._wake()

    def send(
        self, to: str, message: bytes, identity: int, *, is_heartbeat: bool = False, is_gone: bool = False
    ) -> None:
        if not is_heartbeat:
            raise ValueError(NO_SOCKET)

    def flush_sends(self) -> None:
        """Do nothing, because nothing is ever queued."""

    def is_connected(self, peer: str) -> bool:
        return False

    def forget(self, peer: str) -> None:
        """Do nothing, because there are no connections."""

    def probe(self, peers: Sequence[str]) -> None:
        """Do nothing, because there are no connections."""

    def busy_peers(self) -> list[str]:
        return []

    def stop(self, timeout: float = 0) -> None:
        self._is_stopping = True
        self._wake()
        if self._thread is not None:
            self._thread.join()
        self._close_network()
        self._log_thread.finish()
        self._handler_threads.abandon()
        self._background_threads.abandon()
        end = time.monotonic() + timeout
        if not self._delivery_threads.finish(max(timeout, _MIN_SUBSCRIBER_WAIT_S)):
            _logger.warning(
                "a subscriber or follower was still busy when its node closed; a subscriber misses the last records"
            )
        self._logging_thread.finish(max(end - time.monotonic(), _MIN_SUBSCRIBER_WAIT_S))

    def _close_network(self) -> None:
        """Do nothing, because there is no network."""

    def _wake(self) -> None:
        with suppress(RuntimeError):  # It has been woken already.
            self._asleep.release()

    def _run(self, callbacks: DriverCallbacks) -> None:
        while not self._is_stopping:
            if (sleep_s := self._tick_at - self.now()) > 0:
                self._asleep.acquire(timeout=min(sleep_s, threading.TIMEOUT_MAX))
            else:
                guarded(callbacks.tick)
