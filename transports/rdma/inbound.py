"""The receiving half. It moves no byte: it lets writers in, and shuts them out."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from ...events.codec import encode
from ..plugin import Listener
from .protocol import Hello, Refusal, Welcome
from .verbs import Card, QueuePair

MAX_WRITERS = 4096
"""Past this the oldest loses its queue pair. One that still lives connects again."""


class _Writer(NamedTuple):
    epoch: int
    pair: QueuePair


class Inbound:
    """`open` and `end` are for any thread, and the rest for the loop's."""

    def __init__(self, card: Card, listener: Listener) -> None:
        self._card = card
        self._listener = listener
        self._writers: dict[str, _Writer] = {}
        self._lock = threading.Lock()
        self._granted = 0
        self._serials: dict[int, int] = {}
        """By ticket, of the grants that have not ended."""

    def open(self, ticket: int) -> int:
        with self._lock:
            self._granted = self._serials[ticket] = self._granted + 1
            return self._granted

    def end(self, ticket: int) -> None:
        with self._lock:
            self._serials.pop(ticket, None)

    def fence(self, ticket: int, peers: Sequence[str]) -> None:
        """Its grant has ended, so no later epoch admits it."""
        for peer in peers:
            if writer := self._writers.get(peer):
                writer.pair.fence()
        self._listener.fenced(ticket)

    def greet(self, peer: str, hello: Hello) -> None:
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
        pair = QueuePair(self._card, writes=False)
        try:
            pair.connect(hello.end)
            # Before the welcome, which so tells the writer that nothing of an earlier epoch can land.
            if peer in self._writers or len(self._writers) >= MAX_WRITERS:
                replaced = peer if peer in self._writers else next(iter(self._writers))
                self._writers[replaced].pair.close()
                del self._writers[replaced]
        except OSError:
            pair.close()
            raise
        writer = self._writers[peer] = _Writer(hello.epoch, pair)
        return writer
