"""The driver of a live node, which has real sockets, threads and time."""

import logging
import math
import select
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import anyio

from ...events.log.store import LogStore
from ...transports.address import Site
from ...transports.control.backlog import Outgoing
from ...transports.control.connection import new_context
from ...transports.control.descriptors import Descriptors, describe_limit
from ...transports.control.inbox import Inbox
from ...transports.control.outboxes import Outboxes
from ...transports.control.probes import Probes
from ...transports.discovery import Discovery, open_discovery
from ...transports.plugin import load_transport
from ...transports.tiers import LocalTierStore
from .driver import DriverCallbacks
from .log_config import LogConfig
from .threads import Threads, guarded
from .waiters import TaskWaiter, ThreadWaiter, run_to_end

WORK_THREADS = 32
_MAX_SOCKETS = 49_152
_MAINTAIN_EVERY_S = 0.25
_BURST_S = 0.0005
"""A step that ends this soon after the one before is part of a burst."""
_MESSAGES_PER_TURN = 64
_TURNS_BEFORE_TIMERS = 256
_TURNS_BEFORE_CONNECTIONS = 4
_BURST_BYTES = 2**20
_STALL_S = 0.5
"""If maintenance has not run for this long, the driver's thread was stalled."""
_MIN_SUBSCRIBER_WAIT_S = 0.25
"""Subscribers get this long to catch up, even if the wait for blocks has used up the time for closing."""

_logger = logging.getLogger("kvratchet")


class LiveDriver:
    """Implements `Driver`. One private thread reads the control channel, fires the timer and maintains connections."""

    flush_s = 0.05

    def __init__(self, site: Site, log: LogConfig, idle_s: float) -> None:
        self._descriptors = Descriptors()
        self._context = new_context(_MAX_SOCKETS)
        try:
            self._inbox = Inbox(self._context, site, self._descriptors)
        except OSError:
            self._context.destroy()
            raise
        self._outboxes = Outboxes(self._context, site, self._descriptors, idle_s)
        self._probes = Probes(self._context, site, self._descriptors)
        self.site = site
        self.address = self._inbox.address
        self.incarnation = time.time_ns() // 1000
        self._log_config = log
        self._clock_offset = time.time() - time.monotonic()
        self._repeats: dict[int, int] = {}
        """How often each identity has been repeated since the last `flush_sends`."""
        self._unsent: deque[Outgoing] = deque()
        self._unsent_bytes = 0
        self._maintained_at = self.now()
        self._stall_ended_at = -math.inf
        self._is_reading = False
        """Whether the driver's thread is handling received messages. If so, it sends what is queued afterwards."""
        self._flushed_at = -math.inf
        self._tick_at = math.inf
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_reader.setblocking(False)
        self._wake_writer.setblocking(False)
        self._wake_pending = False
        self._is_stopping = False
        self._thread: threading.Thread | None = None
        self._log_thread = Threads(1, "kvratchet-log")
        self._subscriber_thread = Threads(1, "kvratchet-subscribers")
        self._handler_threads = Threads(WORK_THREADS, "kvratchet-work")
        self._background_threads = Threads(sys.maxsize, "kvratchet-job")

        # Each of these methods of `Driver` is an existing callable with the same arguments.
        self.waiter = ThreadWaiter
        self.async_waiter = TaskWaiter
        self.in_thread = run_to_end
        self.load_transport = load_transport
        self.open_tiers = LocalTierStore
        self.is_connected = self._outboxes.is_connected
        self.forget = self._outboxes.forget
        self.busy_peers = self._probes.busy
        self.run_log_write = self._log_thread.run
        self.run_subscriber = self._subscriber_thread.run
        self.run_effect_handler = self._handler_threads.run
        self.run_in_background = self._background_threads.run

    def now(self) -> float:
        """Return the Unix time. It is read once at the start, and then advances steadily whatever the system clock
        does.
        """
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
            # Equal messages of one step are not re-sends of each other, so each gets an identity of its own.
            repeats = self._repeats[identity] = self._repeats.get(identity, -1) + 1
            identity = hash((identity, repeats)) if repeats else identity
        self._unsent.append(Outgoing(to, message, identity, is_heartbeat, is_gone))
        self._unsent_bytes += len(message)
        # `_unsent` has no limit, so a large burst moves to the bounded outboxes early.
        if self._unsent_bytes > _BURST_BYTES:
            self._send_unsent()

    def flush_sends(self) -> None:
        """Send a lone message at once from the caller's thread. Leave those of a burst to the driver's thread."""
        self._repeats.clear()
        if self._unsent and not self._is_reading:
            now = time.monotonic()
            if self._wake_pending or now - self._flushed_at < _BURST_S:
                self._wake()
            else:
                self._send_unsent()
            self._flushed_at = now

    def probe(self, peers: Sequence[str]) -> None:
        self._probes.begin({peer: place for peer in peers if (place := self._outboxes.locate(peer))})

    def stop(self, timeout: float = 0) -> None:
        self._is_stopping = True
        self._wake()
        if self._thread is not None:
            self._thread.join()
        self._send_unsent()
        self._inbox.close()
        self._probes.close()
        self._outboxes.close()
        self._descriptors.close()
        self._context.destroy()  # Unlike term(), it does not wait for a socket that Ctrl-C has left unowned.
        self._wake_reader.close()
        self._wake_writer.close()
        self._log_thread.finish()
        self._handler_threads.abandon()
        self._background_threads.abandon()
        if not self._subscriber_thread.finish(max(timeout, _MIN_SUBSCRIBER_WAIT_S)):
            _logger.warning("a subscriber had not caught up when its node closed, and misses the last records")

    def _send_unsent(self) -> None:
        self._unsent_bytes = 0
        self._outboxes.send_all(self._unsent)

    def _wake(self) -> None:
        """Interrupt the `poll` of the driver's thread."""
        if not self._wake_pending:
            self._wake_pending = True
            with suppress(OSError):
                self._wake_writer.send(b"\0")

    def _run(self, callbacks: DriverCallbacks) -> None:
        """Run the driver's thread. It uses a bare `poll`, because a turn of an event loop costs more than a message."""
        poller, inbox, outboxes, wake_fd = select.poll(), self._inbox, self._outboxes, self._wake_reader.fileno()
        for descriptor in (wake_fd, inbox.messages_fd, outboxes.ready_fd, *inbox.handshake_fds):
            poller.register(descriptor, select.POLLIN)
        maintain_at, is_inbox_empty = 0.0, False
        while not self._is_stopping:
            sleep_s = max(0.0, min(self._tick_at, maintain_at) - self.now()) if is_inbox_empty else 0
            for descriptor, _ in poller.poll(sleep_s * 1000):
                if descriptor == wake_fd:
                    self._wake_reader.recv(4096)
                    self._wake_pending = False
                elif descriptor == outboxes.ready_fd:
                    guarded(outboxes.serve)
                elif descriptor != inbox.messages_fd:
                    guarded(self._process_handshakes, callbacks)
            now = self.now()
            is_inbox_empty = self._receive(callbacks)
            if now >= self._tick_at:
                guarded(callbacks.tick)
            if now >= maintain_at:
                maintain_at = now + _MAINTAIN_EVERY_S
                guarded(self._maintain, callbacks)

    def _receive(self, callbacks: DriverCallbacks) -> bool:
        """Handle a bounded number of incoming messages. Return whether the inbox is now empty."""
        for turn in range(1, _TURNS_BEFORE_TIMERS + 1):
            self._is_reading = True
            messages = self._inbox.receive(_MESSAGES_PER_TURN)
            for message in messages:
                guarded(callbacks.receive, message)
            self._is_reading = False
            if self._unsent:
                guarded(self._send_unsent)
            if not messages:
                return True
            if turn % _TURNS_BEFORE_CONNECTIONS == 0:
                guarded(self._process_handshakes, callbacks)
                guarded(self._outboxes.serve)
        return False

    def _process_handshakes(self, callbacks: DriverCallbacks) -> None:
        """Process the handshakes of incoming connections, and report the failed ones.

        Just after this thread has stalled, a peer may have given up waiting. That is not counted as a failure.
        """
        now = self.now()
        if now - self._maintained_at > _STALL_S:
            self._stall_ended_at = now
        if failed := self._inbox.process_handshakes(was_stalled=now - self._stall_ended_at < _STALL_S):
            callbacks.handshakes_failed(failed)

    def _maintain(self, callbacks: DriverCallbacks) -> None:
        """Do the periodic upkeep of connections and descriptors, and report any trouble to the node."""
        self._process_handshakes(callbacks)
        self._maintained_at = self.now()
        refusals, lost, unreached = self._outboxes.maintain()
        for to, why in refusals:
            callbacks.refused(to, why)
        if lost:
            callbacks.connections_lost(lost)
        if unreached:
            callbacks.connects_failed(unreached)
        if self._descriptors.maintain():
            callbacks.low_on_descriptors(describe_limit())
