"""Closes a node. Nothing here refers to the `Node`, so that a node that its owner drops can be collected."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from ...events import KvratchetError, LogError
from ...events.peers import address_of
from .host import Host
from .log_waits import wait_stored
from .messaging import Goodbye, Messenger
from .waits import check_timeout

_CLOSE_TIMEOUT_S = 5
_CHECK_IDLE_S = 0.5

_logger = logging.getLogger("kvratchet")


class Lifetime:
    """Takes a node's services through the stages of closing."""

    def __init__(self, name: str, host: Host) -> None:
        self.host = host
        self._name = name
        self._has_begun = False
        self._end = 0.0
        """When the time for closing runs out."""

    def close(self, timeout: float | None) -> None:
        """Close the node, or wait for the thread that is already closing it."""
        host = self.host
        if host.is_forked_copy:
            return
        seconds = check_timeout(timeout)
        with host.lock:
            is_first, self._has_begun = not self._has_begun, True
        if not is_first:
            host.waits.wait(host, lambda: host.is_closed, None)
            return
        # The host must stop whatever happens, so nothing that Ctrl-C could interrupt comes between these blocks.
        try:
            try:
                self._wind_down(seconds)
            finally:
                host.is_closing = True
                _run_all([service.stop for service in reversed(host.services.values())])
        finally:
            try:
                host.stop(self._end - host.driver.now())
            finally:
                _run_all([service.close for service in reversed(host.services.values())])

    def close_automatically(self) -> None:
        """Close a node that its owner has not closed. There is nobody to raise an error to, so it is logged."""
        try:
            self.close(_CLOSE_TIMEOUT_S)
        except KvratchetError as error:
            _logger.error("%s was not closed by its owner, and closing it failed: %s", self._name, error)

    def on_garbage_collected(self) -> None:
        """Arrange for the node to close once it is idle.

        The garbage collector calls this, on any thread and under any lock, so it only queues a job.
        """
        if not self.host.is_closing:
            closer = threading.Thread(target=self._close_once_idle, name="kvratchet-close", daemon=True)
            self.host.driver.run_log_write(closer.start)

    def _close_once_idle(self) -> None:
        while not self.host.waits.wait(self, self._is_idle, _CHECK_IDLE_S):
            pass
        self.close_automatically()

    def _is_idle(self) -> bool:
        return not (self.host.is_running() and any(service.is_in_use() for service in self.host.services.values()))

    def _wind_down(self, seconds: float) -> None:
        """Let work finish. Then abort what is unfinished, wait for that to take effect, and say goodbye."""
        host = self.host
        end = host.driver.now() + seconds
        for service in reversed(host.services.values()):
            service.finish(end - host.driver.now())
        end = self._end = host.driver.now() + seconds
        with host.lock:
            host.is_closing, peers = True, list(host.liveness.watched())
            if not host.is_running():
                return
            host.abort_services()
            last_abort_seq = host.engine.seq
        timeout = end - host.driver.now()
        for service in reversed(host.services.values()):
            service.drain(end - host.driver.now())
        if host.durable:  # The aborts' messages wait for the log, and must leave before the goodbye.
            with suppress(LogError):
                wait_stored(host, last_abort_seq, timeout)
        with host.lock:
            for peer in peers:
                if address_of(peer) != host.driver.address:
                    host.service(Messenger).send_unlogged(peer, Goodbye())


def _run_all(calls: list[Callable[[], None]]) -> None:
    """Make every call, even after an error. A later error is chained to an earlier one."""
    if calls:
        try:
            calls[0]()
        finally:
            _run_all(calls[1:])
