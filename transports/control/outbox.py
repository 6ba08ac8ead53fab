"""One peer's queue of control messages, and the history of the connection to that peer."""

from ..address import literal_ip, split_address
from .backlog import Backlog
from .dial import Dial, Stage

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
_UNREACHED_EVERY_S = 1


class Outbox:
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

    def note_connected(self) -> None:
        self.hang_ups, self.down_since, self.lost_at, self.has_timed_out = 0, None, None, False

    def note_disconnected(self, now: float) -> None:
        """Record that the open connection has closed. The next dial is due at once."""
        self.down_since = self.lost_at = self.next_dial_at = now
        self.was_disconnected = True

    def note_failed_dial(self, dial: Dial, now: float) -> None:
        """Record why a dial failed, and plan the next one. The pause between dials grows with the outage."""
        assert self.down_since is not None
        if not (self.is_gone or dial.has_connected):
            self.unreached_at = dial.began_at
        self.has_timed_out = dial.has_timed_out
        self.hang_ups += dial.hang_up_reason is not None
        self.refusal = dial.refusal or (dial.hang_up_reason if self.hang_ups >= _MAX_HANG_UPS else None)
        self.next_dial_at = now + min(max(_SHORTEST_PAUSE_S, (now - self.down_since) / 30), _LONGEST_PAUSE_S)

    def should_dial(self, now: float) -> bool:
        """Return whether a dial is due: to send messages, or to learn whether a closed connection stays closed."""
        return (bool(self.backlog) or self.lost_at is not None) and now >= self.next_dial_at and not self.refusal

    def should_resolve(self, now: float) -> bool:
        """Return whether the host is a name that is due to be looked up."""
        is_due = self.resolved_at is None or now - self.resolved_at > _RESOLVE_AGAIN_S
        return is_due and not self.is_resolving and literal_ip(self.host) is None

    def should_report_unreached(self) -> bool:
        """Return whether another attempt has failed to connect, long enough after the last report."""
        return self.unreached_at > self.reported_at + _UNREACHED_EVERY_S

    def is_lost(self, now: float) -> bool:
        """Return whether a closed connection has stayed down long enough to report, and the peer is not just frozen."""
        # TCP also drops the connection to a frozen peer with full buffers, but that peer's kernel accepts a new one.
        is_frozen = self.has_timed_out or (self.dial is not None and self.dial.stage is Stage.HANDSHAKING)
        return self.lost_at is not None and now - self.lost_at > _LOST_S and not is_frozen

    def is_unneeded(self, now: float, idle_s: float) -> bool:
        """Return whether the outbox has been idle for too long, or is disconnected with nothing left to wait for."""
        unused_s = now - self.used_at
        if self.down_since is None:
            return unused_s > idle_s
        if self.lost_at is not None:  # Keep it to report the loss, unless the peer stays frozen.
            return self.has_timed_out and unused_s > idle_s
        # A node may still start at a bare address, but a peer that is gone does not come back.
        return not self.backlog or unused_s > (min(_ABANDON_S, idle_s) if self.peer else idle_s)
