"""The sending side of the control channel. Each peer has its own bounded queue, so a frozen peer delays no other."""

import select
import selectors
import threading
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

import zmq

from ...events.peers import address_of, is_peer
from ..address import IP, Site, is_this_host, literal_ip, resolve, split_address
from .backlog import Backlog, Outgoing, queued_size
from .connection import Socket, key_pair
from .descriptors import SHORTAGE_S, SPARE, Descriptors
from .dial import DESCRIPTORS, Dial, Stage

PEER_BYTES = 64 * 2**20
"""The most bytes that may be queued for one peer."""
TOTAL_BYTES = 256 * 2**20
"""The most bytes that may be queued for all peers together."""

_MAX_HANG_UPS = 3
"""This many hang-ups in the handshake count as a refusal.

A wrong or missing key may show only as a hang-up. A peer that exits also hangs up, but only once.
"""
_RESOLVE_AGAIN_S = 5
_LOST_S = 0.4
"""How long a connection must stay down before its peer is reported lost. It allows two attempts to reconnect."""
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 1.0
_ABANDON_S = 10
"""How long messages are kept for an unreachable peer, counted from the latest of them."""
_REMEMBER_REMOVED_S = 2
"""How long a removed outbox is remembered. It must exceed the lifetime of caches that rely on `is_connected`."""
_DIALS_WHEN_SHORT = 8
_NEW_DIAL_S = 0.25
_DIALS_TO_GONE_PEERS = 4
_GONE_DIAL_S = 2
_UNREACHED_EVERY_S = 1
_FLUSH_S = 0.5
_LOOPBACK_REFUSAL = (
    "it is on another host, and could not dial our loopback address;"
    " set listen=, or advertise=, to an address that it can reach"
)


class ConnectionReport(NamedTuple):
    """The connection problems that one call of `Outboxes.maintain` found."""

    refusals: list[tuple[str, str]]
    """Each peer or address that refused the connection, with the reason."""
    lost: list[str]
    """Each peer whose connection closed and could not be made again. A loss is reported once."""
    unreached: list[tuple[str, float]]
    """Each peer that another attempt failed to reach, and when the outage began. Reported at most once a second."""


class _Outbox:
    """The messages for one peer, and the connection to it. Between attempts to connect it holds no descriptor."""

    def __init__(self, address: str, now: float) -> None:
        self.address = address
        self.peer: str | None = None
        """The peer's id, or None while messages have been sent only to the bare address."""
        self.host, self.port = split_address(address)
        self.ip = literal_ip(self.host)
        self.resolved_at: float | None = None
        """When the host name was last looked up, or None if it never was."""
        self.is_resolving = False
        self.backlog = Backlog()
        self.dial: Dial | None = None
        self.watched_fd: int | None = None
        self.used_at = self.next_dial_at = now
        self.down_since: float | None = now
        """Since when there has been no open connection, or None while there is one."""
        self.was_disconnected = False
        """Whether a connection to this peer has closed, so that a later one may lead to its successor."""
        self.lost_at: float | None = None
        """When a working connection closed. It is cleared on reconnecting, or once the loss is reported."""
        self.has_timed_out = False
        """Whether the last finished dial timed out in its handshake."""
        self.is_gone = False
        """Whether the node has given up on the peer, so that its messages get only one attempt to connect."""
        self.unreached_at = self.reported_at = now
        """When the latest attempt that could not connect began, and when such an attempt was last reported."""
        self.hang_ups = 0
        self.refusal: str | None = None


class Outboxes:
    """The outboxes of all peers. Any thread may use this object, and only `close` blocks.

    A message is addressed to a peer id or to a bare address. Messages for a bare address share the outbox of the latest
    peer at that address, which saves both sides a connection.
    """

    def __init__(self, context: "zmq.Context[Socket]", site: Site, descriptors: Descriptors, idle_s: float) -> None:
        self.queued_bytes = 0
        self._context = context
        self._site = site
        self._keys = key_pair(site.key) if site.key else None
        self._descriptors = descriptors
        self._idle_s = idle_s
        self._lock = threading.Lock()
        self._all: dict[_Outbox, None] = {}
        self._by_target: dict[str, _Outbox] = {}
        """The outbox for each peer id and each bare address."""
        self._nonempty: set[_Outbox] = set()
        """The outboxes that have messages queued, other than heartbeats."""
        self._new_dials: dict[_Outbox, float] = {}
        """The outboxes with a recent dial that has not finished its handshake, and when each dial began."""
        self._dials_to_gone: set[_Outbox] = set()
        self._awaiting_descriptors: dict[_Outbox, float] = {}
        """The outboxes that cannot dial for lack of descriptors, and since when."""
        self._removed_at: dict[str, float] = {}
        """When each peer's outbox was removed, if that was recent. A new outbox might connect to a successor."""
        self._selector = selectors.DefaultSelector()
        self.ready_fd: int = self._selector.fileno()
        """A descriptor that is readable when `serve` has work to do."""

    def send_all(self, unsent: deque[Outgoing]) -> None:
        """Move all messages from `unsent` to their outboxes, and send what can be sent without blocking."""
        with self._lock:
            now = time.monotonic()
            written: dict[_Outbox, None] = {}
            while unsent:
                message = unsent.popleft()
                outbox = self._by_target.get(message.to) or self._open_outbox(message.to, now)
                self._queue(outbox, message)
                outbox.is_gone = message.is_for_gone_peer
                written[outbox] = None
            for outbox in written:
                outbox.used_at = now
                self._advance(outbox, now)

    def serve(self) -> None:
        """Advance the outboxes whose handshake has ended, or whose connection is writable again."""
        with self._lock:
            self._serve()

    def is_connected(self, peer: str) -> bool:
        """Return whether a connection to the peer is open and has never been interrupted."""
        with self._lock:
            outbox = self._by_target.get(peer)
            if outbox is not None:
                self._advance(outbox, time.monotonic())
            return outbox is not None and outbox.down_since is None and not outbox.was_disconnected

    def locate(self, peer: str) -> tuple[IP, int] | None:
        """Return the peer's IP address and port, if it has an outbox and its host has been resolved."""
        with self._lock:
            outbox = self._by_target.get(peer)
            return None if outbox is None or outbox.ip is None else (outbox.ip, outbox.port)

    def forget(self, peer: str) -> None:
        """Drop the messages queued for the peer. Close its connection too, unless others wait for the bare address."""
        with self._lock:
            if (outbox := self._by_target.get(peer)) is None:
                return
            if self._by_target.get(outbox.address) is not outbox:
                self._remove(outbox)
                return
            # Messages for the bare address are kept for the next node that listens there.
            size = outbox.backlog.size
            outbox.backlog.keep_only(outbox.address)
            self._update_totals(outbox, size)
            if outbox.backlog:
                del self._by_target[peer]
                self._removed_at[peer], outbox.peer = time.monotonic(), None
            else:
                self._remove(outbox)

    def maintain(self) -> ConnectionReport:
        """Redial where that is due, remove the outboxes that are no longer needed, and report any problems."""
        refusals, lost, unreached = report = ConnectionReport([], [], [])
        with self._lock:
            now = time.monotonic()
            for outbox in list(self._all):
                self._advance(outbox, now)
                if outbox.refusal:
                    refusals += [(target, outbox.refusal) for target in self._targets_of(outbox)]
                elif self._is_lost(outbox, now):
                    outbox.lost_at = None
                    lost += [outbox.peer] if outbox.peer else []
                elif (
                    outbox.peer and outbox.down_since and outbox.unreached_at > outbox.reported_at + _UNREACHED_EVERY_S
                ):
                    outbox.reported_at = now
                    unreached.append((outbox.peer, outbox.down_since))
                if outbox.refusal or self._should_remove(outbox, now):
                    self._remove(outbox)
            self._removed_at = {peer: at for peer, at in self._removed_at.items() if now - at < _REMEMBER_REMOVED_S}
            if self._awaiting_descriptors and now - next(iter(self._awaiting_descriptors.values())) > SHORTAGE_S:
                self._descriptors.note_shortage()
        return report

    def close(self) -> None:
        """Close all connections. Queued messages get half a second to leave, if a connection is open or being made."""
        end, poller = time.monotonic() + _FLUSH_S, select.poll()
        poller.register(self.ready_fd, select.POLLIN)
        while (left_s := end - time.monotonic()) > 0:
            with self._lock:
                self._serve()
                if not any(outbox.backlog and (outbox.dial or outbox.is_resolving) for outbox in self._all):
                    break
            poller.poll(min(left_s, 0.05) * 1000)
        with self._lock:
            for outbox in list(self._all):
                self._remove(outbox)
            self._selector.close()

    # The queues

    def _open_outbox(self, to: str, now: float) -> _Outbox:
        """Return an outbox for a new target. It takes over the address's outbox unless that belongs to another peer."""
        address = address_of(to)
        outbox = self._by_target.get(address)
        if outbox is None or outbox.peer is not None:
            self._all[outbox := _Outbox(address, now)] = None
            self._by_target[address] = outbox
        if is_peer(to):
            self._by_target[to] = outbox
            outbox.peer, outbox.was_disconnected, outbox.lost_at = to, to in self._removed_at, None
        return outbox

    def _queue(self, outbox: _Outbox, message: Outgoing) -> None:
        """Queue the message, or drop it if it does not fit. A dropped message is re-sent only if a state owes it."""
        backlog = outbox.backlog
        if message.is_heartbeat or message in backlog or self._make_space(outbox, queued_size(message)):
            size = backlog.size
            backlog.add(message)
            self._update_totals(outbox, size)

    def _make_space(self, outbox: _Outbox, needed: int) -> bool:
        """Return whether `needed` more bytes fit. Past the total limit, halve the longest queues for a short one."""
        size = outbox.backlog.size
        if size + needed > PEER_BYTES:
            return False
        while self.queued_bytes + needed > TOTAL_BYTES:
            if not self._nonempty or (size and size + needed > TOTAL_BYTES // len(self._nonempty)):
                return False
            longest = max(self._nonempty, key=lambda other: other.backlog.size)
            before = longest.backlog.size
            longest.backlog.shrink(before // 2)
            self._update_totals(longest, before)
        return True

    def _update_totals(self, outbox: _Outbox, size_before: int) -> None:
        """Update `queued_bytes` and `_nonempty` after the outbox's backlog has changed."""
        self.queued_bytes += outbox.backlog.size - size_before
        if outbox.backlog.size:
            self._nonempty.add(outbox)
        else:
            self._nonempty.discard(outbox)

    def _targets_of(self, outbox: _Outbox) -> list[str]:
        """Return the peer id and the address that currently map to the outbox."""
        return [to for to in (outbox.peer, outbox.address) if to and self._by_target.get(to) is outbox]

    def _should_remove(self, outbox: _Outbox, now: float) -> bool:
        """Return whether the outbox has been idle for too long, or is disconnected with nothing left to wait for."""
        if outbox.down_since is None:
            return now - outbox.used_at > self._idle_s
        if outbox.lost_at is not None:  # Keep it to report the loss, unless the peer stays frozen.
            return outbox.has_timed_out and now - outbox.used_at > self._idle_s
        # A node may still start at a bare address, but a peer that is gone does not come back.
        timeout_s = min(_ABANDON_S, self._idle_s) if outbox.peer else self._idle_s
        return not outbox.backlog or now - outbox.used_at > timeout_s

    def _remove(self, outbox: _Outbox) -> None:
        self._end_dial(outbox)
        for target in self._targets_of(outbox):
            del self._by_target[target]
        if outbox.peer is not None:
            self._removed_at[outbox.peer] = time.monotonic()
        del self._all[outbox]
        self._awaiting_descriptors.pop(outbox, None)
        self._nonempty.discard(outbox)
        self.queued_bytes -= outbox.backlog.size

    # The connections

    def _serve(self) -> None:
        now = time.monotonic()
        for key, _ in self._selector.select(0):
            self._advance(key.data, now)
        while self._awaiting_descriptors:
            self._advance(first := next(iter(self._awaiting_descriptors)), now)
            if first in self._awaiting_descriptors:
                break

    def _advance(self, outbox: _Outbox, now: float) -> None:
        """Connect and send as far as is possible now, and watch for the event that allows more."""
        if outbox.dial is not None:
            self._advance_dial(outbox, outbox.dial, now)
        if outbox.dial is None:
            if (outbox.backlog or outbox.lost_at is not None) and now >= outbox.next_dial_at and not outbox.refusal:
                self._begin_dial(outbox, now)
            else:
                self._awaiting_descriptors.pop(outbox, None)

    def _advance_dial(self, outbox: _Outbox, dial: Dial, now: float) -> None:
        """Act on the dial's stage: send if it is open, wait if it is connecting, and plan a retry if it has ended."""
        stage = dial.refresh()
        if stage is Stage.OPEN and outbox.down_since is not None:
            self._set_watched_fd(outbox, None)
            self._new_dials.pop(outbox, None)
            self._dials_to_gone.discard(outbox)
            dial.stop_monitoring()
            outbox.hang_ups, outbox.down_since, outbox.lost_at, outbox.has_timed_out = 0, None, None, False
            stage = dial.refresh()
        if stage is Stage.OPEN:
            backlog, size = outbox.backlog, outbox.backlog.size
            while backlog and dial.can_send():
                dial.send(backlog.take_frame())
            self._update_totals(outbox, size)
            self._set_watched_fd(outbox, dial.fileno() if backlog else None)
        elif stage is not Stage.ENDED and not (outbox.is_gone and now - dial.began_at > _GONE_DIAL_S):
            self._set_watched_fd(outbox, dial.fileno())
        elif outbox.down_since is None:
            outbox.down_since, outbox.lost_at, outbox.next_dial_at, outbox.was_disconnected = now, now, now, True
            self._end_dial(outbox)
        else:
            if outbox.is_gone:
                size, outbox.backlog = outbox.backlog.size, Backlog()
                self._update_totals(outbox, size)
            elif not dial.has_connected:
                outbox.unreached_at = dial.began_at
            outbox.has_timed_out = dial.has_timed_out
            outbox.hang_ups += dial.hang_up_reason is not None
            outbox.refusal = dial.refusal or (dial.hang_up_reason if outbox.hang_ups >= _MAX_HANG_UPS else None)
            outbox.next_dial_at = now + min(max(_SHORTEST_PAUSE_S, (now - outbox.down_since) / 30), _LONGEST_PAUSE_S)
            self._end_dial(outbox)

    def _is_lost(self, outbox: _Outbox, now: float) -> bool:
        """Return whether a closed connection has stayed down long enough to report, and the peer is not just frozen."""
        # TCP also drops the connection to a frozen peer with full buffers, but that peer's kernel accepts a new one.
        is_frozen = outbox.has_timed_out or (outbox.dial is not None and outbox.dial.stage is Stage.HANDSHAKING)
        return outbox.lost_at is not None and now - outbox.lost_at > _LOST_S and not is_frozen

    def _begin_dial(self, outbox: _Outbox, now: float) -> None:
        """Start to connect, unless the host is unresolved, the peer could not reply, or a limit is reached."""
        self._resolve_if_due(outbox, now)
        ip, waits_since = outbox.ip, self._awaiting_descriptors.get(outbox, now)
        if ip is None or (outbox.is_gone and len(self._dials_to_gone) >= _DIALS_TO_GONE_PEERS):
            self._awaiting_descriptors.pop(outbox, None)
            outbox.unreached_at = now if ip is None and outbox.resolved_at is not None else outbox.unreached_at
            return
        if self._site.is_loopback and not (ip.is_loopback or is_this_host(ip)):
            outbox.refusal = _LOOPBACK_REFUSAL
            return
        if self._may_dial(now):
            with suppress(zmq.ZMQError):  # Other code has taken the descriptors since they were counted.
                outbox.dial = Dial(self._context, self._keys, ip, outbox.port)
        if outbox.dial is None:
            self._awaiting_descriptors[outbox] = waits_since
            return
        self._awaiting_descriptors.pop(outbox, None)
        self._new_dials[outbox] = now
        if outbox.is_gone:
            self._dials_to_gone.add(outbox)
        self._descriptors.note_dial()
        self._advance_dial(outbox, outbox.dial, now)

    def _may_dial(self, now: float) -> bool:
        """Take the descriptors for a dial, and return whether there were enough.

        A dial needs more descriptors than an open connection, so near the limit only a few run at once.
        """
        new = self._new_dials
        while new and now - next(iter(new.values())) > _NEW_DIAL_S:
            del new[next(iter(new))]
        return self._descriptors.take(DESCRIPTORS, SPARE // 4 if len(new) < _DIALS_WHEN_SHORT else 8 * SPARE)

    def _end_dial(self, outbox: _Outbox) -> None:
        if outbox.dial is not None:
            self._set_watched_fd(outbox, None)
            self._new_dials.pop(outbox, None)
            self._dials_to_gone.discard(outbox)
            outbox.dial.close(int(_FLUSH_S * 1000) if outbox.dial.stage is Stage.OPEN else 0)
            outbox.dial = None

    def _set_watched_fd(self, outbox: _Outbox, descriptor: int | None) -> None:
        """Make `descriptor` the one that wakes this outbox. None stops watching."""
        if descriptor != outbox.watched_fd:
            if outbox.watched_fd is not None:
                with suppress(KeyError):  # Ctrl-C may have interrupted the last call before it registered.
                    self._selector.unregister(outbox.watched_fd)
            outbox.watched_fd = descriptor
            if descriptor is not None:
                self._selector.register(descriptor, selectors.EVENT_READ, outbox)

    def _resolve_if_due(self, outbox: _Outbox, now: float) -> None:
        """Look up the host name on a new thread. ZMQ would do that on the thread that serves every peer."""
        is_due = outbox.resolved_at is None or now - outbox.resolved_at > _RESOLVE_AGAIN_S
        if is_due and not outbox.is_resolving and literal_ip(outbox.host) is None:
            outbox.is_resolving = True
            threading.Thread(target=self._resolve, args=[outbox], name="kvratchet-resolve", daemon=True).start()

    def _resolve(self, outbox: _Outbox) -> None:
        ip = outbox.ip
        with suppress(OSError):  # It is looked up again before a later dial.
            ip = resolve(outbox.host)
        with self._lock:
            outbox.ip, outbox.resolved_at, outbox.is_resolving = ip, time.monotonic(), False
            if outbox in self._all:
                self._advance(outbox, outbox.resolved_at)
