"""Where control messages leave: a bounded queue for each peer, so that a frozen one delays nobody else."""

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
from .backlog import Backlog, Outgoing, weight
from .connection import Socket, key_pair
from .descriptors import SHORTAGE_S, SPARE, Descriptors
from .dial import DESCRIPTORS, Dial, Stage

PEER_BYTES = 64 * 2**20
TOTAL_BYTES = 256 * 2**20

_HANG_UPS = 3
"""A wrong or missing key may show only as a hang-up in the handshake. So does a peer that exits, but only once."""
_RESOLVE_AGAIN_S = 5
_LOST_S = 0.4
"""Long enough for two attempts to connect again."""
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 1.0
_ABANDON_S = 10
"""How long messages wait for a peer that cannot be reached, after the last of them."""
_SUCCESSOR_S = 2
"""How long a removed outbox is remembered. It must exceed the lifetime of caches that rely on `is_connected`."""
_DIALS_WHEN_SHORT = 8
_NEW_DIAL_S = 0.25
_DIALS_TO_GONE_PEERS = 4
_GONE_DIAL_S = 2
_UNREACHED_EVERY_S = 1
_GOODBYE_S = 0.5
_LOOPBACK = (
    "it is on another host, and could not dial our loopback address;"
    " set listen=, or advertise=, to an address that it can reach"
)


class Findings(NamedTuple):
    refusals: list[tuple[str, str]]
    """Each peer or address that refused the connection, with the reason."""
    lost: list[str]
    """Each peer whose connection has closed and stays so, once."""
    unreached: list[tuple[str, float]]
    """Each peer that we failed to connect to again, with the start of the outage.

    It is reported at most once a second.
    """


class _Outbox:
    """The messages for one peer, and the connection to it. Between attempts to connect it holds no descriptor."""

    def __init__(self, address: str, now: float) -> None:
        self.address = address
        self.peer: str | None = None
        """None while only the bare address has been written to."""
        self.host, self.port = split_address(address)
        self.ip = literal_ip(self.host)
        self.resolved_at: float | None = None
        """When its name was last looked up. None before the first time."""
        self.is_resolving = False
        self.backlog = Backlog()
        self.dial: Dial | None = None
        self.awaited_fd: int | None = None
        self.used_at = self.dial_at = now
        self.down_since: float | None = now
        self.was_disconnected = False
        self.lost_at: float | None = None
        """When a working connection closed, until it is made again or reported."""
        self.has_timed_out = False
        """Whether the last finished dial timed out in its handshake."""
        self.is_gone = False
        """The node has given the peer up, so its messages get one attempt to connect."""
        self.unreached_at = self.reported_at = now
        """When the latest attempt that could not connect began, and when one was last reported."""
        self.hang_ups = 0
        self.refusal: str | None = None


class Outboxes:
    """Every peer's outbox. Any thread may use it, and no call but `close` waits.

    Messages for a bare address share the outbox of the latest peer there, which saves both sides a connection.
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
        self._holding: set[_Outbox] = set()
        """Those whose backlog has a size."""
        self._new_dials: dict[_Outbox, float] = {}
        self._dials_to_gone: set[_Outbox] = set()
        self._short: dict[_Outbox, float] = {}
        """Those that wait for descriptors to dial with, and since when."""
        self._dropped_at: dict[str, float] = {}
        """The peers whose outbox was lately removed. A new one might connect to a successor."""
        self._selector = selectors.DefaultSelector()
        self.news_fd: int = self._selector.fileno()
        """Readable when `serve` has something to do."""

    def send_all(self, unsent: deque[Outgoing]) -> None:
        with self._lock:
            now, written = time.monotonic(), dict[_Outbox, None]()
            while unsent:
                message = unsent.popleft()
                outbox = self._by_target.get(message.to) or self._open(message.to, now)
                self._queue(outbox, message)
                outbox.is_gone = message.is_for_gone_peer
                written[outbox] = None
            for outbox in written:
                outbox.used_at = now
                self._advance(outbox, now)

    def serve(self) -> None:
        """Goes on with the outboxes whose handshake has ended, or whose connection has room again."""
        with self._lock:
            self._serve()

    def is_connected(self, peer: str) -> bool:
        with self._lock:
            outbox = self._by_target.get(peer)
            if outbox is not None:
                self._advance(outbox, time.monotonic())
            return outbox is not None and outbox.down_since is None and not outbox.was_disconnected

    def locate(self, peer: str) -> tuple[IP, int] | None:
        """Returns where the peer is dialled, if it has an outbox and its host is resolved."""
        with self._lock:
            outbox = self._by_target.get(peer)
            return None if outbox is None or outbox.ip is None else (outbox.ip, outbox.port)

    def forget(self, peer: str) -> None:
        """Drops what waits for the peer, and closes the connection to it."""
        with self._lock:
            if (outbox := self._by_target.get(peer)) is None:
                return
            if self._by_target.get(outbox.address) is not outbox:
                self._remove(outbox)
                return
            # What waits for the bare address is for whoever listens there next.
            size = outbox.backlog.size
            outbox.backlog.keep_only(outbox.address)
            self._account(outbox, size)
            if outbox.backlog:
                del self._by_target[peer]
                self._dropped_at[peer], outbox.peer = time.monotonic(), None
            else:
                self._remove(outbox)

    def maintain(self) -> Findings:
        """Dials again where that is due, and removes the outboxes that are idle or of no use."""
        refusals, lost, unreached = findings = Findings([], [], [])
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
                if outbox.refusal or self._is_of_no_use(outbox, now):
                    self._remove(outbox)
            self._dropped_at = {peer: at for peer, at in self._dropped_at.items() if now - at < _SUCCESSOR_S}
            if self._short and now - next(iter(self._short.values())) > SHORTAGE_S:
                self._descriptors.note_shortage()
        return findings

    def close(self) -> None:
        """Gives the last messages half a second to leave, where a connection stands or is being made."""
        end, poller = time.monotonic() + _GOODBYE_S, select.poll()
        poller.register(self.news_fd, select.POLLIN)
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

    def _open(self, to: str, now: float) -> _Outbox:
        address = address_of(to)
        outbox = self._by_target.get(address)
        if outbox is None or outbox.peer is not None:
            self._all[outbox := _Outbox(address, now)] = None
            self._by_target[address] = outbox
        if is_peer(to):
            self._by_target[to] = outbox
            outbox.peer, outbox.was_disconnected, outbox.lost_at = to, to in self._dropped_at, None
        return outbox

    def _queue(self, outbox: _Outbox, message: Outgoing) -> None:
        """Adds the message, or drops it if there is no room. Only what a state owes is sent again."""
        backlog = outbox.backlog
        if message.is_heartbeat or message in backlog or self._make_room(outbox, weight(message)):
            size = backlog.size
            backlog.add(message)
            self._account(outbox, size)

    def _make_room(self, outbox: _Outbox, needed: int) -> bool:
        """Returns whether that many bytes fit. Past the total, the longest queues give way to the short ones."""
        size = outbox.backlog.size
        if size + needed > PEER_BYTES:
            return False
        while self.queued_bytes + needed > TOTAL_BYTES:
            if not self._holding or (size and size + needed > TOTAL_BYTES // len(self._holding)):
                return False
            longest = max(self._holding, key=lambda other: other.backlog.size)
            before = longest.backlog.size
            longest.backlog.shrink(before // 2)
            self._account(longest, before)
        return True

    def _account(self, outbox: _Outbox, size_before: int) -> None:
        self.queued_bytes += outbox.backlog.size - size_before
        if outbox.backlog.size:
            self._holding.add(outbox)
        else:
            self._holding.discard(outbox)

    def _targets_of(self, outbox: _Outbox) -> list[str]:
        return [to for to in (outbox.peer, outbox.address) if to and self._by_target.get(to) is outbox]

    def _is_of_no_use(self, outbox: _Outbox, now: float) -> bool:
        if outbox.down_since is None:
            return now - outbox.used_at > self._idle_s
        if outbox.lost_at is not None:  # It is kept to report the loss, but a peer may stay frozen for ever.
            return outbox.has_timed_out and now - outbox.used_at > self._idle_s
        # Somebody may yet come to listen at a bare address, but a peer that is gone does not come back.
        patience_s = min(_ABANDON_S, self._idle_s) if outbox.peer else self._idle_s
        return not outbox.backlog or now - outbox.used_at > patience_s

    def _remove(self, outbox: _Outbox) -> None:
        self._end_dial(outbox)
        for target in self._targets_of(outbox):
            del self._by_target[target]
        if outbox.peer is not None:
            self._dropped_at[outbox.peer] = time.monotonic()
        del self._all[outbox]
        self._short.pop(outbox, None)
        self._holding.discard(outbox)
        self.queued_bytes -= outbox.backlog.size

    # The connections

    def _serve(self) -> None:
        now = time.monotonic()
        for key, _ in self._selector.select(0):
            self._advance(key.data, now)
        while self._short:
            self._advance(first := next(iter(self._short)), now)
            if first in self._short:
                break

    def _advance(self, outbox: _Outbox, now: float) -> None:
        """Does all that can be done for the outbox now, and arranges to hear when more can."""
        if outbox.dial is not None:
            self._follow(outbox, outbox.dial, now)
        if outbox.dial is None:
            if (outbox.backlog or outbox.lost_at is not None) and now >= outbox.dial_at and not outbox.refusal:
                self._begin_dial(outbox, now)
            else:
                self._short.pop(outbox, None)

    def _follow(self, outbox: _Outbox, dial: Dial, now: float) -> None:
        stage = dial.look()
        if stage is Stage.OPEN and outbox.down_since is not None:
            self._await(outbox, None)
            self._new_dials.pop(outbox, None)
            self._dials_to_gone.discard(outbox)
            dial.stop_monitoring()
            outbox.hang_ups, outbox.down_since, outbox.lost_at, outbox.has_timed_out = 0, None, None, False
            stage = dial.look()
        if stage is Stage.OPEN:
            backlog, size = outbox.backlog, outbox.backlog.size
            while backlog and dial.has_room():
                dial.send(backlog.take_frame())
            self._account(outbox, size)
            self._await(outbox, dial.fileno() if backlog else None)
        elif stage is not Stage.ENDED and not (outbox.is_gone and now - dial.began_at > _GONE_DIAL_S):
            self._await(outbox, dial.fileno())
        elif outbox.down_since is None:
            outbox.down_since, outbox.lost_at, outbox.dial_at, outbox.was_disconnected = now, now, now, True
            self._end_dial(outbox)
        else:
            if outbox.is_gone:
                size, outbox.backlog = outbox.backlog.size, Backlog()
                self._account(outbox, size)
            elif not dial.has_connected:
                outbox.unreached_at = dial.began_at
            outbox.has_timed_out = dial.has_timed_out
            outbox.hang_ups += dial.hang_up is not None
            outbox.refusal = dial.refusal or (dial.hang_up if outbox.hang_ups >= _HANG_UPS else None)
            outbox.dial_at = now + min(max(_SHORTEST_PAUSE_S, (now - outbox.down_since) / 30), _LONGEST_PAUSE_S)
            self._end_dial(outbox)

    def _is_lost(self, outbox: _Outbox, now: float) -> bool:
        # TCP gives up on a frozen peer whose buffers are full. Its kernel still takes a new connection.
        is_frozen = outbox.has_timed_out or (outbox.dial is not None and outbox.dial.stage is Stage.SHAKING_HANDS)
        return outbox.lost_at is not None and now - outbox.lost_at > _LOST_S and not is_frozen

    def _begin_dial(self, outbox: _Outbox, now: float) -> None:
        self._resolve_if_due(outbox, now)
        ip, waits_since = outbox.ip, self._short.get(outbox, now)
        if ip is None or (outbox.is_gone and len(self._dials_to_gone) >= _DIALS_TO_GONE_PEERS):
            self._short.pop(outbox, None)
            outbox.unreached_at = now if ip is None and outbox.resolved_at is not None else outbox.unreached_at
            return
        if self._site.is_loopback and not (ip.is_loopback or is_this_host(ip)):
            outbox.refusal = _LOOPBACK
            return
        if self._may_dial(now):
            with suppress(zmq.ZMQError):  # Other code has taken the descriptors since they were counted.
                outbox.dial = Dial(self._context, self._keys, ip, outbox.port)
        if outbox.dial is None:
            self._short[outbox] = waits_since
            return
        self._short.pop(outbox, None)
        self._new_dials[outbox] = now
        if outbox.is_gone:
            self._dials_to_gone.add(outbox)
        self._descriptors.note_dial()
        self._follow(outbox, outbox.dial, now)

    def _may_dial(self, now: float) -> bool:
        """A dial needs more descriptors than a connection, so near the limit only a few go at a time."""
        new = self._new_dials
        while new and now - next(iter(new.values())) > _NEW_DIAL_S:
            del new[next(iter(new))]
        return self._descriptors.take(DESCRIPTORS, SPARE // 4 if len(new) < _DIALS_WHEN_SHORT else 8 * SPARE)

    def _end_dial(self, outbox: _Outbox) -> None:
        if outbox.dial is not None:
            self._await(outbox, None)
            self._new_dials.pop(outbox, None)
            self._dials_to_gone.discard(outbox)
            outbox.dial.close(int(_GOODBYE_S * 1000) if outbox.dial.stage is Stage.OPEN else 0)
            outbox.dial = None

    def _await(self, outbox: _Outbox, descriptor: int | None) -> None:
        if descriptor != outbox.awaited_fd:
            if outbox.awaited_fd is not None:
                with suppress(KeyError):  # Ctrl-C may have cut the last call short.
                    self._selector.unregister(outbox.awaited_fd)
            outbox.awaited_fd = descriptor
            if descriptor is not None:
                self._selector.register(descriptor, selectors.EVENT_READ, outbox)

    def _resolve_if_due(self, outbox: _Outbox, now: float) -> None:
        """Looks a name up on a thread of its own. ZMQ would do so on the thread that serves every peer."""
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
