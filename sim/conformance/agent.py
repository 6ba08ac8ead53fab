"""What the suite can have a node do. Arguments and results are plain data, since it may be in another process."""

# pyright: reportPrivateUsage=false

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from ...runtime import Deadlines, Node, Pool, QuarantineError, Receiver, Sender, Shard

_PATIENT = Deadlines(meet=3600, progress=3600)

Blocks = dict[str, list[int]]
"""By the pools' names."""


class Look(NamedTuple):
    status: str
    releasable: bool
    failure: str


class Agent:
    def __init__(self, node: Node, tensors: Mapping[str, Any]) -> None:
        self._node = node
        self._tensors = tensors
        self._ignored: list[int] = []
        self._pools: dict[str, Pool] = {}
        self._senders: dict[str, Sender] = {}
        self._rooms: dict[str, Sender | Receiver] = {}

    def introduce(self) -> tuple[str, str, bool]:
        return self._node.address, self._node.peer, bool(self._node._desk.transport.fences)

    def register(self, tensors: str = "kv", name: str | None = None, heads: int | None = None) -> None:
        name, shard = name or tensors, None if heads is None else Shard(heads=heads, axis=2)
        if name in self._pools:
            self._pools[name].close(timeout=None)
        self._pools[name] = self._node.register(name, self._tensors[tensors], shard=shard)

    def offer(self, id: str, pools: list[str]) -> None:
        offered = [self._pools[name] for name in pools]
        self._rooms[id] = self._senders[id] = self._node.sender(id, offered, deadlines=_PATIENT)

    def send(self, id: str, blocks: Blocks, last: bool = True, layers: list[int] | None = None) -> None:
        if id not in self._senders:
            self.offer(id, list(blocks))
        self._senders[id].send(self._by_pool(blocks), last=last, layers=layers)

    def receive(self, rooms: dict[str, Blocks], source: str, start: int = 0) -> None:
        for id, blocks in rooms.items():
            by_pool = self._by_pool(blocks)
            self._rooms[id] = self._node.receiver(
                id, list(by_pool), by_pool, source=source, start=dict.fromkeys(by_pool, start), deadlines=_PATIENT
            )

    def look(self, id: str) -> Look:
        room = self._rooms[id]
        releasable = room.releasable  # first, so that the status is no older
        return Look(room.poll().name, releasable, str(room.failure or ""))

    def abort(self, id: str) -> None:
        self._rooms[id].abort()

    def declare_dead(self, peer: str) -> None:
        self._node.declare_dead(peer)

    def overshoot(self) -> None:
        """From now on it aims each write one block too far, as a peer with a bug might."""
        transport = self._node._desk.transport
        write = transport.write
        transport.write = lambda order: write(replace(order, offset=order.offset + 1))

    def ignore_cancels(self) -> None:
        """As if each abort reached it late."""
        self._node._desk.transport.cancel = lambda ticket: self._ignored.append(ticket)

    def heed_cancels(self) -> None:
        transport = self._node._desk.transport
        with self._node._host.lock:
            vars(transport).pop("cancel", None)
            while self._ignored:
                transport.cancel(self._ignored.pop())

    def close(self) -> bool:
        """Whether it vouches for its blocks."""
        try:
            self._node.close(timeout=0)
        except QuarantineError:
            return False
        return True

    def _by_pool(self, blocks: Blocks) -> dict[Pool, Any]:
        return {self._pools[name]: some for name, some in blocks.items()}
