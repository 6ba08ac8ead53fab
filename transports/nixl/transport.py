"""The NIXL plugin that a node calls. It passes all work on connections to a thread of its own."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, Queue

import msgspec

from ...events.codec import encode
from ..address import Site
from ..direct import describe_targets, plan_write
from ..memory import Memory
from ..pinning import PinnedRanges
from ..plugin import Listener, Target, Transport, WriteOrder
from .agent import Agent, import_bindings
from .paths import Paths, choose_paths
from .peer import Peer, Write
from .protocol import Answer, Ask, Grant

IDLE_S = 60
"""An unused connection is closed after once to twice this long."""
_FASTEST_POLL_S, _SLOWEST_POLL_S = 0.00005, 0.01
_NO_TCP_ADVICE = (
    ". This node uses no RDMA card, so it writes only within its host, and from a GPU only to a GPU."
    ' Use transport="tcp", or name tcp in UCX_TLS'
)

_environment_lock = threading.Lock()
"""Held while a node starts, since that reads and briefly changes UCX's environment variables."""
_logger = logging.getLogger("kvratchet")


class NixlTransport(Transport):
    """One-sided writes by NIXL, over RDMA cards or between the processes of one host. It cannot fence."""

    name = "nixl"
    fences = False

    def __init__(self) -> None:
        self._paths: Paths | None = None
        self._version = 0
        # `SimpleQueue.get` waits for ever if a short timeout has passed by the time that it looks.
        self._jobs: Queue[Callable[[], object]] = Queue()
        self._is_closed = False
        self._peers: dict[str, Peer] = {}
        self._busy: dict[Peer, None] = {}
        self._unreported: dict[int, dict[Write, None]] = {}
        """By ticket, the writes whose end has not been reported."""

    def start(self, site: Site, listener: Listener) -> None:
        with _environment_lock:
            bindings, self._paths = import_bindings(), choose_paths(site)
            self._agent = Agent(bindings, self._paths)
        self._listener, self._pinned = listener, PinnedRanges("NIXL", self._agent.pin)
        if self._paths.may_write_over_tcp:
            _logger.warning("NIXL may write blocks over TCP on %s, since UCX_TLS names tcp", self._paths.interface)
        self._thread = threading.Thread(target=self._run, name="kvratchet-nixl", daemon=True)
        self._thread.start()

    def register(self, memory: Memory) -> None:
        self._pinned.add(memory)
        self._version += 1

    def unregister(self, memory: Memory) -> None:
        self._pinned.remove(memory)

    def grant(self, ticket: int, targets: Sequence[Target]) -> bytes:
        self._pinned.has_had_rooms = True
        return encode(Grant(self._version, describe_targets(targets), [memory.gpu for memory, _ in targets]))

    def write(self, order: WriteOrder) -> None:
        self._pinned.has_had_rooms = True
        self._jobs.put(partial(self._queue_write, order))

    def idle_s(self, peer: str, ticket: int) -> float:
        known = self._peers.get(peer)
        return time.monotonic() - (known.progress_at if known else -math.inf)

    def cancel(self, ticket: int) -> None:
        self._jobs.put(partial(self._cancel, ticket))

    def hear(self, peer: str, message: bytes) -> None:
        decoded: Ask | Answer = msgspec.msgpack.decode(message, type=Ask | Answer)
        self._jobs.put(partial(self._handle, peer, decoded))

    def close(self) -> None:
        self._is_closed = True
        self._jobs.put(lambda: None)
        self._thread.join()
        for peer in self._peers.values():
            peer.disconnect()
        self._pinned.close(unpin=True)
        self._agent.close()
        for collection in (self._peers, self._busy, self._unreported):  # They would keep closed pools allocated.
            collection.clear()

    def __str__(self) -> str:
        return str(self._paths or self.name)

    def _run(self) -> None:
        """Run jobs and advance the peers. NIXL has no call that waits, so poll it, less often as a wait grows."""
        moved_at = swept_at = time.monotonic()
        while not self._is_closed:
            poll_s = min(max((time.monotonic() - moved_at) / 8, _FASTEST_POLL_S), _SLOWEST_POLL_S)
            try:
                with suppress(Empty):
                    self._jobs.get(timeout=poll_s if self._busy else IDLE_S)()
                    moved_at = time.monotonic()
                while self._advance():
                    moved_at = time.monotonic()
                if time.monotonic() - swept_at >= IDLE_S:
                    self._drop_peers_idle_since(swept_at)
                    swept_at = time.monotonic()
            except Exception:
                _logger.exception("the nixl transport met an error")

    def _advance(self) -> bool:
        """Run the waiting jobs, and give each busy peer a turn. Return whether there may be more to do at once."""
        for _ in range(self._jobs.qsize()):
            self._jobs.get()()
        has_moved = [peer.advance() for peer in self._busy]
        self._busy = {peer: None for peer in self._busy if peer.is_busy}
        return any(has_moved) and not self._is_closed

    def _drop_peers_idle_since(self, since: float) -> None:
        for id, peer in list(self._peers.items()):
            if not peer.is_busy and peer.progress_at < since:
                self._peers.pop(id).disconnect()

    def _queue_write(self, order: WriteOrder) -> None:
        try:
            grant = msgspec.msgpack.decode(order.grant, type=Grant)
            pieces, write = plan_write(order, grant.targets), Write(order, grant.gpus[order.pool])
        except Exception as error:
            self._listener.failed(order, str(error), in_doubt=False)
            return
        if order.peer not in self._peers:
            self._peers[order.peer] = Peer(self._agent, partial(self._listener.tell, order.peer), self._report)
        self._unreported.setdefault(order.ticket, {})[write] = None
        (peer := self._peers[order.peer]).add(write, grant.version, pieces)
        self._busy[peer] = None

    def _cancel(self, ticket: int) -> None:
        for write in list(self._unreported.get(ticket, ())):
            self._peers[write.order.peer].fail(write, "cancelled")

    def _handle(self, peer: str, message: Ask | Answer) -> None:
        if isinstance(message, Ask):
            version = self._version  # Read this first, so that the metadata is at least as new.
            metadata = self._agent.metadata() if message.wants_metadata else b""
            answer = Answer(message.probe, self._agent.has_seen(message.probe), self._agent.name, version, metadata)
            self._listener.tell(peer, encode(answer))
        elif peer in self._peers:
            self._peers[peer].hear(message)

    def _report(self, write: Write) -> None:
        del (of_ticket := self._unreported[write.order.ticket])[write]
        if not of_ticket:
            del self._unreported[write.order.ticket]
        if write.error is None:
            self._listener.landed(write.order)
            return
        why, paths = write.error, self._paths
        if why != "cancelled" and paths and not (paths.cards or paths.may_write_over_tcp):
            why += _NO_TCP_ADVICE
        self._listener.failed(write.order, why, in_doubt=write.in_doubt)
