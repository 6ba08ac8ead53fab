"""Where control messages arrive. One thread owns it."""

import errno
from typing import Annotated

import msgspec
import zmq
from zmq.utils import z85

from ...events.codec import MAX_MESSAGE_BYTES, UNREADABLE
from ..address import Site, join_address, split_address
from .connection import BUNDLE_MESSAGES, FAILED_EVENTS, NO_DESCRIPTORS, Socket, is_readable, key_pair, news, watch
from .descriptors import Admission, Descriptors

_ZAP = "inproc://zeromq.zap.01"
_UNREAD_FRAMES = 64
"""For each connection. Further messages wait with their sender, where a re-send takes no more room."""
_PENDING_CONNECTIONS = 4096
_unbundle = msgspec.msgpack.Decoder[list[bytes]](
    Annotated[list[bytes], msgspec.Meta(max_length=BUNDLE_MESSAGES)]
).decode


class Inbox:
    """Every descriptor here is edge-triggered: wait on one only after its method has found nothing more."""

    def __init__(self, context: "zmq.Context[Socket]", site: Site, descriptors: Descriptors) -> None:
        self._descriptors = descriptors
        self._socket = context.socket(zmq.PULL)
        # ZMQ hangs up on a larger frame and tells nobody, so those just over our limit get through, to be counted.
        self._socket.set(zmq.MAXMSGSIZE, 2 * MAX_MESSAGE_BYTES)
        self._socket.set(zmq.RCVHWM, _UNREAD_FRAMES)
        self._socket.set(zmq.BACKLOG, _PENDING_CONNECTIONS)
        self._socket.set(zmq.IPV6, ":" in site.ip)
        self._monitor = watch(context, self._socket, FAILED_EVENTS, "inbox")
        self._authenticator = context.socket(zmq.REP)
        self._authenticator.bind(_ZAP)  # Without it, CURVE takes any client's key.
        # With a domain, ZMQ asks us about connections that have no key too. Probes and the limit on files need that.
        self._socket.set(zmq.ZAP_DOMAIN, b"kvratchet")
        self._request: list[bytes] = []
        """ZMQ's question about a connection, while the answer waits for descriptors."""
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
        """Stops once it has that many messages. A frame that is not a bundle comes as it is, to be counted."""
        messages: list[bytes] = []
        while len(messages) < enough and is_readable(self._socket):
            frame = self._socket.recv()
            try:
                messages += _unbundle(frame) or [frame]
            except UNREADABLE:
                messages.append(frame)
        return messages

    def process_handshakes(self, *, was_stalled: bool) -> int:
        """Answers ZMQ's authentication requests, and returns how many handshakes have failed.

        A peer is accepted if it has the key and there are enough descriptors.
        A probe ends with a reset, and peers give up on a node that `was_stalled`. Neither counts as a failure.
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
            for event, detail in news(self._monitor)
        )

    def close(self) -> None:
        self._socket.monitor(None, 0)
        for socket in (self._socket, self._monitor, self._authenticator):
            socket.close()
