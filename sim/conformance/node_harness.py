"""The operations that a conformance test can run on a node."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from ...runtime import Deadlines, Node, Pool, QuarantineError, Receiver, Sender, Shard
from ...runtime.handles import host_of
from ...runtime.rooms.service import RoomService

_LONG_DEADLINES = Deadlines(meet=3600, progress=3600)
"""Deadlines so long that no room times out during a test."""

Blocks = dict[str, list[int]]
"""Block numbers, by the name of their pool."""


class RoomSnapshot(NamedTuple):
    """The state of a room at one moment. `failure` is empty unless the room has failed."""

    status: str
    releasable: bool
    failure: str


class NodeHarness:
    """Wraps the node under test, and keeps its pools and rooms by name.

    Arguments and results are plain data, because the test may be in another process.
    """

    def __init__(self, node: Node, tensors: Mapping[str, Any]) -> None:
        self._node = node
        self._transport = host_of(node).service(RoomService).transport
        self._tensors = tensors
        self._deferred: list[int] = []
        """The tickets whose cancellation `defer_cancels` has held back."""
        self._pools: dict[str, Pool] = {}
        self._senders: dict[str, Sender] = {}
        self._rooms: dict[str, Sender | Receiver] = {}

    def identify(self) -> tuple[str, str, bool]:
        """Return the node's address, its peer id, and whether its transport can fence."""
        return self._node.address, self._node.peer, bool(self._transport.fences)

    def register(self, tensors: str = "kv", name: str | None = None, heads: int | None = None) -> None:
        """Register the named tensors as a pool, closing any pool of that name first. `heads` shards the pool."""
        name, shard = name or tensors, None if heads is None else Shard(heads=heads, axis=2)
        if name in self._pools:
            self._pools[name].close(timeout=None)
        self._pools[name] = self._node.register(name, self._tensors[tensors], shard=shard)

    def open_sender(self, id: str, pools: list[str]) -> None:
        """Open the sending side of a room."""
        offered = [self._pools[name] for name in pools]
        self._rooms[id] = self._senders[id] = self._node.sender(id, offered, deadlines=_LONG_DEADLINES)

    def send(self, id: str, blocks: Blocks, last: bool = True, layers: list[int] | None = None) -> None:
        """Send blocks, opening the room first if it is new."""
        if id not in self._senders:
            self.open_sender(id, list(blocks))
        self._senders[id].send(self._by_pool(blocks), last=last, layers=layers)

    def receive(self, rooms: dict[str, Blocks], source: str, start: int = 0) -> None:
        """Open the receiving side of each room in `rooms`, which gives the destination blocks by room id."""
        for id, blocks in rooms.items():
            by_pool = self._by_pool(blocks)
            self._rooms[id] = self._node.receiver(
                id,
                list(by_pool),
                by_pool,
                source=source,
                start=dict.fromkeys(by_pool, start),
                deadlines=_LONG_DEADLINES,
            )

    def snapshot(self, id: str) -> RoomSnapshot:
        room = self._rooms[id]
        releasable = room.releasable  # Read this first, so that the status is at least as recent.
        return RoomSnapshot(room.poll().name, releasable, str(room.failure or ""))

    def abort(self, id: str) -> None:
        self._rooms[id].abort()

    def declare_dead(self, peer: str) -> None:
        self._node.declare_dead(peer)

    def misplace_writes(self) -> None:
        """Aim every later write one block too far, as a peer with a bug might."""
        write = self._transport.write
        self._transport.write = lambda order: write(replace(order, offset=order.offset + 1))

    def defer_cancels(self) -> None:
        """Hold back the transport's cancellations, as if each abort reached this node late."""
        self._transport.cancel = lambda ticket: self._deferred.append(ticket)

    def deliver_cancels(self) -> None:
        """Undo `defer_cancels`, and deliver the cancellations that were held back."""
        with host_of(self._node).lock:
            vars(self._transport).pop("cancel", None)
            while self._deferred:
                self._transport.cancel(self._deferred.pop())

    def close(self) -> bool:
        """Close the node at once, and return whether all its blocks are safe to reuse."""
        try:
            self._node.close(timeout=0)
        except QuarantineError:
            return False
        return True

    def _by_pool(self, blocks: Blocks) -> dict[Pool, Any]:
        return {self._pools[name]: some for name, some in blocks.items()}
