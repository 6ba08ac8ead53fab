"""One prompt's blocks, as an engine holds them."""

from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass, field

from ...events.tiers import Tier
from ...fsm.cache.tiers import PromptBlocks, Tiers
from ...fsm.room.status import Status
from ..core import Host, Waiting, awaitable, blocking
from ..groups.leader import WorkerError
from ..handles import Closable, check_chained_hashes, check_int
from ..rooms.allocation import Allocation, AllocationHistory
from ..rooms.pool import PoolImpl, PoolUser


@dataclass(eq=False)
class CacheImpl:
    """What a cache shares with its leases."""

    host: Host
    tiers: Tiers
    check_usable: Callable[[], None]
    changed: Callable[[Iterable[int]], None]
    """Called when blocks have been taken or given back, with the hashes that have just entered the device tier."""
    local_pools: list[PoolImpl] = field(default_factory=list[PoolImpl])
    """The pools of those of its ranks that are on the leader's own node."""
    history: AllocationHistory = field(default_factory=lambda: AllocationHistory("the cache"))
    open_leases: int = 0

    def note_owner(self, blocks: list[int]) -> int:
        """Record that these blocks have a new owner. Only rooms on local pools ever ask."""
        return self.history.note(blocks) if self.local_pools else 0


@dataclass(slots=True, eq=False)
class Onboarding:
    """The copying of one lease's cached blocks to the device."""

    is_under_way: bool
    error: WorkerError | None = None


class Lease(Closable):
    """The device blocks of one prompt. `TieredCache.acquire` makes one.

    Until it is closed, its blocks are neither evicted nor given to another prompt to write.
    """

    def __init__(self, cache: CacheImpl, holding: PromptBlocks, onboarding: Onboarding) -> None:
        self._cache = cache
        self._host = cache.host
        self._holding = holding
        self._onboarding = onboarding
        cache.open_leases += 1
        self._allocated_at = cache.note_owner(holding.blocks[holding.hits.get("device", 0) :])

    @property
    def blocks(self) -> list[int]:
        """The numbers of its device blocks, which are the same on every rank. Touch none until the lease is `ready`."""
        if not self._cache.local_pools:
            return list(self._holding.blocks)
        return Allocation.of(self._holding.blocks, self._cache.history, self._allocated_at)

    @property
    def hits(self) -> int:
        """How many of its leading blocks came from the cache. Other prompts may share them, so do not write them.

        A receiver on the cache's own node refuses these blocks.
        """
        return sum(self.hits_by_tier.values())

    @property
    def hits_by_tier(self) -> dict[Tier, int]:
        """How many of its `hits` came from each tier. This and `hits` raise `RuntimeError` until it is ready."""
        self._check_ready()
        return dict(self._holding.hits)

    def ready(self) -> bool:
        """Return whether its cached blocks have been copied to the device, which is called onboarding.

        Raises:
            WorkerError: A rank missed the transfer's deadline, or the cache ended during the transfer. A rank may still
                write to the blocks. Close the lease.
        """
        self._host.driver.note_poll()
        with self._host.lock:
            if self._onboarding.error is not None:
                raise self._onboarding.error.with_traceback(None)
            return not self._onboarding.is_under_way

    @blocking
    def wait(self, timeout: float | None = None) -> Waiting[int]:
        """Wait until the lease is `ready`, and return its `hits`.

        Args:
            timeout: The seconds to wait, or None for no limit.

        Raises:
            WorkerError: As for `ready`.
            TimeoutError: The time ran out. The onboarding goes on.
        """
        if not (yield self._host.until(self._onboarding, lambda: not self._onboarding.is_under_way, timeout)):
            self._host.check_open()
            raise TimeoutError(f"after {timeout} s, the lease's blocks are still being onboarded")
        return self.hits

    wait_async = awaitable(wait)
    """The awaitable twin of `wait`."""

    def publish(self, hashes: Sequence[int]) -> None:
        """Add the lease's leading blocks to the cache, for later prompts. They must not change afterwards.

        Call it when every rank has finished writing those blocks, and again as more of them fill. A block whose
        receiver has failed is left out, and so are all blocks after it.

        Args:
            hashes: The hash of each block to publish, from the prompt's first block on.

        Raises:
            ValueError: There are more hashes than blocks, the hashes differ from those that the lease already has, or a
                receiver may still write one of the blocks.
            WorkerError: The cache has ended.
            RuntimeError: The lease is closed, or is not ready.
        """
        if not isinstance(hashes, Sized):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"hashes is a sequence of whole numbers, not {type(hashes).__name__}")
        with self._host.lock:
            self._check_usable()
            blocks, computed = self._holding.blocks, self._holding.computed
            if len(hashes) > len(blocks):
                raise ValueError(f"there are {len(hashes)} hashes for a lease of {len(blocks)} blocks")
            known = min(len(hashes), len(computed))
            # Each hash covers those before it, so comparing the last is enough.
            if known and int(hashes[known - 1]) != computed[known - 1]:
                raise ValueError("hashes must start at the prompt's first block, and agree with the lease's so far")
            further = check_chained_hashes(hashes[known:])
            for pool in self._cache.local_pools:
                advice = "publish it once that room has succeeded"
                pool.check_unclaimed(blocks[known : len(hashes)], writes=False, advice=advice)
                further = further[: _count_before_failure(blocks[known : len(hashes)], pool.receivers or {})]
            self._note_stream()
            self._cache.tiers.publish(self._holding, further)
            self._cache.changed(further)

    def grow(self, count: int = 1) -> bool:
        """Add `count` blocks to the lease and return True, or add none and return False if they do not fit now.

        It never waits, since two leases could then wait for each other.
        """
        self._host.driver.note_poll()
        with self._host.lock:
            self._check_usable()
            before = len(self._holding.blocks)
            if has_grown := self._cache.tiers.grow(self._holding, check_int(count, "count")):
                self._allocated_at = self._cache.note_owner(self._holding.blocks[before:])
            return has_grown

    def close(self) -> None:
        """Give the blocks back. Nothing else does.

        Blocks that an onboarding or a room on the cache's own node still uses go to nobody until that has finished.
        The cache cannot see rooms on other nodes, so first wait until those are releasable.
        """
        with self._host.lock:
            if self._holding.released:
                return
            self._cache.open_leases -= 1
            self._note_stream()
            for pool in self._cache.local_pools:
                if receivers := pool.receivers:
                    for block in self._holding.blocks:
                        receivers.pop(block, None)
            self._cache.tiers.release(self._holding)
            self._cache.changed(())

    def _note_stream(self) -> None:
        """Make tier copies wait for the caller's CUDA stream, whose kernels may still use the blocks."""
        for pool in self._cache.local_pools:
            if pool.memory is not None:
                pool.memory.note_stream()

    def _check_ready(self) -> None:
        if not self.ready():
            raise RuntimeError("the lease's blocks are still being onboarded: call wait() or ready() first")

    def _check_usable(self) -> None:
        if self._holding.released:
            raise RuntimeError("the lease is closed")
        self._cache.check_usable()
        self._check_ready()


def _count_before_failure(blocks: list[int], receivers: dict[int, PoolUser]) -> int:
    """Return how many leading blocks come before the first whose latest receiver has failed."""
    failed = (at for at, block in enumerate(blocks) if block in receivers and receivers[block].status is Status.FAILED)
    return next(failed, len(blocks))
