"""The block allocator that users get."""

# pyright: reportPrivateUsage=false

from collections.abc import Collection, Iterable, Sequence
from functools import partial

from ...fsm.cache.allocator import Allocator
from ..handles.block_queue import BlockQueue, Shortage
from ..handles.validation import block_indices, check_int
from .allocation import Allocation, History, check_current
from .pool import Pool


class BlockAllocator:
    """Hands a block out again only once you have freed it and every room that had it is releasable.

    From here on, the pool's rooms take only blocks that are allocated. Any thread may use it.
    """

    def __init__(self, pool: Pool) -> None:
        if not isinstance(pool, Pool):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"pool must be what register() returned, not {pool!r}")
        self._pool = pool
        self._host = pool._desk.host
        with self._host.lock:
            if pool._owner is not None or pool._stop_copier or pool._rooms:
                raise ValueError(f"pool {pool.name!r} already has an allocator, a cache, or rooms that hold its blocks")
            self._owner = pool._owner = _AllocatedBlocks(pool)
            pool._on_close = self._owner.queue.wake_all

    @property
    def available(self) -> int:
        self._host.driver.note_poll()
        return self._owner.blocks.available

    @property
    def held(self) -> int:
        """Freed, but still in a room that is not releasable."""
        self._host.driver.note_poll()
        with self._host.lock:
            return self._owner.blocks.held

    def allocate(self, count: int, timeout: float | None = 0) -> list[int] | None:
        """All of them, or None if there are too few within that time. Raises if the pool could never hold them."""
        self._host.driver.note_poll()
        return self._owner.queue.wait(partial(self._take, count), timeout)

    async def allocate_async(self, count: int, timeout: float | None = 0) -> list[int] | None:
        return await self._owner.queue.wait_async(partial(self._take, count), timeout)

    def free(self, blocks: Iterable[int] | Iterable[range]) -> None:
        """Gives blocks back. That is safe at any time, even in the middle of a transfer.

        Raises `ValueError`, and frees none, if one is not allocated. It also raises for a list from another
        allocator, and for one that was already freed, even if its blocks have a new owner.
        """
        indices, _ = block_indices(
            list(blocks) if isinstance(blocks, set) else blocks, self._pool.name, self._pool.blocks
        )
        with self._host.lock:
            check_current(blocks, self._owner.history)
            self._owner.free(indices)

    def _take(self, count: int) -> list[int] | Shortage:
        if (count := check_int(count, "count")) > self._pool.blocks:
            raise ValueError(f"{count} blocks can never be had from pool {self._pool.name!r}, of {self._pool.blocks}")
        if self._host.is_inherited:
            self._host.check_open()
        if self._pool._closing or self._host.closed:
            raise RuntimeError(f"pool {self._pool.name!r}, or its node, is closed")
        blocks, history = self._owner.blocks.allocate(count), self._owner.history
        return Shortage(count) if blocks is None else Allocation.of(blocks, history, history.note(blocks))


class _AllocatedBlocks:
    """The allocator's state, which its pool's rooms consult."""

    def __init__(self, pool: Pool) -> None:
        self.blocks = Allocator(pool.blocks)
        self.history = pool._history = History(f"pool {pool.name!r}")
        self.queue = BlockQueue[list[int]](pool._desk.host, lambda: self.blocks.available, self.free)

    def free(self, blocks: Sequence[int]) -> None:
        self.blocks.free(blocks)
        self.queue.serve()

    def check_usable(self, blocks: Collection[int], *, writes: bool) -> None:
        self.blocks.check_taken(blocks)

    def pin(self, blocks: Sequence[int]) -> None:
        self.blocks.pin(blocks)

    def unpin(self, blocks: Sequence[int]) -> None:
        self.blocks.unpin(blocks)
        self.queue.serve_after_step()
