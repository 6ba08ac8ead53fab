"""Room handles that note what their owner asked for and was told, so that the wire can hold them to it."""

# pyright: reportPrivateUsage=false

from collections import defaultdict
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from ...fsm.room.protocol import BlockRange, Destination
from ...fsm.room.sender_data import Chunk
from ...fsm.room.sharding import heads_held
from ...fsm.room.status import Status
from ...runtime.rooms.room import Indices, Receiver, Room, Sender
from ...transports.memory import HostMemory

if TYPE_CHECKING:
    from ..driver import SimDriver

Cell = NDArray[np.uint8]
"""One block of one layer: its tensors, then the block's own axes, then the bytes of an element."""


class AuditedRoom(Room):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.driver = cast("SimDriver", self._host.driver)
        self.blocks: list[list[int]] = [[] for _ in self._pools]
        """For each pool, all that its owner has named."""
        self.partners: dict[int, AuditedRoom] = {}
        """By rank, the rooms that its bytes went to or came from."""

    def poll(self) -> Status:
        self.driver.note_poll()
        return self._status

    @property
    def releasable(self) -> bool:
        self.driver.note_poll()
        return self._releasable

    def cell(self, pool: int, layer: int, block: int) -> Cell | None:
        """A copy of what is there now, read without the transfer plans that are under test."""
        memory = self._pools[pool]._memory
        if not isinstance(memory, HostMemory):
            return None
        count, shape = memory.geometry.tensors_per_layer, memory.geometry.block_shape
        return np.stack([rows[block] for rows in memory.rows[layer * count :][:count]]).reshape(count, *shape, -1)

    def heads(self, total: int) -> range:
        return heads_held(total, self._desk.place.rank, self._desk.place.tensor_size)

    def _publish(self) -> None:
        before = self._status
        super()._publish()
        if self._status is not before:
            self.driver.world._auditor.status_changed(self, before)


class AuditedSender(AuditedRoom, Sender):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.sent: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        """By pool and layer, the request's blocks in order."""
        self.contents: dict[tuple[int, int, int], Cell | None] = {}
        """By pool, layer and block: what it held when it was sent."""

    def note_contents(self, pool: int, layers: range | tuple[int, ...], blocks: tuple[int, ...]) -> None:
        if isinstance(self._pools[pool]._memory, HostMemory):
            for key in ((pool, layer, block) for layer in layers for block in blocks):
                if key not in self.contents:
                    self.contents[key] = self.cell(*key)

    def _send(self, chunk: Chunk, after: Any) -> None:
        if self._status is Status.FAILED:
            return
        super()._send(chunk, after)
        for pool, blocks in enumerate(chunk.blocks):
            layers = (chunk.layers or range(self._pools[pool].layers)) if blocks else ()
            self.blocks[pool] += blocks
            for layer in layers:
                self.sent[pool, layer] += blocks
            if after is None:  # or else they are not computed yet, and the wire notes them as their write starts
                self.note_contents(pool, layers, blocks)


class AuditedReceiver(AuditedRoom, Receiver):
    starts: tuple[int, ...] = ()
    wants_all = False
    """Its owner has not said that it wants only a part."""

    def _grant(self, indices: Indices, wants: tuple[BlockRange, ...]) -> Destination:
        world = self.driver.world
        for pool, blocks in zip(self._pools, indices, strict=True) if world._inspects_steps else ():
            world._auditor.freed(self._desk.held.values(), pool, blocks, f"given to {self._key}")
        self.wants_all = all(want.ends_request for want in wants)
        self.blocks, self.starts = [list(blocks) for blocks in indices], tuple([want.start for want in wants])
        world._wire.destinations[self._host.peer, self._ticket] = self
        return super()._grant(indices, wants)
