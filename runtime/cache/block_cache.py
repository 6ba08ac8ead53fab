"""The calls that an engine's scheduler makes on its prefix cache."""

from collections.abc import Iterable, Sequence
from functools import partial

from ...events.errors import KvratchetError
from ...events.event import Value
from ...events.tiers import Tier
from ...fsm.cache.tiers import Tiers, Transfer
from ..core import Host
from ..groups.leader import PendingCommand
from ..handles import MAX_BLOCK_HASHES, BlockQueue, Handle, Shortage, check_chained_hashes, check_hashes, check_int
from ..serving.worker import Worker
from .lease import CacheImpl, Lease, Onboarding


class CacheStats(Value):
    """A cache's figures at one moment."""

    size: dict[Tier, int]
    """The blocks that each tier can hold."""
    cached: dict[Tier, int]
    """The published blocks that each tier holds."""
    hits: dict[Tier, int]
    """The blocks that leases have got from each tier so far."""
    available: int
    """The device blocks that are free or could be evicted."""
    damaged: int
    """The disk blocks that failed their checksum or could not be read, so far."""
    transfers: int
    """The transfers between tiers that are under way."""
    failed_transfers: int
    """The transfers between tiers that have failed so far."""


class BlockCache(Handle[CacheImpl]):
    """A prefix cache with only the device tier. `TieredCache` adds the others."""

    def __init__(self, host: Host, device_blocks: int) -> None:
        self._host = host
        self._impl = impl = CacheImpl(host, Tiers({"device": device_blocks}), self._check_usable, self._changed)
        self._under_way: dict[PendingCommand, tuple[Transfer, Onboarding | None]] = {}
        """The transfers between tiers. An offload has no `Onboarding`."""
        self._failed_transfers = 0
        self._reported_to: Worker | None = None
        self._queue = BlockQueue[Lease](host, lambda: impl.tiers.device.available, Lease.close)
        host.driver.watch_blocks(self._describe_held)

    def lookup(self, hashes: Sequence[int]) -> list[Tier]:
        """Return, for each block of the longest cached prefix of `hashes`, the fastest tier that has it.

        A tier is `"device"`, `"host"` or `"disk"`. This changes nothing in the cache.

        Raises:
            WorkerError: The cache has ended.
            RuntimeError: The cache is not yet ready.
        """
        checked = check_hashes(hashes, "hashes", MAX_BLOCK_HASHES)
        self._host.driver.note_poll()
        with self._host.lock:
            self._check_usable()
            return self._impl.tiers.lookup(checked, self._can_transfer())

    def acquire(self, count: int, hashes: Sequence[int] = (), *, timeout: float | None = 0) -> Lease | None:
        """Lease device blocks for a prompt, and begin to copy its longest cached prefix into them.

        Args:
            count: The number of blocks.
            hashes: The chained hashes of the prompt's leading blocks, up to 500,000. They may come from
                `block_hashes` or from your engine. To make sure that the prompt's last token is computed, leave its
                block out.
            timeout: The seconds to wait for free blocks, or None for no limit.

        Returns:
            The lease, or None if its blocks did not fit in time.

        Raises:
            ValueError: The device tier has fewer than `count` blocks in all, there are more hashes than blocks, or a
                hash is repeated.
            WorkerError: The cache has ended.
            RuntimeError: The cache is not yet ready.
        """
        return self._queue.take(partial(self._take, *_check_request(count, hashes)), timeout)

    async def acquire_async(self, count: int, hashes: Sequence[int] = (), *, timeout: float | None = 0) -> Lease | None:
        """The awaitable twin of `acquire`. If it is cancelled, it takes no blocks."""
        return await self._queue.take_async(partial(self._take, *_check_request(count, hashes)), timeout)

    def clear(self) -> None:
        """Empty every tier. Call it when the model's weights change, since cached KV is then wrong.

        Open leases keep their blocks and their hits, but nothing that they publish is cached any more. The call does
        not wait, and the next `report_to` tells the coordinator.

        Raises:
            WorkerError: The cache has ended.
            RuntimeError: The cache is not yet ready.
        """
        with self._host.lock:
            self._check_usable()
            self._impl.tiers.clear()
            self._changed()

    def report_to(self, worker: Worker) -> None:
        """Tell the coordinator, through `worker`, what has entered and left each tier. Call it on each engine step.

        The first call with a worker reports all that the tiers hold.
        """
        if not isinstance(worker, Worker):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"worker must be a Worker, not {worker!r}")
        with self._host.lock:
            changes = list(self._impl.tiers.take_changes(anew=worker is not self._reported_to))
            self._reported_to = worker
        for tier, stored, evicted in changes:
            worker.report_cache(stored=stored, evicted=evicted, tier=tier)

    def stats(self) -> CacheStats:
        """Return the cache's sizes and counts."""
        self._host.driver.note_poll()
        with self._host.lock:
            tiers = self._impl.tiers
            return CacheStats(
                size={tier: cache.total for tier, cache in tiers.caches.items()},
                cached={tier: len(cache.block_of) for tier, cache in tiers.caches.items()},
                hits={tier: tiers.hits[tier] for tier in tiers.caches},
                available=tiers.device.available,
                damaged=tiers.damaged,
                transfers=len(self._under_way),
                failed_transfers=self._failed_transfers,
            )

    def _take(self, count: int, hashes: Sequence[int]) -> Lease | Shortage:
        self._check_usable()
        tiers = self._impl.tiers
        if count > tiers.device.total:
            raise ValueError(f"{count} blocks can never be had from a device tier of {tiers.device.total}")
        acquired = tiers.acquire(count, hashes, self._can_transfer())
        if acquired is None:
            shared = len(tiers.device.leading_blocks(hashes))
            missing = hashes[shared] if shared < len(hashes) else None
            return Shortage(count - shared, hashes[shared - 1] if shared else 0, missing)
        holding, transfer = acquired
        lease = Lease(self._impl, holding, onboarding := Onboarding(transfer is not None))
        if transfer is not None:
            self._issue(transfer, onboarding)
        self._changed()
        return lease

    def _describe_held(self) -> str | None:
        if not (count := self._impl.open_leases):
            return None
        try:
            self._check_usable()
        except (RuntimeError, KvratchetError):  # A cache that has ended has no blocks to give back.
            return None
        return f"leases of a cache were never closed ({count} of them)"

    def _check_usable(self) -> None:
        self._host.check_open()

    def _changed(self, cached: Iterable[int] = ()) -> None:
        """Serve the callers that wait. `cached` are the hashes that have just entered the device tier."""
        self._queue.serve(cached)
        self._host.waits.wake(self)

    def _can_transfer(self) -> bool:
        return False

    def _issue(self, transfer: Transfer, onboarding: Onboarding | None) -> None:
        """Start a transfer between tiers. It is called only if `_can_transfer` is true."""
        raise NotImplementedError


def _check_request(count: int, hashes: Sequence[int]) -> tuple[int, tuple[int, ...]]:
    count, checked = check_int(count, "count"), check_chained_hashes(hashes)
    if len(checked) > count:
        raise ValueError(f"there are {len(checked)} hashes for {count} blocks")
    return count, checked
