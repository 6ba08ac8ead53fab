"""Where control messages leave: a bounded queue for each peer, so that a frozen one delays nobody else."""

import errno
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from itertools import count

import zmq

from ...events.codec import encode
from ...events.peers import address_of
from ..address import IP, Site, is_this_host, join_address, literal_ip, resolve, split_address
from .connection import BUNDLE_MESSAGES, FAILED_EVENTS, Socket, key_pair, news, watch

OUTBOX_FRAMES = 50_000

_BUNDLED_BYTES = 2**14
_WATCHED = FAILED_EVENTS | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
_HANG_UPS = 3
"""A wrong or missing key may show only as a hang-up in the handshake. So does a peer that exits, but only once."""
_NEEDS_SECRET = "it needs a secret=, and we have none"
_RESOLVE_AGAIN_S = 5
_RECONNECT_S = 0.4
"""Twice what ZMQ may pause before it dials again."""
_UNACKNOWLEDGED_MS = 10_000
"""After this a connection is made anew, since TCP's own retries would leave a healed link idle for minutes."""
_GOODBYE_LINGER_MS = 500
_NOBLOCK = zmq.NOBLOCK.value


class _Outbox:
    def __init__(self, socket: Socket, monitor: Socket, address: str) -> None:
        self.socket = socket
        self.monitor = monitor
        self.host, self.port = split_address(address)
        self.early: list[bytes] | None = []
        """Frames from before its host was resolved."""
        self.used_at = time.monotonic()
        self.down_since: float | None = self.used_at
        self.was_disconnected = False
        self.lost_at: float | None = None
        """When a working connection closed, until it is made again or reported."""
        self.hang_ups = 0
        self.refusal: str | None = None

    def put(self, frame: bytes) -> None:
        """Drops the frame if there is no room: whatever matters is sent again."""
        if self.early is None:
            with suppress(zmq.Again):
                self.socket.send(frame, _NOBLOCK)
        elif len(self.early) < OUTBOX_FRAMES:
            self.early.append(frame)

    def close(self, linger_ms: int = 0) -> None:
        self.socket.monitor(None, 0)
        self.monitor.close()
        self.socket.close(linger_ms)


class Outboxes:
    """Any thread may use it, and no call waits."""

    def __init__(self, context: "zmq.Context[Socket]", site: Site, idle_s: float) -> None:
        self._context = context
        self._site = site
        self._keys = key_pair(site.key) if site.key else None
        self._idle_s = idle_s
        self._lock = threading.Lock()
        self._open: dict[str, _Outbox] = {}
        self._serials = count()

    def send_all(self, unsent: deque[tuple[str, bytes]]) -> None:
        with self._lock:
            by_peer: defaultdict[str, list[bytes]] = defaultdict(list)
            while unsent:
                to, message = unsent.popleft()
                by_peer[to].append(message)
            for to, messages in by_peer.items():
                step = BUNDLE_MESSAGES if max(map(len, messages)) <= _BUNDLED_BYTES else 1
                for first in range(0, len(messages), step):
                    self._send(to, encode(messages[first : first + step]))

    def is_connected(self, to: str) -> bool:
        with self._lock:
            outbox = self._open.get(to)
            if outbox is not None:
                self._read_news(outbox, time.monotonic())
            return outbox is not None and outbox.down_since is None and not outbox.was_disconnected

    def tend(self) -> list[tuple[str, str]]:
        """Closes the outboxes that are idle or of no use. Returns each peer that will not have us, and why."""
        refusals: list[tuple[str, str]] = []
        now = time.monotonic()
        with self._lock:
            for to, outbox in list(self._open.items()):
                self._read_news(outbox, now)
                if outbox.refusal:
                    refusals.append((to, outbox.refusal))
                may_have_moved = now - (outbox.down_since or now) > _RESOLVE_AGAIN_S and not literal_ip(outbox.host)
                if outbox.refusal or may_have_moved or now - outbox.used_at > self._idle_s:
                    self._open.pop(to).close()
        return refusals

    def take_lost(self) -> list[str]:
        """Each peer whose connection has closed and stays so, once. Call it after `tend`."""
        now = time.monotonic()
        with self._lock:
            lost = [to for to, outbox in self._open.items() if now - (outbox.lost_at or now) > _RECONNECT_S]
            for to in lost:
                self._open[to].lost_at = None
            return lost

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1].close(_GOODBYE_LINGER_MS)

    def _send(self, to: str, frame: bytes) -> None:
        outbox = self._open.get(to)
        if outbox is None:
            try:
                outbox = self._open[to] = self._new_outbox(address_of(to))
            except zmq.ZMQError:
                return  # out of descriptors, or closed
        outbox.used_at = time.monotonic()
        outbox.put(frame)

    def _new_outbox(self, address: str) -> _Outbox:
        socket = self._context.socket(zmq.PUSH)
        socket.set(zmq.SNDHWM, OUTBOX_FRAMES)
        socket.set(zmq.TCP_MAXRT, _UNACKNOWLEDGED_MS)
        socket.set(zmq.CONNECT_TIMEOUT, 2000)
        if self._keys is not None:
            socket.set(zmq.CURVE_SERVERKEY, self._keys[0])
            socket.set(zmq.CURVE_PUBLICKEY, self._keys[0])
            socket.set(zmq.CURVE_SECRETKEY, self._keys[1])
        outbox = _Outbox(socket, watch(self._context, socket, _WATCHED, f"outbox-{next(self._serials)}"), address)
        if ip := literal_ip(outbox.host):
            self._connect(outbox, ip)
        else:  # ZMQ would resolve it on the thread that serves every peer
            threading.Thread(target=self._resolve, args=[outbox], name="kvratchet-resolve", daemon=True).start()
        return outbox

    def _resolve(self, outbox: _Outbox) -> None:
        with suppress(OSError):  # it is tried again with the next outbox
            ip = resolve(outbox.host)
            with self._lock:
                if not outbox.socket.closed:
                    self._connect(outbox, ip)

    def _connect(self, outbox: _Outbox, ip: IP) -> None:
        if self._site.is_loopback and not (ip.is_loopback or is_this_host(ip)):
            outbox.refusal = (
                "it is on another host, and could not dial our loopback address;"
                " set listen=, or advertise=, to an address that it can reach"
            )
            return
        outbox.socket.set(zmq.IPV6, ip.version == 6)
        outbox.socket.connect(join_address(str(ip), outbox.port))
        early, outbox.early = outbox.early, None
        for frame in early or ():
            outbox.put(frame)

    def _read_news(self, outbox: _Outbox, now: float) -> None:
        for event, detail in news(outbox.monitor):
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                outbox.hang_ups, outbox.down_since, outbox.lost_at = 0, None, None
            elif event == zmq.EVENT_DISCONNECTED:
                outbox.lost_at = outbox.lost_at if outbox.down_since else now
                outbox.down_since, outbox.was_disconnected = outbox.down_since or now, True
            elif event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL:
                outbox.hang_ups += detail != errno.EAGAIN  # a frozen peer lets the handshake time out
                if outbox.hang_ups >= _HANG_UPS:
                    outbox.refusal = "its secret= differs from ours, or it has none" if self._keys else _NEEDS_SECRET
            elif detail == zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH:
                outbox.refusal = "we have a secret= and it has none" if self._keys else _NEEDS_SECRET
            else:
                outbox.refusal = "what listens there is not a kvratchet node"
