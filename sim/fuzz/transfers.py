"""An engine loop that plays a list of transfers with small real tensors, and reuses blocks as soon as it may."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from heapq import heappop, heappush
from itertools import count

import numpy as np

from ...events.log import LogError
from ...runtime import Deadlines, Node, Receiver, Room, RoomExistsError, Sender, Status
from ..world import World
from .cases import POOL_BLOCKS, Transfer

BLOCK_BYTES = 8
_RETRY_S = 0.4


class TransferLoop:
    def __init__(self, world: World, node: Node, transfers: Sequence[Transfer], deadlines: Deadlines) -> None:
        self.memory = np.zeros((2, POOL_BLOCKS, BLOCK_BYTES // 2), np.uint8)
        self.kv = node.register("kv", list(self.memory))
        self._world = world
        self._node = node
        self._deadlines = deadlines
        self._noise = random.Random(node.peer).randbytes
        self._free = list(range(POOL_BLOCKS))
        self._blocks: dict[Room, list[int]] = {}
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._serial = count()
        self._retries_left = 60
        for transfer in transfers:
            if transfer.source == node.name:
                self._after(transfer.sender_at_s, partial(self._open_sender, transfer))
            if transfer.target == node.name:
                self._after(transfer.receiver_at_s, partial(self._open_receiver, transfer))

    def run(self) -> None:
        while True:
            timeout = max(0, self._agenda[0][0] - self._node.now()) if self._agenda else None
            for room in self._node.changes(timeout):
                if room.poll() in (Status.SUCCESS, Status.FAILED):
                    room.close()
                    if room.releasable:
                        self._give_back(self._blocks.pop(room, []))
            while self._agenda and self._agenda[0][0] <= self._node.now() + 1e-9:
                action = heappop(self._agenda)[2]
                try:
                    action()
                except (RoomExistsError, LogError):
                    # Trying again puts an id's next use right behind its last, where late messages land.
                    if self._retries_left:
                        self._retries_left -= 1
                        self._after(_RETRY_S, action)

    def _after(self, seconds: float | None, action: Callable[[], None]) -> None:
        if seconds is not None:
            heappush(self._agenda, (self._node.now() + seconds, next(self._serial), action))

    def _take(self, wanted: int) -> list[int] | None:
        if wanted > len(self._free):
            return None
        blocks = [self._free.pop() for _ in range(wanted)]
        for block in blocks:
            self.memory[:, block] = np.frombuffer(self._noise(BLOCK_BYTES), np.uint8).reshape(2, -1)
        return blocks

    def _give_back(self, blocks: list[int]) -> None:
        self._world.freed(self.kv, blocks)
        self._free += blocks

    def _open_sender(self, transfer: Transfer) -> None:
        room = self._node.sender(transfer.id, self.kv, request=transfer.request, deadlines=self._deadlines)
        self._after(transfer.sender_aborts_after_s, room.abort)
        for number, size in enumerate(transfer.chunks, 1):
            self._after(number * transfer.pause_s, partial(self._send, room, size, number == len(transfer.chunks)))

    def _send(self, room: Sender, size: int, last: bool) -> None:
        blocks = None if room.poll() is Status.FAILED else self._take(size)
        if blocks is None:
            room.abort("out of blocks")
        else:
            self._blocks.setdefault(room, []).extend(blocks)
            room.send(blocks, last=last, metadata=b"token")

    def _open_receiver(self, transfer: Transfer) -> None:
        source = (
            self._world.node(transfer.source).peer if transfer.pins_source else self._world.address(transfer.source)
        )
        blocks = None if transfer.queues else self._take(transfer.count)
        try:
            room = self._node.receiver(
                transfer.id,
                self.kv,
                blocks,
                source=source,
                start=0 if blocks is None else transfer.start,
                request=transfer.request,
                deadlines=self._deadlines,
            )
        except Exception:
            self._give_back(blocks or [])
            raise
        self._after(transfer.receiver_aborts_after_s, room.abort)
        if blocks is None:
            self._after(2 * transfer.pause_s, partial(self._receive, room, transfer))
        else:
            self._blocks[room] = blocks

    def _receive(self, room: Receiver, transfer: Transfer) -> None:
        if room.poll() is not Status.FAILED and (blocks := self._take(transfer.count)) is not None:
            self._blocks[room] = blocks
            room.receive(blocks, start=transfer.start)
