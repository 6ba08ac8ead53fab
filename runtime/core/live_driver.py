"""The driver of a live node that has sockets."""

import math
import select
import socket
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from ...transports.address import Site
from ...transports.control.backlog import Outgoing
from ...transports.control.connection import new_context
from ...transports.control.descriptors import Descriptors, describe_limit
from ...transports.control.inbox import Inbox
from ...transports.control.outboxes import Outboxes
from ...transports.control.probes import Probes
from .driver import DriverCallbacks
from .local_driver import LocalDriver
from .log_config import LogConfig
from .threads import guarded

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


class LiveDriver(LocalDriver):
    """Implements `Driver`. One private thread reads the control channel, fires the timer and maintains connections."""

    def __init__(self, site: Site, log: LogConfig, idle_s: float) -> None:
        super().__init__(log)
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
        self._repeats: dict[int, int] = {}
        """How often each identity has been repeated since the last `flush_sends`."""
        self._unsent: deque[Outgoing] = deque()
        self._unsent_bytes = 0
        self._maintained_at = self.now()
        self._stall_ended_at = -math.inf
        self._is_reading = False
        """Whether the driver's thread is handling received messages. If so, it sends what is queued afterwards."""
        self._flushed_at = -math.inf
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_reader.setblocking(False)
        self._wake_writer.setblocking(False)
        self._wake_pending = False

    def is_connected(self, peer: str) -> bool:
        return self._outboxes.is_connected(peer)

    def forget(self, peer: str) -> None:
        self._outboxes.forget(peer)

    def busy_peers(self) -> list[str]:
        return self._probes.busy()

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

    def _close_network(self) -> None:
        self._send_unsent()
        self._inbox.close()
        self._probes.close()
        self._outboxes.close()
        self._descriptors.close()
        self._context.destroy()  # Unlike term(), it does not wait for a socket that Ctrl-C has left unowned.
        self._wake_reader.close()
        self._wake_writer.close()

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
                guarded(callbacks.receive, message, True)
            if messages:
                guarded(callbacks.end_turn)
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
