"""The live driver: one private thread reads the control channel and keeps the timer."""

import logging
import math
import select
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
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
from ...transports.memory import Memory
from ...transports.plugin import Transport, load_transport
from ...transports.tiers import LocalTierStore, TierStore
from .driver import DriverCallbacks
from .log_config import LogConfig
from .threads import Threads, guarded
from .waiters import TaskWaiter, ThreadWaiter, run_to_end

WORK_THREADS = 32
_MAX_SOCKETS = 49_152
_TEND_EVERY_S = 0.25
_BURST_S = 0.0005
_MESSAGES_PER_TURN = 64
_TURNS_BEFORE_TIMERS = 256
_TURNS_BEFORE_CONNECTIONS = 4
_BURST_BYTES = 2**20
_STALL_S = 0.5
_LEAST_FOR_SUBSCRIBERS_S = 0.25
"""They get this long to catch up, even if the wait for blocks has used up the time for closing."""

_logger = logging.getLogger("kvratchet")


class LiveDriver:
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
        self._log = log
        self._epoch = time.time() - time.monotonic()
        self._repeats: dict[int, int] = {}
        """How often each identity has been repeated since the last `flush_sends`."""
        self._unsent: deque[Outgoing] = deque()
        self._unsent_bytes = 0
        self._tended_at = self.now()
        self._stall_ended_at = -math.inf
        self._reading = False
        self._flushed_at = -math.inf
        self._tick_at = math.inf
        self._bell, self._clapper = socket.socketpair()
        self._bell.setblocking(False)
        self._clapper.setblocking(False)
        self._rung = False
        self._stopping = False
        self._thread: threading.Thread | None = None
        self._storing = Threads(1, "kvratchet-log")
        self._in_order = Threads(1, "kvratchet-subscribers")
        self._working = Threads(WORK_THREADS, "kvratchet-work")
        self._apart = Threads(sys.maxsize, "kvratchet-job")

    def now(self) -> float:
        """Unix time as of the start, advancing steadily whatever happens to the system clock."""
        return self._epoch + time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def waiter(self) -> ThreadWaiter:
        return ThreadWaiter()

    async def sleep_async(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    def async_waiter(self) -> TaskWaiter:
        return TaskWaiter()

    async def in_thread(self, call: Callable[[], None]) -> None:
        await run_to_end(call)

    def all_gather(self, group: Any, data: bytes) -> list[bytes]:
        from ...transports.collective import all_gather  # imports torch

        return all_gather(group, data)

    def note_poll(self) -> None:
        pass

    def open_log(self, stream: str, durable: bool) -> LogStore:
        return self._log.open(stream, self.incarnation, durable)

    def open_discovery(self, url: str | None, lease_s: float) -> Discovery | None:
        return None if url is None else open_discovery(url, lease_s)

    def load_transport(self, name: str) -> Transport:
        return load_transport(name)

    def open_tiers(self, pool: Memory, directory: str | None) -> TierStore:
        return LocalTierStore(pool, directory)

    def start(self, callbacks: DriverCallbacks) -> None:
        self._thread = threading.Thread(target=self._run, args=[callbacks], name="kvratchet", daemon=True)
        self._storing.run(lambda: None)  # starts its thread here, where no Ctrl-C in a step can start it twice
        self._thread.start()

    def wake_at(self, time: float) -> None:
        self._tick_at = time
        self._ring()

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
        """A lone message leaves from the caller's thread, at once. Those of a burst leave together, from ours."""
        self._repeats.clear()
        if self._unsent and not self._reading:
            now = time.monotonic()
            if self._rung or now - self._flushed_at < _BURST_S:
                self._ring()
            else:
                self._send_unsent()
            self._flushed_at = now

    def is_connected(self, peer: str) -> bool:
        return self._outboxes.is_connected(peer)

    def forget(self, peer: str) -> None:
        self._outboxes.forget(peer)

    def probe(self, peers: Sequence[str]) -> None:
        self._probes.begin({peer: place for peer in peers if (place := self._outboxes.locate(peer))})

    def busy_peers(self) -> list[str]:
        return self._probes.busy()

    def run_log_write(self, job: Callable[[], None]) -> None:
        self._storing.run(job)

    def run_subscriber(self, job: Callable[[], None]) -> None:
        self._in_order.run(job)

    def run_effect_handler(self, job: Callable[[], None]) -> None:
        self._working.run(job)

    def run_in_background(self, job: Callable[[], None]) -> None:
        self._apart.run(job)

    def stop(self, timeout: float = 0) -> None:
        self._stopping = True
        self._ring()
        if self._thread is not None:
            self._thread.join()
        self._send_unsent()
        self._inbox.close()
        self._probes.close()
        self._outboxes.close()
        self._descriptors.close()
        self._context.destroy()  # Unlike term(), it does not wait for a socket that Ctrl-C has left unowned.
        self._bell.close()
        self._clapper.close()
        self._storing.finish()
        self._working.abandon()
        self._apart.abandon()
        if not self._in_order.finish(max(timeout, _LEAST_FOR_SUBSCRIBERS_S)):
            _logger.warning("a subscriber had not caught up when its node closed, and misses the last records")

    def _send_unsent(self) -> None:
        self._unsent_bytes = 0
        self._outboxes.send_all(self._unsent)

    def _ring(self) -> None:
        if not self._rung:
            self._rung = True
            with suppress(OSError):
                self._clapper.send(b"\0")

    def _run(self, callbacks: DriverCallbacks) -> None:
        """A bare poll, since a turn of an event loop costs more than the message that it would wait for."""
        poller, inbox, outboxes, bell = select.poll(), self._inbox, self._outboxes, self._bell.fileno()
        for descriptor in (bell, inbox.messages_fd, outboxes.ready_fd, *inbox.handshake_fds):
            poller.register(descriptor, select.POLLIN)
        tend_at, drained = 0.0, False
        while not self._stopping:
            sleep_s = max(0.0, min(self._tick_at, tend_at) - self.now()) if drained else 0
            for descriptor, _ in poller.poll(sleep_s * 1000):
                if descriptor == bell:
                    self._bell.recv(4096)
                    self._rung = False
                elif descriptor == outboxes.ready_fd:
                    guarded(outboxes.serve)
                elif descriptor != inbox.messages_fd:
                    guarded(self._answer_handshakes, callbacks)
            now = self.now()
            drained = self._receive(callbacks)
            if now >= self._tick_at:
                guarded(callbacks.tick)
            if now >= tend_at:
                tend_at = now + _TEND_EVERY_S
                guarded(self._tend, callbacks)

    def _receive(self, callbacks: DriverCallbacks) -> bool:
        """Returns whether the inbox is now empty."""
        for turn in range(1, _TURNS_BEFORE_TIMERS + 1):
            self._reading = True
            messages = self._inbox.receive(_MESSAGES_PER_TURN)
            for message in messages:
                guarded(callbacks.receive, message)
            self._reading = False
            if self._unsent:
                guarded(self._send_unsent)
            if not messages:
                return True
            if turn % _TURNS_BEFORE_CONNECTIONS == 0:
                guarded(self._answer_handshakes, callbacks)
                guarded(self._outboxes.serve)
        return False

    def _answer_handshakes(self, callbacks: DriverCallbacks) -> None:
        now = self.now()
        if now - self._tended_at > _STALL_S:
            self._stall_ended_at = now
        if turned_away := self._inbox.process_handshakes(was_stalled=now - self._stall_ended_at < _STALL_S):
            callbacks.handshakes_failed(turned_away)

    def _tend(self, callbacks: DriverCallbacks) -> None:
        self._answer_handshakes(callbacks)
        self._tended_at = self.now()
        refusals, lost, unreached = self._outboxes.maintain()
        for to, why in refusals:
            callbacks.refused(to, why)
        if lost:
            callbacks.hung_up(lost)
        if unreached:
            callbacks.unreached(unreached)
        if self._descriptors.maintain():
            callbacks.ran_short(describe_limit())
