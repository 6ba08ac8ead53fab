"""Finds out whether a silent peer's process runs while its Python code does not, as in a call that holds the GIL.

A probe opens two connections to the peer's control port. On one, ZMQ's own thread sends its greeting, which needs
no Python. On the other we attempt the handshake, which only the node's Python thread can approve.

    greeting   handshake
    none       any          the process is dead, stopped or cut off
    came       waits        the process is busy
    came       done         the node runs, so its silence means that its messages do not reach us

ZMTP heartbeats on the ordinary connection cannot tell the last two apart, and go unanswered once the peer's
queue of unread messages is full.
"""

import socket
from collections.abc import Mapping
from contextlib import suppress

import zmq

from ..address import IP, RESET_ON_CLOSE, Site, family_of, join_address
from .connection import Keys, Socket, is_writable, key_pair, new_sender
from .descriptors import SPARE, Descriptors

_DESCRIPTORS = 3
_GREETING_BEGINS = b"\xff"


class _Probe:
    """The two connections that probe one peer: a plain one for the greeting, and a ZMQ one for the handshake."""

    def __init__(self, context: "zmq.Context[Socket]", keys: Keys | None, ip: IP, port: int) -> None:
        self._ip, self._port = ip, port
        self._plain: socket.socket | None = None
        self._handshake = new_sender(context, keys, ip)
        self._handshake.set(zmq.IMMEDIATE, 1)  # The socket then becomes writable when its handshake is done.
        self._handshake.connect(join_address(str(ip), port))

    def request_greeting(self) -> None:
        """Open a new plain connection, on which a running peer will send its greeting."""
        self._close_plain()
        with suppress(OSError):
            self._plain = socket.socket(family_of(self._ip))
            self._plain.setblocking(False)
            # The peer does not count a reset as a failed handshake.
            self._plain.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
            self._plain.connect_ex((str(self._ip), self._port))

    def has_greeting(self) -> bool:
        with suppress(OSError):
            return self._plain is not None and self._plain.recv(1, socket.MSG_PEEK) == _GREETING_BEGINS
        return False

    def is_handshake_done(self) -> bool:
        return is_writable(self._handshake)

    def close(self) -> None:
        self._close_plain()
        self._handshake.close()

    def _close_plain(self) -> None:
        if self._plain is not None:
            self._plain.close()
            self._plain = None


class Probes:
    """The probes in progress, by peer. One thread owns this object, and no call blocks."""

    def __init__(self, context: "zmq.Context[Socket]", site: Site, descriptors: Descriptors) -> None:
        self._context = context
        self._keys = key_pair(site.key) if site.key else None
        self._descriptors = descriptors
        self._open: dict[str, _Probe] = {}

    def begin(self, peers: Mapping[str, tuple[IP, int]]) -> None:
        """Begin a round of probes of these peers, and end the probes of all others."""
        for peer, probe in list(self._open.items()):
            if peer not in peers or probe.is_handshake_done():
                self._open.pop(peer).close()
        for peer, (ip, port) in peers.items():
            if peer not in self._open and self._descriptors.take(_DESCRIPTORS, SPARE // 2):
                with suppress(zmq.ZMQError):  # Without a probe, the peer is judged by its silence alone.
                    self._open[peer] = _Probe(self._context, self._keys, ip, port)
            if peer in self._open:
                self._open[peer].request_greeting()

    def busy(self) -> list[str]:
        """Return the peers that this round has found busy."""
        return [peer for peer, probe in self._open.items() if probe.has_greeting() and not probe.is_handshake_done()]

    def close(self) -> None:
        self.begin({})
