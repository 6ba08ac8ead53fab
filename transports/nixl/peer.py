"""The connection and the writes to one receiver. Only the transport's thread uses them."""

import math
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...events.codec import encode
from ..plugin import WriteOrder
from ..write_queue import WriteQueue
from .agent import Agent
from .protocol import Answer, Ask

_BATCH_PIECES, _BATCH_BYTES = 2048, 32 * 2**20
"""The limits of one call to NIXL, which cannot be cancelled. A batch may pass the second by one piece."""
_WINDOW_BATCHES, _WINDOW_BYTES = 64, 64 * 2**20
"""No batch is posted while this much is in flight to the peer."""
_FIRST_ASK_S, _SLOWEST_ASK_S = 0.002, 0.5
_MAX_DENIALS = 30
"""How often the receiver may answer that the probe has not come. That takes about ten seconds."""

Pieces = NDArray[np.int64]


@dataclass(slots=True, eq=False)
class Write:
    """A write whose end has not been reported, and its progress."""

    order: WriteOrder
    target_gpu: int | None
    batches_left: int = 0
    """How many of its batches have not landed."""
    batches_in_flight: int = 0
    error: str | None = None
    in_doubt: bool = False


@dataclass(slots=True)
class _Connection:
    """One attempt to connect, and then the connection. `protocol.py` describes the steps."""

    probe: bytes
    agent: str = ""
    """The name of the receiver's agent, once its metadata is loaded."""
    version: int = 0
    is_proven: bool = False
    is_broken: bool = False
    denials: int = 0
    ask_at: float = 0
    ask_every_s: float = _FIRST_ASK_S


class Peer:
    """Connects to one receiver, and posts the writes to it in batches."""

    def __init__(self, agent: Agent, tell: Callable[[bytes], None], report: Callable[[Write], None]) -> None:
        """`tell` sends a message to the receiver's plugin. `report` is called once for each write, at its end."""
        self.progress_at = -math.inf
        self._agent, self._tell, self._report = agent, tell, report
        self._queue = WriteQueue[Write, Pieces]()
        self._in_flight: dict[int, tuple[Write, int]] = {}
        """By NIXL's handle, each posted batch's write and size."""
        self._connection: _Connection | None = None
        self._version_needed = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._queue.parts or self._in_flight)

    def add(self, write: Write, version: int, pieces: Pieces) -> None:
        """Queue a write that needs the receiver's metadata of that version."""
        batches = [(batch, int(batch[:, 2].sum())) for batch in _split(pieces)]
        write.batches_left, self._version_needed = len(batches), max(self._version_needed, version)
        self._queue.add(write, write.order.ticket, batches)

    def fail(self, write: Write, why: str) -> None:
        """Post no more of a write, and report it once its posted batches have ended."""
        if write.error is None:
            write.error = why
            self._queue.discard(write)
            if not write.batches_in_flight:
                self._report(write)

    def advance(self) -> bool:
        """Do what can be done without waiting. Return whether a batch was posted or has ended."""
        has_moved = self._collect()
        connection = self._connection
        if connection and connection.agent and (connection.is_broken or connection.version < self._version_needed):
            if self._in_flight:
                return has_moved
            self.disconnect()
        if not self._queue.parts:
            return has_moved
        connection = self._connection = self._connection or _Connection(secrets.token_bytes(16))
        if not connection.is_proven:
            self._ask(connection)
            return has_moved
        return self._post(connection) or has_moved

    def hear(self, answer: Answer) -> None:
        connection = self._connection
        if connection is None or connection.is_proven or answer.probe != connection.probe:
            return
        if answer.has_seen_probe:
            connection.is_proven = True
        elif connection.agent:
            connection.denials += 1
            if connection.denials > _MAX_DENIALS:
                self._give_up("nothing that it sends arrives")
        elif answer.metadata:
            connection.agent, connection.version = answer.agent, answer.version
            connection.ask_at, connection.ask_every_s = 0, _FIRST_ASK_S
            try:
                self._agent.connect(answer.agent, answer.metadata, connection.probe)
            except Exception as error:
                self._give_up(str(error))

    def disconnect(self) -> None:
        """Drop the connection. What is still in flight may land, and is never reported."""
        connection, self._connection = self._connection, None
        while self._in_flight:
            self._agent.release(self._in_flight.popitem()[0])
        if connection and connection.agent:
            self._agent.disconnect(connection.agent)

    def _ask(self, connection: _Connection) -> None:
        if (now := time.monotonic()) >= connection.ask_at:
            connection.ask_at = now + connection.ask_every_s
            connection.ask_every_s = min(2 * connection.ask_every_s, _SLOWEST_ASK_S)
            self._tell(encode(Ask(connection.probe, wants_metadata=not connection.agent)))

    def _give_up(self, why: str) -> None:
        for write in self._queue.writes():
            self.fail(write, f"NIXL cannot reach the receiver: {why}")
        self.disconnect()

    def _post(self, connection: _Connection) -> bool:
        """Post the next batch if the window has room for it, and return whether there was one."""
        in_flight = [size for _, size in self._in_flight.values()]
        if len(in_flight) >= _WINDOW_BATCHES or sum(in_flight) >= _WINDOW_BYTES or not (taken := self._queue.take()):
            return False
        (write, pieces), handle = taken, None
        try:
            handle = self._agent.prepare(connection.agent, pieces, (write.order.memory.gpu, write.target_gpu))
            self._in_flight[handle] = write, int(pieces[:, 2].sum())
            write.batches_in_flight += 1
            self._agent.post(handle)
        except Exception as error:
            self._break(write, error)
            if handle is not None:
                self._end(handle, has_landed=False)
        return True

    def _collect(self) -> bool:
        """End the batches that have landed or failed, and return whether there was one."""
        before = len(self._in_flight)
        for handle, (write, _) in list(self._in_flight.items()):
            try:
                if not self._agent.has_landed(handle):
                    break  # Batches mostly land in order, and each question costs a round of UCX's progress.
            except Exception as error:
                self._break(write, error)
                self._end(handle, has_landed=False)
            else:
                self._end(handle, has_landed=True)
        return len(self._in_flight) < before

    def _break(self, write: Write, error: Exception) -> None:
        """Fail a write. The other writes go on over a new connection."""
        assert self._connection is not None
        self._connection.is_broken = True
        self.fail(write, f"NIXL's write failed: {error}")

    def _end(self, handle: int, *, has_landed: bool) -> None:
        write, _ = self._in_flight.pop(handle)
        self._agent.release(handle)
        write.batches_in_flight -= 1
        if has_landed:
            write.batches_left, self.progress_at = write.batches_left - 1, time.monotonic()
        else:
            write.in_doubt = True  # An error does not stop the pieces that have begun.
        if not write.batches_left or (write.error and not write.batches_in_flight):
            self._report(write)


def _split(pieces: Pieces) -> Iterator[Pieces]:
    ends, first = np.cumsum(pieces[:, 2]), 0
    while first < len(pieces):
        begin = ends.item(first) - pieces.item(first, 2)
        end = min(first + _BATCH_PIECES, int(np.searchsorted(ends, begin + _BATCH_BYTES)) + 1)
        yield pieces[first:end]
        first = end
