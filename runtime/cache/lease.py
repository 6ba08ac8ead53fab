"""One prompt's blocks, as an engine holds them."""

# pyright: reportPrivateUsage=false

from collections.abc import Sequence, Sized
from typing import TYPE_CHECKING

from ...events.tiers import Tier
from ...fsm.cache.tiers import Holding
from ...fsm.room.status import Status
from ..groups.leader import WorkerError
from ..handles.closing import Closable
from ..handles.validation import check_chained_hashes, check_int
from ..rooms.allocation import Allocation
from ..rooms.room import Room

if TYPE_CHECKING:
    from .block_cache import BlockCache


class Lease(Closable):
    """Made by `acquire`. Until it is closed, its blocks are neither evicted nor given to another to write."""

    def __init__(self, cache: "BlockCache", holding: Holding, allocated_at: int) -> None:
        self._cache = cache
        self._host = cache._host
        self._holding = holding
        self._allocated_at = allocated_at
        self._onboarding = False
        self._error: WorkerError | None = None

    @property
    def blocks(self) -> list[int]:
        """Device blocks, the same on every rank."""
        if not self._cache._local_pools:
            return list(self._holding.blocks)
        return Allocation.of(self._holding.blocks, self._cache._history, self._allocated_at)

    @property
    def hits(self) -> int:
        """How many leading blocks came from the cache. They must not be written."""
        return sum(self.hits_by_tier.values())

    @property
    def hits_by_tier(self) -> dict[Tier, int]:
        self._check_ready()
        return dict(self._holding.hits)

    def ready(self) -> bool:
        """Whether onboarding has ended. Raises `WorkerError` if a rank may still be writing to the blocks."""
        self._host.driver.note_poll()
        with self._host.lock:
            if self._error is not None:
                raise self._error.with_traceback(None)
            return not self._onboarding

    def wait(self, timeout: float | None = None) -> int:
        """Until it is ready, and returns `hits`. Raises as `ready` does, or `TimeoutError`, which changes nothing."""
        return self._outcome(self._host.waits.until(self, self._is_decided, timeout), timeout)

    async def wait_async(self, timeout: float | None = None) -> int:
        return self._outcome(await self._host.waits.until_async(self, self._is_decided, timeout), timeout)

    def publish(self, hashes: Sequence[int]) -> None:
        """Says that, on every rank, its leading blocks now hold what `hashes` stand for, and will not change.

        A block whose receiver has failed is not published, and neither are those after it.
        """
        if not isinstance(hashes, Sized):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"hashes is a sequence of whole numbers, not {type(hashes).__name__}")
        with self._host.lock:
            self._check_usable()
            blocks, computed = self._holding.blocks, self._holding.computed
            if len(hashes) > len(blocks):
                raise ValueError(f"there are {len(hashes)} hashes for a lease of {len(blocks)} blocks")
            known = min(len(hashes), len(computed))
            if known and int(hashes[known - 1]) != computed[known - 1]:  # they are chained, so one vouches for all
                raise ValueError("hashes must start at the prompt's first block, and agree with the lease's so far")
            further = check_chained_hashes(hashes[known:])
            for pool in self._cache._local_pools:
                advice = "publish it once that room has succeeded"
                pool._check_unclaimed(blocks[known : len(hashes)], writes=False, advice=advice)
                further = further[: _count_before_failure(blocks[known : len(hashes)], pool._receivers or {})]
            self._note_stream()
            self._cache._tiers.publish(self._holding, further)
            self._cache._changed(further)

    def grow(self, count: int = 1) -> bool:
        """Adds that many blocks, or none if they do not fit now."""
        self._host.driver.note_poll()
        with self._host.lock:
            self._check_usable()
            before = len(self._holding.blocks)
            if has_grown := self._cache._tiers.grow(self._holding, check_int(count, "count")):
                self._allocated_at = self._cache._note_owner(self._holding.blocks[before:])
            return has_grown

    def close(self) -> None:
        """Safe in the middle of onboarding, or of a room on this node. Another node's must be releasable first."""
        with self._host.lock:
            if not self._holding.released:
                self._note_stream()
                self._cache._release(self._holding)

    def _note_stream(self) -> None:
        """Kernels on the caller's stream may still use the blocks, so tier copies must wait for that stream."""
        for pool in self._cache._local_pools:
            if pool._memory is not None:
                pool._memory.note_stream()

    def _end_onboarding(self, error: WorkerError | None) -> None:
        if self._onboarding:
            self._onboarding, self._error = False, error
            self._host.waits.wake(self)

    def _is_decided(self) -> bool:
        return not self._onboarding

    def _outcome(self, in_time: bool, timeout: float | None) -> int:
        if not in_time:
            self._host.check_open()
            raise TimeoutError(f"after {timeout} s, the lease's blocks are still being onboarded")
        return self.hits

    def _check_ready(self) -> None:
        if not self.ready():
            raise RuntimeError("the lease's blocks are still being onboarded: call wait() or ready() first")

    def _check_usable(self) -> None:
        if self._holding.released:
            raise RuntimeError("the lease is closed")
        self._cache._check_usable()
        self._check_ready()


def _count_before_failure(blocks: list[int], receivers: dict[int, Room]) -> int:
    failed = (at for at, block in enumerate(blocks) if block in receivers and receivers[block]._status is Status.FAILED)
    return next(failed, len(blocks))
