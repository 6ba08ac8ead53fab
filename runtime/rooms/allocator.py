"""The block allocator that users get."""

# pyright: reportPrivateUsage=false

from collections.abc import Iterable

from ...fsm.cache.allocator import Allocator
from ..handles.checks import block_indices, whole_number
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
            if pool._allocator is not None or pool._stop_copier or pool._desk.rooms_holding(pool):
                raise ValueError(f"pool {pool.name!r} already has an allocator, a cache, or rooms that hold its blocks")
            self._blocks = pool._allocator = Allocator(pool.blocks)

    @property
    def available(self) -> int:
        self._host.driver.polled()
        return self._blocks.available

    @property
    def held(self) -> int:
        """Freed, but still in a room that is not releasable."""
        self._host.driver.polled()
        with self._host.lock:
            return self._blocks.held

    def allocate(self, count: int, timeout: float | None = 0) -> list[int] | None:
        """All of them, or None if there are too few within that time. Raises if the pool could never hold them."""
        taken: list[list[int]] = []
        self._host.driver.polled()
        self._host.waits.until(self._blocks, lambda: self._take(count, taken), timeout)
        return taken[0] if taken else None

    async def allocate_async(self, count: int, timeout: float | None = 0) -> list[int] | None:
        taken: list[list[int]] = []
        await self._host.waits.until_async(self._blocks, lambda: self._take(count, taken), timeout)
        return taken[0] if taken else None

    def free(self, blocks: Iterable[int] | Iterable[range]) -> None:
        """Safe at any time, even in the middle of a transfer."""
        indices, _ = block_indices(
            list(blocks) if isinstance(blocks, set) else blocks, self._pool.name, self._pool.blocks
        )
        with self._host.lock:
            self._blocks.free(indices)
            self._host.waits.wake(self._blocks)

    def _take(self, count: int, taken: list[list[int]]) -> bool:
        if whole_number(count, "count") > self._pool.blocks:
            raise ValueError(f"{count} blocks can never be had from pool {self._pool.name!r}, of {self._pool.blocks}")
        if self._pool._closing or self._host.closed:
            raise RuntimeError(f"pool {self._pool.name!r}, or its node, is closed")
        if (blocks := self._blocks.allocate(count)) is not None:
            taken.append(blocks)
        return bool(taken)
