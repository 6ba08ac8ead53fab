"""What both ends of a control connection share: keys, socket options, and the monitoring of handshakes."""

import hmac
import struct
from collections.abc import Iterator

import zmq
from zmq.utils import z85

from ..address import IP

Socket = zmq.Socket[bytes]
Keys = tuple[bytes, bytes]

BUNDLE_MESSAGES = 256
"""The most messages in one frame. Each frame is a bundle: a MessagePack list of messages for one peer."""
FAILED_EVENTS = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
NO_DESCRIPTORS = 500
"""The status with which a node that has too few file descriptors ends a handshake."""
_EVENTS, _POLLIN, _POLLOUT = zmq.EVENTS, zmq.POLLIN.value, zmq.POLLOUT.value
_EVENT = struct.Struct("=HI")
_KEEPALIVE = {zmq.TCP_KEEPALIVE: 1, zmq.TCP_KEEPALIVE_IDLE: 10, zmq.TCP_KEEPALIVE_INTVL: 2, zmq.TCP_KEEPALIVE_CNT: 5}


def key_pair(key: bytes) -> Keys:
    """Derive the public and secret CURVE keys from a site's key, in the Z85 encoding that ZMQ takes."""
    secret = z85.encode(hmac.digest(key, b"control", "sha256"))
    return zmq.curve_public(secret), secret


def new_context(max_sockets: int) -> "zmq.Context[Socket]":
    """Return a ZMQ context whose sockets use TCP keepalives, and discard unsent frames when they close."""
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, max_sockets)
    for option, value in {zmq.LINGER: 0, **_KEEPALIVE}.items():
        context.setsockopt(option, value)
    return context


def new_sender(context: "zmq.Context[Socket]", keys: Keys | None, ip: IP) -> Socket:
    """Return a socket that is ready to connect to an inbox at that IP address."""
    socket = context.socket(zmq.PUSH)
    socket.set(zmq.IPV6, ip.version == 6)
    if keys is not None:
        socket.set(zmq.CURVE_SERVERKEY, keys[0])
        socket.set(zmq.CURVE_PUBLICKEY, keys[0])
        socket.set(zmq.CURVE_SECRETKEY, keys[1])
    return socket


def open_monitor(context: "zmq.Context[Socket]", socket: Socket, events: int, name: str) -> Socket:
    """Return a socket that receives the given events of `socket`.

    Its queue is unbounded, because ZMQ would stop all traffic while the queue was full.
    """
    monitor = context.socket(zmq.PAIR)
    try:
        socket.monitor(f"inproc://{name}", events)
    except zmq.ZMQError:
        monitor.close()
        raise
    monitor.set(zmq.RCVHWM, 0)
    monitor.connect(f"inproc://{name}")
    return monitor


def is_readable(socket: Socket) -> bool:
    events = socket.get(_EVENTS)
    assert isinstance(events, int)
    return bool(events & _POLLIN)


def is_writable(socket: Socket) -> bool:
    events = socket.get(_EVENTS)
    assert isinstance(events, int)
    return bool(events & _POLLOUT)


def read_events(monitor: Socket) -> Iterator[tuple[int, int]]:
    """Yield each pending event of a monitor with its detail, such as a descriptor or an error number."""
    while is_readable(monitor):
        yield _EVENT.unpack(monitor.recv_multipart()[0])
