"""The receiving side of the control channel."""

import errno
from typing import Annotated

import msgspec
import zmq
from zmq.utils import z85

from ...events.codec import MAX_MESSAGE_BYTES, UNREADABLE
from ..address import Site, join_address, split_address
from .connection import (
    BUNDLE_MESSAGES,
    FAILED_EVENTS,
    NO_DESCRIPTORS,
    Socket,
    is_readable,
    key_pair,
    open_monitor,
    read_events,
)
from .descriptors import Admission, Descriptors

_ZAP = "inproc://zeromq.zap.01"
_UNREAD_FRAMES = 64
"""The most unread frames for each connection. Further messages wait at their sender, which merges re-sends."""
_PENDING_CONNECTIONS = 4096
_unbundle = msgspec.msgpack.Decoder[list[bytes]](
    Annotated[list[bytes], msgspec.Meta(max_length=BUNDLE_MESSAGES)]
).decode


class Inbox:
    """The socket on which a node accepts control connections and receives messages. One thread owns it.

    Its descriptors are edge-triggered. Wait on `messages_fd` only after `receive` has found nothing more, and on
    `handshake_fds` only after `process_handshakes`.
    """

    def __init__(self, context: "zmq.Context[Socket]", site: Site, descriptors: Descriptors) -> None:
        self._descriptors = descriptors
        self._socket = context.socket(zmq.PULL)
        # ZMQ silently disconnects on a larger frame. Its limit is above ours so that we can count oversized ones.
        self._socket.set(zmq.MAXMSGSIZE, 2 * MAX_MESSAGE_BYTES)
        self._socket.set(zmq.RCVHWM, _UNREAD_FRAMES)
        self._socket.set(zmq.BACKLOG, _PENDING_CONNECTIONS)
        self._socket.set(zmq.IPV6, ":" in site.ip)
        self._monitor = open_monitor(context, self._socket, FAILED_EVENTS, "inbox")
        self._authenticator = context.socket(zmq.REP)
        self._authenticator.bind(_ZAP)  # Without an authenticator, CURVE accepts any client's key.
        # A domain makes ZMQ ask us about connections without a key too, which probes and `Descriptors` rely on.
        self._socket.set(zmq.ZAP_DOMAIN, b"kvratchet")
        self._request: list[bytes] = []
        """The authentication request from ZMQ whose answer is waiting for free descriptors, if any."""
        self._expected_key: bytes | None = None
        if site.key:
            public, secret = key_pair(site.key)
            self._expected_key = z85.decode(public)
            self._socket.set(zmq.CURVE_SECRETKEY, secret)
            self._socket.set(zmq.CURVE_SERVER, 1)
        listen = join_address(site.ip, site.port)
        try:
            self._socket.bind(listen)
        except zmq.ZMQError as error:
            raise OSError(error.errno, f"cannot listen on {listen}: {zmq.strerror(error.errno or 0)}") from None
        host, port = site.advertised or (site.ip, 0)
        self.address = join_address(host, port or split_address(self._socket.get_string(zmq.LAST_ENDPOINT))[1])
        self.messages_fd = self._socket.fileno()
        self.handshake_fds = (self._authenticator.fileno(), self._monitor.fileno())

    def receive(self, enough: int) -> list[bytes]:
        """Return the messages that have arrived, stopping once there are `enough`.

        A frame that is not a valid bundle is returned as one message, so that the caller counts it as dropped.
        """
        messages: list[bytes] = []
        while len(messages) < enough and is_readable(self._socket):
            frame = self._socket.recv()
            try:
                messages += _unbundle(frame) or [frame]
            except UNREADABLE:
                messages.append(frame)
        return messages

    def process_handshakes(self, *, was_stalled: bool) -> int:
        """Answer ZMQ's authentication requests, and return how many handshakes have failed.

        A peer is accepted if it has the key and there are enough descriptors. Two kinds of broken handshake are not
        counted: a reset, which is how a probe ends, and a peer that gave up while this node `was_stalled`.
        """
        while is_readable(self._authenticator) or self._request:
            version, request, *_, key = self._request = self._request or self._authenticator.recv_multipart()
            if self._expected_key not in (None, key):
                status = 400
            elif (admission := self._descriptors.admit()) is Admission.NOT_YET:
                break
            else:
                status = 200 if admission is Admission.YES else NO_DESCRIPTORS
            self._request = []
            self._authenticator.send_multipart([version, request, b"%d" % status, b"", b"", b""])  # pyright: ignore[reportUnknownMemberType]
        return sum(
            event != zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL or not (was_stalled or detail == errno.ECONNRESET)
            for event, detail in read_events(self._monitor)
        )

    def close(self) -> None:
        self._socket.monitor(None, 0)
        for socket in (self._socket, self._monitor, self._authenticator):
            socket.close()
