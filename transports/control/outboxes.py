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
from ..address import IP, Site, is_this_host, resolve
from .backlog import Backlog, Outgoing, queued_size
from .connection import Socket, key_pair
from .descriptors import SHORTAGE_S, SPARE, Descriptors
from .dial import DESCRIPTORS, Dial, Stage
from .outbox import Outbox

PEER_BYTES = 64 * 2**20
"""The most bytes that may be queued for one peer."""
TOTAL_BYTES = 256 * 2**20
"""The most bytes that may be queued for all peers together."""

_REMEMBER_REMOVED_S = 2
"""How long a removed outbox is remembered. It must exceed the lifetime of caches that rely on `is_connected`."""
_DIALS_WHEN_SHORT, _NEW_DIAL_S = 8, 0.25
"""How many new dials may run while descriptors are short, and for how long a dial counts as new."""
_DIALS_TO_GONE_PEERS, _GONE_DIAL_S = 4, 2
"""How many dials to peers that were given up may run at once, and how long each may take."""
_FLUSH_S = 0.5
_LOOPBACK_REFUSAL = (
    "it is on another host, and could not dial our loopback address;"
    " set option listen, or advertise, to an address that it can reach"
)


class ConnectionReport(NamedTuple):
    """The connection problems that one call of `Outboxes.maintain` found."""

    refusals: list[tuple[str, str]]
    """Each peer or address that refused the connection, with the reason."""
    lost: list[str]
    """Each peer whose connection closed and could not be made again. A loss is reported once."""
    unreached: list[tuple[str, float]]
    """Each peer that another attempt failed to reach, and when the outage began. Reported at most once a second."""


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
        self._all: dict[Outbox, None] = {}
        self._by_target: dict[str, Outbox] = {}
        """The outbox for each peer id and each bare address."""
        self._nonempty: set[Outbox] = set()
        """The outboxes that have messages queued, other than heartbeats."""
        self._new_dials: dict[Outbox, float] = {}
        """The outboxes with a recent dial that has not finished its handshake, and when each dial began."""
        self._dials_to_gone: set[Outbox] = set()
        self._awaiting_descriptors: dict[Outbox, float] = {}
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
            written: dict[Outbox, None] = {}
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
                elif outbox.is_lost(now):
                    outbox.lost_at = None
                    lost += [outbox.peer] if outbox.peer else []
                elif outbox.peer and outbox.down_since and outbox.should_report_unreached():
                    outbox.reported_at = now
                    unreached.append((outbox.peer, outbox.down_since))
                if outbox.refusal or outbox.is_unneeded(now, self._idle_s):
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

    def _open_outbox(self, to: str, now: float) -> Outbox:
        """Return an outbox for a new target. It takes over the address's outbox unless that belongs to another peer."""
        address = address_of(to)
        outbox = self._by_target.get(address)
        if outbox is None or outbox.peer is not None:
            self._all[outbox := Outbox(address, now)] = None
            self._by_target[address] = outbox
        if is_peer(to):
            self._by_target[to] = outbox
            outbox.peer, outbox.was_disconnected, outbox.lost_at = to, to in self._removed_at, None
        return outbox

    def _queue(self, outbox: Outbox, message: Outgoing) -> None:
        """Queue the message, or drop it if it does not fit. A dropped message is re-sent only if a state owes it."""
        backlog = outbox.backlog
        if message.is_heartbeat or message in backlog or self._make_space(outbox, queued_size(message)):
            size = backlog.size
            backlog.add(message)
            self._update_totals(outbox, size)

    def _make_space(self, outbox: Outbox, needed: int) -> bool:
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

    def _update_totals(self, outbox: Outbox, size_before: int) -> None:
        """Update `queued_bytes` and `_nonempty` after the outbox's backlog has changed."""
        self.queued_bytes += outbox.backlog.size - size_before
        if outbox.backlog.size:
            self._nonempty.add(outbox)
        else:
            self._nonempty.discard(outbox)

    def _targets_of(self, outbox: Outbox) -> list[str]:
        """Return the peer id and the address that currently map to the outbox."""
        return [to for to in (outbox.peer, outbox.address) if to and self._by_target.get(to) is outbox]

    def _remove(self, outbox: Outbox) -> None:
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

    def _advance(self, outbox: Outbox, now: float) -> None:
        """Connect and send as far as is possible now, and watch for the event that allows more."""
        if outbox.dial is not None:
            self._advance_dial(outbox, outbox.dial, now)
        if outbox.dial is None:
            if outbox.should_dial(now):
                self._begin_dial(outbox, now)
            else:
                self._awaiting_descriptors.pop(outbox, None)

    def _advance_dial(self, outbox: Outbox, dial: Dial, now: float) -> None:
        """Act on the dial's stage: send if it is open, wait if it is connecting, and plan a retry if it has ended."""
        stage = dial.refresh()
        if stage is Stage.OPEN and outbox.down_since is not None:
            self._stop_tracking_dial(outbox)
            dial.stop_monitoring()
            outbox.note_connected()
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
            outbox.note_disconnected(now)
            self._end_dial(outbox)
        else:
            if outbox.is_gone:
                size, outbox.backlog = outbox.backlog.size, Backlog()
                self._update_totals(outbox, size)
            outbox.note_failed_dial(dial, now)
            self._end_dial(outbox)

    def _begin_dial(self, outbox: Outbox, now: float) -> None:
        """Start to connect, unless the host is unresolved, the peer could not reply, or a limit is reached."""
        self._resolve_if_due(outbox, now)
        ip, waits_since = outbox.ip, self._awaiting_descriptors.get(outbox, now)
        if ip is None or (outbox.is_gone and len(self._dials_to_gone) >= _DIALS_TO_GONE_PEERS):
            self._awaiting_descriptors.pop(outbox, None)
            if ip is None and outbox.resolved_at is not None:
                outbox.unreached_at = now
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

    def _end_dial(self, outbox: Outbox) -> None:
        if outbox.dial is not None:
            self._stop_tracking_dial(outbox)
            outbox.dial.close(int(_FLUSH_S * 1000) if outbox.dial.stage is Stage.OPEN else 0)
            outbox.dial = None

    def _stop_tracking_dial(self, outbox: Outbox) -> None:
        """Stop watching a dial that has opened or ended, and stop counting it against the limits on dials."""
        self._set_watched_fd(outbox, None)
        self._new_dials.pop(outbox, None)
        self._dials_to_gone.discard(outbox)

    def _set_watched_fd(self, outbox: Outbox, descriptor: int | None) -> None:
        """Make `descriptor` the one that wakes this outbox. None stops watching."""
        if descriptor != outbox.watched_fd:
            if outbox.watched_fd is not None:
                with suppress(KeyError):  # Ctrl-C may have interrupted the last call before it registered.
                    self._selector.unregister(outbox.watched_fd)
            outbox.watched_fd = descriptor
            if descriptor is not None:
                self._selector.register(descriptor, selectors.EVENT_READ, outbox)

    def _resolve_if_due(self, outbox: Outbox, now: float) -> None:
        """Look up the host name on a new thread. ZMQ would do that on the thread that serves every peer."""
        if outbox.should_resolve(now):
            outbox.is_resolving = True
            threading.Thread(target=self._resolve, args=[outbox], name="kvratchet-resolve", daemon=True).start()

    def _resolve(self, outbox: Outbox) -> None:
        ip = outbox.ip
        with suppress(OSError):  # It is looked up again before a later dial.
            ip = resolve(outbox.host)
        with self._lock:
            outbox.ip, outbox.resolved_at, outbox.is_resolving = ip, time.monotonic(), False
            if outbox in self._all:
                self._advance(outbox, outbox.resolved_at)
