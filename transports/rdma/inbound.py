"""The receiving half of the RDMA transport. It copies nothing, and only connects and fences writers."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from ...events.codec import encode
from ..plugin import Listener
from .protocol import Hello, Refusal, Welcome
from .verbs import Card, QueuePair

MAX_WRITERS = 4096
"""The most queue pairs for writers. Past this the oldest is closed, and its writer reconnects if it is alive."""


class _Writer(NamedTuple):
    epoch: int
    pair: QueuePair


class Inbound:
    """The open grants, and a queue pair for each writer.

    Any thread may call `open_grant` and `end_grant`. The other methods run on the loop's thread, or after it stops.
    """

    def __init__(self, card: Card, listener: Listener) -> None:
        self._card = card
        self._listener = listener
        self._writers: dict[str, _Writer] = {}
        self._lock = threading.Lock()
        self._granted = 0
        self._serials: dict[int, int] = {}
        """The serial number of each open grant, by ticket."""

    def open_grant(self, ticket: int) -> int:
        """Record a new grant, and return its serial number."""
        with self._lock:
            self._granted = self._serials[ticket] = self._granted + 1
            return self._granted

    def end_grant(self, ticket: int) -> None:
        with self._lock:
            self._serials.pop(ticket, None)

    def fence(self, ticket: int, peers: Sequence[str]) -> None:
        """Break the peers' queue pairs, and report the ticket fenced.

        The grant must have ended already, so that no later `Welcome` lists it as open.
        """
        for peer in peers:
            if writer := self._writers.get(peer):
                writer.pair.fence()
        self._listener.fenced(ticket)

    def handle_hello(self, peer: str, hello: Hello) -> None:
        """Answer a `Hello`. A newer epoch gets a new queue pair, a repeat the same one, and an older one no answer."""
        writer = self._writers.get(peer)
        try:
            if writer is None or writer.epoch < hello.epoch:
                writer = self._admit(peer, hello)
        except OSError as error:
            self._listener.tell(peer, encode(Refusal(hello.epoch, f"its {self._card.port}: {error}")))
            return
        if writer.epoch == hello.epoch:
            with self._lock:
                welcome = Welcome(hello.epoch, writer.pair.end, self._granted, frozenset(self._serials.values()))
            self._listener.tell(peer, encode(welcome))

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].pair.close()

    def _admit(self, peer: str, hello: Hello) -> _Writer:
        """Connect a new queue pair to the writer. Close its earlier one, or the oldest of all if there are too many."""
        pair = QueuePair(self._card, writes=False)
        try:
            pair.connect(hello.end)
            # Close the old pair first, because a `Welcome` promises that nothing of an earlier epoch can land.
            if peer in self._writers or len(self._writers) >= MAX_WRITERS:
                replaced = peer if peer in self._writers else next(iter(self._writers))
                self._writers[replaced].pair.close()
                del self._writers[replaced]
        except OSError:
            pair.close()
            raise
        writer = self._writers[peer] = _Writer(hello.epoch, pair)
        return writer
