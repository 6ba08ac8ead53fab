"""One outgoing control connection, from the attempt to make it until it closes."""

import errno
import os
import time
from contextlib import suppress
from enum import Enum, auto
from itertools import count

import zmq

from ..address import IP, join_address
from .connection import FAILED_EVENTS, NO_DESCRIPTORS, Keys, Socket, is_writable, new_sender, open_monitor, read_events

DESCRIPTORS = 4
"""The descriptors that a dial needs until its handshake ends. After that it needs two."""

_MAX_QUEUED_FRAMES = 2
"""ZMQ's queue is kept short because it is bounded only in frames and cannot be edited. `Backlog` does the queuing."""
_MONITORED_EVENTS = (
    FAILED_EVENTS | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_CONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED
)
_CONNECT_S = 2
_TIMED_OUT_S = 25
"""A handshake that fails after this long has timed out.

ZMQ ends a handshake after 30 s. If the peer's timer fires first, only the dial's age distinguishes that from a hang-up.
"""
_UNACKNOWLEDGED_MS = 10_000
"""How long data may stay unacknowledged before we reconnect.

TCP's backoff would leave a healed link idle for minutes.
"""
_NEEDS_SECRET = "it needs a secret, and we have none"
_NOBLOCK = zmq.NOBLOCK.value
_serials = count()


class Stage(Enum):
    """How far an outgoing connection has come."""

    CONNECTING = auto()
    HANDSHAKING = auto()
    OPEN = auto()
    ENDED = auto()


class Dial:
    """A ZMQ socket that connects once and never reconnects, so that its owner sees every disconnection.

    Its monitor costs two descriptors, so it is closed after the handshake. From then on, a socket that is not writable
    is either full or disconnected. It is full if the descriptor that the monitor reported still refers to the same
    inode.
    """

    def __init__(self, context: "zmq.Context[Socket]", keys: Keys | None, ip: IP, port: int) -> None:
        self.stage = Stage.CONNECTING
        self.began_at = time.monotonic()
        self.refusal: str | None = None
        """Why the peer refused the connection, if it gave a reason."""
        self.hang_up_reason: str | None = None
        """The reason to report if the peer keeps hanging up during the handshake."""
        self.has_timed_out = False
        """Whether the peer accepted the connection and never finished the handshake, as a frozen peer does."""
        self._has_keys = keys is not None
        self._descriptor, self._inode = -1, None
        self._monitor: Socket | None = None
        self._socket = socket = new_sender(context, keys, ip)
        try:
            socket.set(zmq.SNDHWM, _MAX_QUEUED_FRAMES)
            socket.set(zmq.RECONNECT_IVL, -1)
            socket.set(zmq.TCP_MAXRT, _UNACKNOWLEDGED_MS)
            self._monitor = open_monitor(context, socket, _MONITORED_EVENTS, f"dial-{next(_serials)}")
            socket.connect(join_address(str(ip), port))
        except zmq.ZMQError:
            self.close()
            raise

    @property
    def has_connected(self) -> bool:
        """Whether the TCP connection was ever made, whatever became of the handshake."""
        return self._descriptor >= 0

    def fileno(self) -> int:
        """Return the edge-triggered descriptor that signals a change. It is another one after `stop_monitoring`."""
        return (self._socket if self._monitor is None else self._monitor).fileno()

    def refresh(self) -> Stage:
        """Bring `stage` up to date, and return it."""
        if self._monitor is not None:
            for event, detail in read_events(self._monitor):
                self._handle_event(event, detail)
            if self.stage is Stage.CONNECTING and time.monotonic() - self.began_at > _CONNECT_S:
                self.stage = Stage.ENDED
        elif self._inode is None or not (self.can_send() or _inode_of(self._descriptor) == self._inode):
            self.stage = Stage.ENDED
        return self.stage

    def stop_monitoring(self) -> None:
        if self._monitor is not None:
            self._socket.monitor(None, 0)
            self._monitor.close()
            self._monitor = None

    def can_send(self) -> bool:
        return is_writable(self._socket)

    def send(self, frame: bytes) -> None:
        with suppress(zmq.Again):  # The connection has just closed, so the frame is lost like those in flight.
            self._socket.send(frame, _NOBLOCK)

    def close(self, linger_ms: int = 0) -> None:
        self._socket.monitor(None, 0)
        self.stop_monitoring()
        self._socket.close(linger_ms)

    def _handle_event(self, event: int, detail: int) -> None:
        """Update the stage, and the reason for any failure, from one event of the monitor."""
        if event == zmq.EVENT_CONNECTED:
            # If this descriptor was already closed and reused, a disconnect event follows and discards the inode.
            self.stage, self._descriptor, self._inode = Stage.HANDSHAKING, detail, _inode_of(detail)
            return
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.stage = Stage.OPEN
            return
        if self.stage is Stage.OPEN:
            self._inode = None  # The next `refresh` ends the dial, so the owner first sees that it was open.
            return
        self.stage = Stage.ENDED
        if event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL:
            self.has_timed_out = detail == errno.EAGAIN or time.monotonic() - self.began_at > _TIMED_OUT_S
            if not self.has_timed_out:
                self.hang_up_reason = (
                    "its secret differs from ours, or it has none" if self._has_keys else _NEEDS_SECRET
                )
        elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH and detail == NO_DESCRIPTORS:
            self.refusal = "it is at its limit of open files; raise its hard limit (ulimit -Hn, RLIMIT_NOFILE)"
        elif event == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL and detail == zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH:
            self.refusal = "we have a secret and it has none" if self._has_keys else _NEEDS_SECRET
        elif event & FAILED_EVENTS:
            self.refusal = self.refusal or "what listens there is not a kvratchet node"


def _inode_of(descriptor: int) -> int | None:
    try:
        return os.fstat(descriptor).st_ino
    except OSError:
        return None
