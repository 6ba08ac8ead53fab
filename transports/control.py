"""The control channel over ZMQ: one inbox, and a bounded outbox for each peer. One thread owns it."""

from contextlib import suppress

import zmq

from ..events.codec import MAX_MESSAGE_BYTES
from ..events.peers import address_of

OUTBOX_MESSAGES = 50_000
_MAX_PEERS = 16_384
_GOODBYE_LINGER_MS = 500


class ControlChannel:
    def __init__(self, ip: str, port: int) -> None:
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, _MAX_PEERS)
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.set(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        self._outboxes: dict[str, zmq.Socket[bytes]] = {}
        self._used: set[str] = set()
        try:
            self._inbox.bind(f"tcp://{ip}:{port or '*'}")
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise OSError(
                error.errno, f"cannot listen on tcp://{ip}:{port}: {zmq.strerror(error.errno or 0)}"
            ) from None
        self.address = self._inbox.get_string(zmq.LAST_ENDPOINT)

    def fileno(self) -> int:
        """Edge-triggered: wait on it only after `receive` has returned None."""
        return self._inbox.fileno()

    def receive(self) -> bytes | None:
        events = self._inbox.get(zmq.EVENTS)
        assert isinstance(events, int)
        return self._inbox.recv() if events else None

    def send(self, to: str, message: bytes) -> None:
        """Drops the message if that peer's outbox is full: whatever matters is sent again."""
        self._used.add(to)
        with suppress(zmq.ZMQError):
            (self._outboxes.get(to) or self._connect(to)).send(message, zmq.NOBLOCK)

    def close_idle(self) -> None:
        """Closes the outboxes that were not used since the last call."""
        for to in self._outboxes.keys() - self._used:
            self._outboxes.pop(to).close(linger=0)
        self._used.clear()

    def close(self) -> None:
        self._context.destroy(linger=_GOODBYE_LINGER_MS)

    def _connect(self, to: str) -> "zmq.Socket[bytes]":
        outbox = self._outboxes[to] = self._context.socket(zmq.PUSH)
        outbox.set(zmq.SNDHWM, OUTBOX_MESSAGES)
        outbox.connect(address_of(to))
        return outbox
