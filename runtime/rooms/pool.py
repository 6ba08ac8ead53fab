"""A pool of registered memory."""

from collections.abc import Callable, Collection
from typing import Any, Protocol

from ...events.errors import KvratchetError
from ...fsm.room.sharding import PoolLayout
from ...fsm.room.status import Status
from ...transports.memory import Memory
from ...transports.plugin import Transport
from ..core import Host, Waiting, awaitable, blocking
from ..handles import AsyncClosable, Handle
from .allocation import AllocationHistory
from .claims import BlockOwner, Claims


class QuarantineError(KvratchetError, RuntimeError):
    """A node, a pool or a cache worker was closed while something might still write to its blocks.

    The pool's memory stays allocated. Do not use it for anything else.
    """


class PoolUser(Protocol):
    """What a pool needs to know of a room."""

    status: Status
    claimed: dict[Any, set[int]]

    def abort(self, reason: str) -> None: ...


class PoolImpl:
    """The state of a `Pool`, which its rooms and its allocator or cache share."""

    def __init__(
        self, host: Host, transport: Transport, pools: dict[str, "PoolImpl"], memory: Memory, layout: PoolLayout
    ) -> None:
        self.host = host
        self.name, self.blocks, self.layers = memory.name, memory.geometry.blocks, memory.geometry.layers
        self.layout = layout
        self.memory: Memory | None = memory
        """None once the pool has closed."""
        tensors = () if type(memory) is Memory else memory.tensors()
        self.tensors = frozenset((*tensor, memory.geometry.second_axis) for tensor in tensors)
        """Where its tensors lie, and how their blocks are numbered. A plain `Memory` has none."""
        self.rooms: dict[PoolUser, None] = {}
        """Its rooms that are not yet releasable."""
        self.claims = Claims()
        self.overlapping: list[PoolImpl] = []
        """The node's other pools that have one of the same `tensors`, so that their claims count here too."""
        self.owner: BlockOwner | None = None
        """The allocator or the cache that hands out its blocks."""
        self.history: AllocationHistory | None = None
        self.receivers: dict[int, PoolUser] | None = None
        """Under a cache, the latest receiver of each leased block."""
        self.cache_id: str | None = None
        """The name and the generation of the cache that its `CacheWorker` serves."""
        self.stop_cache_worker: Callable[[], None] | None = None
        """Set for as long as a `CacheWorker` may touch its blocks."""
        self.on_close: Callable[[], None] = lambda: None
        self.is_closing = False
        self._transport = transport
        self._pools = pools

    def check_unclaimed(self, blocks: Collection[int], *, writes: bool, advice: str) -> None:
        """Raise `ValueError` if a room that is not releasable keeps these blocks from being read, or written."""
        for pool in (self, *self.overlapping):
            if (block := pool.claims.first_conflict(blocks, writes=writes)) is not None:
                holder = next(room for room in pool.rooms if block in room.claimed.get(pool, ()))
                raise ValueError(
                    f"block {block} of pool {self.name!r} is in {holder!r}, which is not releasable; {advice}"
                )

    def begin_closing(self) -> None:
        with self.host.lock:
            self.is_closing = True
            self.on_close()
            for room in list(self.rooms):
                room.abort(f"pool {self.name!r} was closed")
            if self.stop_cache_worker is not None:
                self.stop_cache_worker()
            self.release_if_unused()

    def detach_cache(self) -> None:
        """Note that the pool's `CacheWorker` has stopped."""
        self.stop_cache_worker = self.cache_id = self.owner = self.history = self.receivers = None
        self.release_if_unused()
        self.host.waits.wake(self.host)  # A node that is closing waits for this.

    def release_if_unused(self) -> None:
        """Finish closing, if the pool is closing and nothing uses its memory any more."""
        if self.is_closing and self.memory is not None and not (self.stop_cache_worker or self.rooms):
            if not self.host.is_closing:
                self._transport.unregister(self.memory)
            self.memory = None
            del self._pools[self.name]
            while self.overlapping:
                self.overlapping.pop().overlapping.remove(self)
            self.host.waits.wake(self)


class Pool(Handle[PoolImpl], AsyncClosable):
    """Tensors that are registered with a node, so that rooms can read and write their blocks.

    `Node.register` makes one. Block `i` is row `i` of every layer.
    """

    def __init__(self, impl: PoolImpl) -> None:
        self.name = impl.name
        """The name by which it is matched with a pool on another node."""
        self.blocks = impl.blocks
        """The number of its blocks."""
        self.layers = impl.layers
        """The number of its layers on this rank."""
        self._impl, self._host = impl, impl.host

    @blocking
    def close(self, timeout: float | None = 5) -> Waiting[None]:
        """Abort the rooms that hold its blocks, and wait until they are releasable.

        The node then lets go of the tensors, and the name is free again. The end of a `with` block does the same.

        Args:
            timeout: The seconds to wait, or None for no limit.

        Raises:
            QuarantineError: A write or a tier copy may still be under way. The pool closes by itself once there is
                proof that it has ended.
        """
        pool = self._impl
        if self._host.is_forked_copy:
            return
        pool.begin_closing()
        if (yield self._host.until(pool, lambda: pool.memory is None, timeout)):
            return
        if pool.stop_cache_worker is not None:
            raise QuarantineError(f"a tier copy of pool {self.name!r} has not ended, so it stays allocated")
        raise QuarantineError(
            f"{len(pool.rooms)} room(s) of pool {self.name!r} lack proof that their writes"
            " have stopped, so it stays allocated; do not reuse it"
        )

    aclose = awaitable(close)  # pyright: ignore[reportAssignmentType]
    """The awaitable twin of `close`."""

    def __repr__(self) -> str:
        return f"<Pool {self.name}: {self.blocks} blocks, {self.layers} layers>"
