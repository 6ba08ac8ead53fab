"""Notes what a room's owner asks for, so that what really lands can be compared with it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import cast

import numpy as np
from numpy.typing import NDArray

from ...fsm.room.protocol import BlockRange
from ...fsm.room.sender_data import Chunk
from ...fsm.room.sharding import heads_held
from ...fsm.room.status import Status
from ...runtime.rooms.room_impl import Indices, RoomImpl
from ...transports.memory import HostMemory
from ..node_process import NodeProcess

Cell = NDArray[np.uint8]
"""One block of one layer. Its axes are the layer's tensors, then the block's own axes, then the bytes of an element."""


class ObservedRoom:
    """The `RoomObserver` of one simulated room.

    Args:
        on_grant: Called before a receiver lets its sources write to these blocks.
        on_status: Called after the room's status has changed, with the status before.
    """

    starts: tuple[int, ...] = ()
    """On a receiver, for each pool, the position in the request of its first block."""
    wants_all = False
    """Whether it is a receiver whose owner has not passed `partial=True`."""

    def __init__(
        self,
        impl: RoomImpl,
        on_grant: "Callable[[ObservedRoom, Indices], None]",
        on_status: "Callable[[ObservedRoom, Status], None]",
    ) -> None:
        self.impl = impl
        self.process = cast(NodeProcess, impl.host.driver)
        self.blocks: list[list[int]] = [[] for _ in impl.pools]
        """For each pool, all the blocks that its owner has named."""
        self.partners: dict[int, ObservedRoom] = {}
        """By rank, the rooms that its bytes went to or came from."""
        self.sent_blocks: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        """On a sender, by pool and layer, the request's blocks in order."""
        self.contents: dict[tuple[int, int, int], Cell | None] = {}
        """On a sender, by pool, layer and block, what the block held when it was sent."""
        self._on_grant, self._on_status = on_grant, on_status

    @property
    def status(self) -> Status:
        self.impl.host.driver.note_poll()
        return self.impl.status

    @property
    def is_releasable(self) -> bool:
        self.impl.host.driver.note_poll()
        return self.impl.is_releasable

    def sent(self, chunk: Chunk, *, is_computed: bool) -> None:
        for pool, blocks in enumerate(chunk.blocks):
            layers = (chunk.layers or range(self.impl.pools[pool].layers)) if blocks else ()
            self.blocks[pool] += blocks
            for layer in layers:
                self.sent_blocks[pool, layer] += blocks
            if is_computed:  # Otherwise the transport notes them when their write starts.
                self.note_contents(pool, layers, blocks)

    def granting(self, blocks: Indices, ranges: tuple[BlockRange, ...]) -> None:
        self._on_grant(self, blocks)
        self.wants_all = all(wanted.ends_request for wanted in ranges)
        self.blocks, self.starts = [list(some) for some in blocks], tuple([wanted.start for wanted in ranges])

    def status_changed(self, before: Status) -> None:
        self._on_status(self, before)

    def note_contents(self, pool: int, layers: Iterable[int], blocks: tuple[int, ...]) -> None:
        """Copy what these blocks hold now, unless they have been noted before."""
        if isinstance(self.impl.pools[pool].memory, HostMemory):
            for key in ((pool, layer, block) for layer in layers for block in blocks):
                if key not in self.contents:
                    self.contents[key] = self.cell(*key)

    def cell(self, pool: int, layer: int, block: int) -> Cell | None:
        """Return a copy of what a block holds now. It is read without the transfer plans, which are under test."""
        memory = self.impl.pools[pool].memory
        if not isinstance(memory, HostMemory):
            return None
        count, shape = memory.geometry.tensors_per_layer, memory.geometry.block_shape
        index = block if (per_row := memory.geometry.second_axis[0]) == 1 else divmod(block, per_row)
        return np.stack([rows[index] for rows in memory.rows[layer * count :][:count]]).reshape(count, *shape, -1)

    def heads(self, total: int) -> range:
        """Return which of the model's heads this room's rank holds."""
        return heads_held(total, self.process.layout.rank, self.process.layout.tensor_size)


def observer_of(room: object) -> ObservedRoom:
    """Return the observer of a `RoomImpl` on a simulated node."""
    return cast(ObservedRoom, cast(RoomImpl, room).observer)
