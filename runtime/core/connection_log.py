"""Reports trouble with connections and messages to standard logging, without repeating itself."""

import logging
import math
from collections import Counter
from dataclasses import dataclass
from typing import TypeVar

from ...events.text import loggable

_PEERS_REMEMBERED = 4096
_HEARD_BUT_UNREACHED = 2
"""Hearing a peer this often between failed connects means a one-way link. Once may be a partition that is healing."""
_SHORTAGE_LOGGED_EVERY_S = 60

T = TypeVar("T")

_logger = logging.getLogger("kvratchet")


@dataclass(slots=True)
class Outage:
    """A run of failures to connect to one peer."""

    since: float
    times_heard: int = 0
    """How often the peer was heard between two of the failures."""
    was_heard: bool = False
    """Whether the peer has been heard since the last failure."""


class ConnectionLog:
    """What one node has already reported. The caller holds the node's lock, unless a method says otherwise."""

    def __init__(self, peer: str) -> None:
        self.dropped: Counter[str] = Counter()
        """The count of messages that changed nothing and left no record, by reason."""
        self.outages: dict[str, Outage] = {}
        self._peer = peer
        self._refusals: dict[str, str] = {}
        self._shortage_logged_at = -math.inf

    def drop(self, why: str, times: int = 1, *, is_routine: bool = False) -> None:
        """Count dropped input. Warn once for each reason, unless it is routine."""
        if why not in self.dropped and not is_routine:
            _logger.warning("%s dropped input (said once for each reason): %s", self._peer, why)
        self.dropped[why] += times

    def refused(self, to: str, message: str) -> None:
        if self._refusals.get(to) != message:
            remember(self._refusals, to, message)
            _logger.error("%s %s", self._peer, message)

    def note_failed_connect(self, peer: str, since: float) -> bool:
        """Count one more failure of an outage. Return True, once, if the peer's messages keep arriving meanwhile."""
        outage = self.outages.get(peer)
        if outage is None or outage.since != since:
            remember(self.outages, peer, outage := Outage(since))
        was_heard, outage.was_heard = outage.was_heard, False
        outage.times_heard += was_heard
        return was_heard and outage.times_heard == _HEARD_BUT_UNREACHED

    def report_one_way_link(self, peer: str) -> None:
        """Log that we hear a peer that we cannot reach. It needs no lock."""
        _logger.error(
            "%s hears %s but cannot connect to it; check its option advertise, and that its port is open to us",
            self._peer,
            loggable(peer),
        )

    def report_shortage(self, why: str, now: float) -> None:
        """Log that the process cannot take on more peers. It needs no lock."""
        if now - self._shortage_logged_at >= _SHORTAGE_LOGGED_EVERY_S:
            self._shortage_logged_at = now
            _logger.error("%s: %s", self._peer, why)


def remember(by_peer: dict[str, T], peer: str, value: T) -> None:
    """Set an entry, and drop the oldest one if there are too many."""
    by_peer[peer] = value
    if len(by_peer) > _PEERS_REMEMBERED:
        del by_peer[next(iter(by_peer))]
