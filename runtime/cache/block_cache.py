"""What an engine's scheduler asks of its prefix cache. On its own, this is a cache with only the device tier."""

# pyright: reportPrivateUsage=false

from collections.abc import Iterable, Sequence
from functools import partial

from ...events.event import Value
from ...events.tiers import Tier
from ...fsm.cache.tiers import Holding, Tiers, Transfer
from ..core.host import Host
from ..groups.leader import PendingCommand
from ..handles.block_queue import BlockQueue, Shortage
from ..handles.validation import MAX_BLOCK_HASHES, check_chained_hashes, check_hashes, check_int
from ..rooms.allocation import History
from ..rooms.pool import Pool
from ..serving.cache_reports import MAX_REPORTED_BLOCKS
from ..serving.worker import Worker
from .lease import Lease


class CacheStats(Value):
    """In blocks, by tier."""

    size: dict[Tier, int]
    cached: dict[Tier, int]
    hits: dict[Tier, int]
    available: int
    """Device blocks that are free or could be evicted."""
    damaged: int
    transfers: int
    """Under way."""
    failed_transfers: int


class BlockCache:
    def __init__(self, host: Host, device_blocks: int) -> None:
        self._host = host
        self._tiers = Tiers({"device": device_blocks})
        self._under_way: dict[PendingCommand, tuple[Transfer, Lease | None]] = {}
        self._failed_transfers = 0
        self._reported_to: Worker | None = None
        self._queue = BlockQueue[Lease](host, lambda: self._available, Lease.close)
        self._local_pools: list[Pool] = []
        """The pools of its ranks that are on the leader's own node."""
        self._history = History("the cache")

    def lookup(self, hashes: Sequence[int]) -> list[Tier]:
        """For each block of the longest cached prefix, the fastest tier that has it. It changes nothing."""
        checked = check_hashes(hashes, "hashes", MAX_BLOCK_HASHES)
        self._host.driver.note_poll()
        with self._host.lock:
            self._check_usable()
            return self._tiers.lookup(checked, self._can_transfer())

    def acquire(self, count: int, hashes: Sequence[int] = (), *, timeout: float | None = 0) -> Lease | None:
        """`count` device blocks that begin with as much of `hashes` as is cached. None if they do not fit in time."""
        self._host.driver.note_poll()
        return self._queue.wait(partial(self._take, *_request(count, hashes)), timeout)

    async def acquire_async(self, count: int, hashes: Sequence[int] = (), *, timeout: float | None = 0) -> Lease | None:
        return await self._queue.wait_async(partial(self._take, *_request(count, hashes)), timeout)

    def report_to(self, worker: Worker) -> None:
        """Tells routing what has entered and left each tier since the last call."""
        if not isinstance(worker, Worker):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError(f"worker must be a Worker, not {worker!r}")
        news: list[tuple[Tier, list[int], list[int]]] = []
        with self._host.lock:
            for tier, cache in self._tiers.caches.items():
                stored, evicted = cache.take_news()
                news.append((tier, stored if worker is self._reported_to else list(cache.block_of), evicted))
            self._reported_to = worker
        for tier, stored, evicted in news:
            for start in range(0, max(len(stored), len(evicted)), MAX_REPORTED_BLOCKS):
                some = slice(start, start + MAX_REPORTED_BLOCKS)
                worker.report_cache(stored=stored[some], evicted=evicted[some], tier=tier)

    def stats(self) -> CacheStats:
        self._host.driver.note_poll()
        with self._host.lock:
            tiers = self._tiers
            return CacheStats(
                size={tier: cache.total for tier, cache in tiers.caches.items()},
                cached={tier: len(cache.block_of) for tier, cache in tiers.caches.items()},
                hits={tier: tiers.hits[tier] for tier in tiers.caches},
                available=tiers.device.available,
                damaged=tiers.damaged,
                transfers=len(self._under_way),
                failed_transfers=self._failed_transfers,
            )

    @property
    def _available(self) -> int:
        return self._tiers.device.available

    def _take(self, count: int, hashes: Sequence[int]) -> Lease | Shortage:
        self._check_usable()
        if count > self._tiers.device.total:
            raise ValueError(f"{count} blocks can never be had from a device tier of {self._tiers.device.total}")
        acquired = self._tiers.acquire(count, hashes, self._can_transfer())
        if acquired is None:
            shared = len(self._tiers.device.leading_blocks(hashes))
            missing = hashes[shared] if shared < len(hashes) else None
            return Shortage(count - shared, hashes[shared - 1] if shared else 0, missing)
        holding, onboarding = acquired
        lease = Lease(self, holding, self._note_owner(holding.blocks[holding.hits["device"] :]))
        if onboarding is not None:
            self._onboard(onboarding, lease)
        self._changed()
        return lease

    def _note_owner(self, blocks: list[int]) -> int:
        """Only rooms on this node's pools consult the history."""
        return self._history.note(blocks) if self._local_pools else 0

    def _release(self, holding: Holding) -> None:
        for pool in self._local_pools:
            if receivers := pool._receivers:
                for block in holding.blocks:
                    receivers.pop(block, None)
        self._tiers.release(holding)
        self._changed()

    def _check_usable(self) -> None:
        self._host.check_open()

    def _changed(self, cached: Iterable[int] = ()) -> None:
        """`cached` are the hashes that have just entered the device tier."""
        self._queue.serve(cached)
        self._host.waits.wake(self)

    def _can_transfer(self) -> bool:
        return False

    def _onboard(self, transfer: Transfer, lease: Lease) -> None:
        raise NotImplementedError


def _request(count: int, hashes: Sequence[int]) -> tuple[int, tuple[int, ...]]:
    count, checked = check_int(count, "count"), check_chained_hashes(hashes)
    if len(checked) > count:
        raise ValueError(f"there are {len(checked)} hashes for {count} blocks")
    return count, checked
