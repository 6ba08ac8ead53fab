"""The block allocator that users get."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial

from ...fsm.cache.allocator import Allocator
from ..handles import BlockQueue, Shortage, block_indices, check_int, impl_of
from .allocation import Allocation, AllocationHistory, check_current
from .pool import Pool, PoolImpl

_MAX_NAMED = 32
"""How many leaked blocks a report names."""


class BlockAllocator:
    """Hands out the blocks of a pool. Any thread may use it.

    A block is handed out again only once you have freed it and every room that had it is releasable. The pool's rooms
    refuse blocks that are not allocated.

    The allocator recognizes the lists that it has returned, and their slices. `free` and rooms raise `ValueError` for
    such a list if it is from another allocator, or if one of its blocks has since been freed and allocated again. A
    copy, such as `list(blocks)`, is a plain list and is not checked.

    Args:
        pool: A pool that has no other allocator or cache. Make the allocator before you open the pool's first room.

    Raises:
        ValueError: The pool already has an allocator or a cache, or has a room that is not yet releasable.
    """

    def __init__(self, pool: Pool) -> None:
        if not isinstance(pool, Pool):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"pool must be what register() returned, not {pool!r}")
        self._pool = impl = impl_of(pool)
        self._host = impl.host
        with self._host.lock:
            if impl.owner is not None or impl.stop_cache_worker or impl.rooms:
                raise ValueError(f"pool {pool.name!r} already has an allocator, a cache, or rooms that hold its blocks")
            self._owner = impl.owner = _AllocatedBlocks(impl)
            impl.on_close = self._owner.queue.wake_all
        self._host.driver.watch_blocks(self._describe_held)

    @property
    def available(self) -> int:
        """The number of blocks that can be allocated now."""
        self._host.driver.note_poll()
        return self._owner.blocks.available

    @property
    def held(self) -> int:
        """The number of blocks that you have freed, but that are still in a room that is not releasable."""
        self._host.driver.note_poll()
        with self._host.lock:
            return self._owner.blocks.held

    def allocate(self, count: int, timeout: float | None = 0) -> list[int] | None:
        """Allocate blocks, either all of them or none.

        Of the waiting callers whose blocks fit, the one that has waited longest is served first.

        Args:
            count: The number of blocks.
            timeout: The seconds to wait for them, or None for no limit.

        Returns:
            The block numbers, or None if too few were free in time. Check for None: a receiver that is given None
            waits for its blocks.

        Raises:
            ValueError: The pool has fewer than `count` blocks in all.
            RuntimeError: The pool or its node is closed.
        """
        return self._owner.queue.take(partial(self._take, count), timeout)

    async def allocate_async(self, count: int, timeout: float | None = 0) -> list[int] | None:
        """The awaitable twin of `allocate`. If it is cancelled, it takes no blocks."""
        return await self._owner.queue.take_async(partial(self._take, count), timeout)

    def free(self, blocks: Iterable[int] | Iterable[range]) -> None:
        """Give blocks back. This is safe at any time, even in the middle of a transfer.

        Args:
            blocks: Block numbers, or ranges of them.

        Raises:
            ValueError: A block is not allocated, the list is from another allocator, or one of the list's blocks has
                since been freed and allocated again. No block is freed then.
        """
        in_order = list(blocks) if isinstance(blocks, set) else blocks
        indices, _ = block_indices(in_order, self._pool.name, self._pool.blocks)
        with self._host.lock:
            check_current(blocks, self._owner.history)
            self._owner.free(indices)

    def _describe_held(self) -> str | None:
        if self._pool.is_closing or not (taken := sorted(self._owner.blocks.taken)):
            return None
        named, rest = taken[:_MAX_NAMED], len(taken) - _MAX_NAMED
        listed = f"{named} and {rest} more" if rest > 0 else str(named)
        return f"blocks of pool {self._pool.name!r} were allocated and never freed ({len(taken)} of them): {listed}"

    def _take(self, count: int) -> list[int] | Shortage:
        if (count := check_int(count, "count")) > self._pool.blocks:
            raise ValueError(f"{count} blocks can never be had from pool {self._pool.name!r}, of {self._pool.blocks}")
        if self._host.is_forked_copy:
            self._host.check_open()
        if self._pool.is_closing or self._host.is_closed:
            raise RuntimeError(f"pool {self._pool.name!r}, or its node, is closed")
        blocks, history = self._owner.blocks.allocate(count), self._owner.history
        return Shortage(count) if blocks is None else Allocation.of(blocks, history, history.note(blocks))


class _AllocatedBlocks:
    """The allocator's state. It is the pool's `BlockOwner`, which the pool's rooms consult."""

    def __init__(self, pool: PoolImpl) -> None:
        self.blocks = Allocator(pool.blocks)
        self.history = pool.history = AllocationHistory(f"pool {pool.name!r}")
        self.queue = BlockQueue[list[int]](pool.host, lambda: self.blocks.available, self.free)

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
