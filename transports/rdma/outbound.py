"""The sending half of the RDMA transport. Each peer has a link that posts its writes in order."""

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...events.codec import encode
from ..direct import plan_write
from ..plugin import REVOKED, Listener, WriteOrder
from .loop import Loop
from .protocol import Hello, Keys, Refusal, Welcome, decode_grant
from .verbs import DEPTH, Card, QueuePair

IDLE_S = 60
"""How long an unused queue pair stays open."""
_BATCH_PIECES = 128
_HELLO_AGAIN_S = 0.5
_DOUBT_S = 2
"""How long a failed write that is in doubt waits for the next `Welcome`, which removes the doubt.

Reporting it as in doubt would make the receiver fence this writer again.
"""
_MAX_BREAKS = 4
"""A write fails after this many broken queue pairs without progress. Fences for other rooms could cause fewer."""


@dataclass(slots=True, eq=False)
class _Write:
    """A write whose end has not been reported. `posted` and `landed` count its pieces."""

    order: WriteOrder
    serial: int
    """The serial number of the write's grant."""
    pieces: NDArray[np.int64]
    """A row for each piece, as `QueuePair.post` takes them."""
    posted: int = 0
    landed: int = 0
    breaks: int = 0
    in_doubt: bool = False
    """Whether it had pieces on a queue pair that broke, and the receiver is not yet known to have closed its end."""
    error: str | None = None
    report_by: float | None = None
    """When to report the failure, even if it is still in doubt."""


class _Batch(NamedTuple):
    """Pieces of one write that were posted together, and that one completion confirms."""

    write: _Write
    pieces: int


class _Link:
    """The writes to one peer, and the queue pair that carries them.

    A broken queue pair is replaced under a new epoch.
    """

    def __init__(self, peer: str, card: Card, loop: Loop, listener: Listener, epochs: Iterator[int]) -> None:
        self.writes: dict[_Write, None] = {}
        """The writes whose end has not been reported, in order."""
        self.used_at = time.monotonic()
        self.progress_at = -math.inf
        self._by_ticket: dict[int, dict[_Write, None]] = {}
        self._peer, self._card, self._loop, self._listener, self._epochs = peer, card, loop, listener, epochs
        self._pair: QueuePair | None = None
        self._epoch = 0
        self._hello_sent_at = 0.0
        self._welcome: Welcome | None = None
        self._unposted: deque[_Write] = deque()
        self._batches: deque[_Batch] = deque()
        self._outstanding = 0

    def add(self, write: _Write) -> None:
        self.writes[write] = self._by_ticket.setdefault(write.order.ticket, {})[write] = None
        self._unposted.append(write)
        self._advance()

    def cancel(self, ticket: int) -> None:
        for write in list(self._by_ticket.get(ticket, ())):
            self._fail(write, "cancelled")

    def handle_reply(self, reply: Welcome | Refusal) -> None:
        """Connect the queue pair on a `Welcome`, or fail all writes on a `Refusal`. Ignore a stale reply."""
        if self._pair is None or self._welcome is not None or reply.epoch != self._epoch:
            return
        if isinstance(reply, Refusal):
            self._fail_all(f"the receiver could not connect: {reply.why}")
            return
        try:
            self._pair.connect(reply.end)
        except OSError as error:
            self._fail_all(f"{self._card.port} cannot connect to {reply.end.gid}: {error}")
            return
        self._welcome = reply
        for write in list(self.writes):
            write.in_doubt = False
            self._report_if_ended(write)
        self._advance()

    def maintain(self) -> None:
        """While no `Welcome` has come, report the failures that are due and repeat the `Hello`."""
        if self._welcome is None:
            for write in list(self.writes):
                self._report_if_ended(write)
            if self.writes and self._pair is not None and time.monotonic() > self._hello_sent_at + _HELLO_AGAIN_S:
                self._send_hello()

    def disconnect(self) -> None:
        """Close the queue pair, so that it reads no more source blocks. Queue the unconfirmed pieces again."""
        if self._pair is not None:
            self._loop.unwatch(self._pair.descriptor)
            self._pair.close()
        self._pair, self._welcome, self._outstanding = None, None, 0
        while self._batches:
            write = self._batches.pop().write
            write.posted, write.in_doubt = write.landed, True
        self._unposted = deque(self.writes)

    def _advance(self) -> None:
        """Open a queue pair if writes need one, or post more pieces if it is connected."""
        self.used_at = time.monotonic()
        try:
            if self._pair is None and self.writes:
                self._pair, self._epoch = QueuePair(self._card), next(self._epochs)
                self._loop.watch(self._pair.descriptor, self._take_completions)
                self._send_hello()
            elif self._pair is not None and self._welcome is not None:
                self._post(self._pair, self._welcome)
        except Exception as error:  # Every write must be reported, whatever the error.
            self._fail_all(f"{self._card.port}: {error}")

    def _send_hello(self) -> None:
        assert self._pair is not None
        self._hello_sent_at = time.monotonic()
        self._listener.tell(self._peer, encode(Hello(self._epoch, self._pair.end)))

    def _post(self, pair: QueuePair, welcome: Welcome) -> None:
        """Post batches until the queue pair is full. Fail the writes whose grant has ended."""
        while self._unposted and self._outstanding + _BATCH_PIECES <= DEPTH:
            write = self._unposted[0]
            if not welcome.admits(write.serial):
                self._fail(write, REVOKED)
            if write.error is not None or write.posted == len(write.pieces):
                self._unposted.popleft()
                continue
            pieces = write.pieces[write.posted : write.posted + _BATCH_PIECES].tolist()
            # Record the batch first, because a post that fails may still have started some pieces.
            self._batches.append(_Batch(write, len(pieces)))
            write.posted += len(pieces)
            self._outstanding += len(pieces)
            pair.post(pieces)

    def _take_completions(self) -> None:
        assert self._pair is not None
        try:
            completions = self._pair.take_completions()
        except OSError as error:
            completions = [str(error)]
        for problem in completions:
            if problem is not None:
                self._handle_break(problem)
                break
            write, pieces = self._batches.popleft()
            write.landed, write.breaks = write.landed + pieces, 0
            self._outstanding, self.progress_at = self._outstanding - pieces, time.monotonic()
            self._report_if_ended(write)
        self._advance()

    def _handle_break(self, problem: str) -> None:
        """Disconnect after a failed completion, and count the break against the oldest posted write."""
        if self._batches:
            oldest = self._batches[0].write
            oldest.breaks += 1
            if oldest.breaks >= _MAX_BREAKS:
                oldest.error = oldest.error or f"{problem}, {_MAX_BREAKS} times in a row, from {self._card.port}"
        self.disconnect()
        for write in list(self.writes):
            self._report_if_ended(write)

    def _fail_all(self, why: str) -> None:
        """Disconnect, and report every write as failed at once, even if it is in doubt."""
        self.disconnect()
        for write in list(self.writes):
            write.report_by = 0
            self._fail(write, why)

    def _fail(self, write: _Write, why: str) -> None:
        write.error = write.error or why
        self._report_if_ended(write)

    def _report_if_ended(self, write: _Write) -> None:
        """Report the write, once, if it has landed or failed and none of its pieces is in flight."""
        if write not in self.writes or write.posted > write.landed:
            return
        if write.landed == len(write.pieces):
            self._remove(write)
            self._listener.landed(write.order)
        elif write.error is not None:
            write.report_by = time.monotonic() + _DOUBT_S if write.report_by is None else write.report_by
            if not write.in_doubt or time.monotonic() >= write.report_by:
                self._remove(write)
                self._listener.failed(write.order, write.error, in_doubt=write.in_doubt)

    def _remove(self, write: _Write) -> None:
        del self.writes[write], (of_ticket := self._by_ticket[write.order.ticket])[write]
        if not of_ticket:
            del self._by_ticket[write.order.ticket]


class Outbound:
    """The links to all peers. Except for `idle_s` and `close`, its methods run on the loop's thread."""

    def __init__(self, card: Card, listener: Listener) -> None:
        self._card = card
        self._listener = listener
        self._links: dict[str, _Link] = {}
        self._epochs = count(1)
        self.loop = Loop(self._maintain)

    def write(self, order: WriteOrder, local_keys: Keys) -> None:
        try:
            grant = decode_grant(order.grant)
            pieces = plan_write(order, grant.targets)
            keys = _keys_at(pieces[:, 0], local_keys), _keys_at(pieces[:, 1], grant.keys[order.pool])
        except Exception as error:
            self._listener.failed(order, str(error), in_doubt=False)
            return
        if order.peer not in self._links:
            self._links[order.peer] = _Link(order.peer, self._card, self.loop, self._listener, self._epochs)
        self._links[order.peer].add(_Write(order, grant.serial, np.column_stack([pieces, *keys])))

    def cancel(self, ticket: int) -> None:
        for link in self._links.values():
            link.cancel(ticket)

    def idle_s(self, peer: str) -> float:
        """Return the seconds since a batch last landed at the peer. Any thread may call this."""
        return time.monotonic() - link.progress_at if (link := self._links.get(peer)) else math.inf

    def handle_reply(self, peer: str, reply: Welcome | Refusal) -> None:
        if link := self._links.get(peer):
            link.handle_reply(reply)

    def close(self) -> None:
        self.loop.stop()
        while self._links:
            self._links.popitem()[1].disconnect()
        self.loop.close()

    def _maintain(self) -> None:
        """Maintain each link, and close those that have been idle for `IDLE_S`."""
        for peer, link in list(self._links.items()):
            link.maintain()
            if not link.writes and time.monotonic() > link.used_at + IDLE_S:
                self._links.pop(peer).disconnect()


def _keys_at(addresses: NDArray[np.int64], regions: Keys) -> NDArray[np.int64]:
    """Return the memory key of the region that contains each address."""
    starts, keys = np.array(regions, np.int64).T
    return keys[np.searchsorted(starts, addresses, "right") - 1]
