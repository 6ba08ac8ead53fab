"""The direct path's cache with host and disk tiers."""

from collections import deque
from collections.abc import Iterator, Sequence

from ...fsm.cache.sizing import RankPool, Sizes
from ...fsm.cache.tiers import PromptBlocks, Transfer, blocks_per_offload
from ...runtime.cache.cache_worker import in_chunks
from ...runtime.cache.tiered_cache import TRANSFER_TIMEOUT_S
from ...transports.memory import SizeOnlyPool
from ..engines.cache import ModelledCache, ModelledLease
from ..scheduler import MIN_SLEEP_S
from ..tiers import copy_seconds
from .network import NeedsProtocolError, Network, Waiter


class _TieredLease(ModelledLease):
    """A lease that may wait for its onboarding, and whose changes may let an offload begin."""

    __slots__ = ("_cache", "is_ready")

    def __init__(self, cache: "DirectTieredCache", holding: PromptBlocks, is_ready: bool) -> None:
        super().__init__(cache.tiers, holding)
        self._cache, self.is_ready = cache, is_ready

    def ready(self) -> bool:
        return self.is_ready

    def publish(self, hashes: Sequence[int]) -> None:
        super().publish(hashes)
        self._cache.offload()

    def close(self) -> None:
        super().close()
        self._cache.offload()


class DirectTieredCache(ModelledCache):
    """Sends its transfers, one at a time, to a loop that stands for the cache's only rank."""

    def __init__(self, name: str, network: Network, pool: SizeOnlyPool, sizes: Sizes) -> None:
        super().__init__(sizes.plan([RankPool(pool.blocks, pool.block_bytes)]).blocks)
        self._name, self._network, self._block_bytes = name, network, pool.block_bytes
        self._offload_blocks = blocks_per_offload(pool.block_bytes)
        self._transfers: deque[tuple[Transfer, _TieredLease | None, float]] = deque()
        """Each transfer with the lease that it onboards, if any, and its deadline. The first is under way."""
        # As on a node, the rank's loop starts in the background, and so comes after every engine's.
        network.scheduler.at(network.scheduler.now, None, self._start_rank)

    def acquire(self, count: int, hashes: Sequence[int]) -> _TieredLease | None:
        if (acquired := self.tiers.acquire(count, hashes, True)) is None:
            return None
        holding, transfer = acquired
        lease = _TieredLease(self, holding, transfer is None)
        if transfer is not None:
            self._issue(transfer, lease)
        self.offload()
        return lease

    def is_transferring(self) -> bool:
        return bool(self._transfers)

    def offload(self) -> None:
        if transfer := self.tiers.next_offload(self._offload_blocks):
            self._issue(transfer, None)

    def _issue(self, transfer: Transfer, lease: _TieredLease | None) -> None:
        self._transfers.append((transfer, lease, self._network.clock() + TRANSFER_TIMEOUT_S))
        if len(self._transfers) == 1:
            self._network.send(self._on_run)

    def _on_run(self, _: None) -> None:
        self._rank.wake()

    def _start_rank(self, _: None) -> None:
        loop = self._copy()
        self._rank = Waiter(self._network.scheduler, lambda _: self._rank.wait(next(loop)))
        self._rank.wait(None)

    def _copy(self) -> Iterator[float | None]:
        """The rank's loop. It yields the seconds of each copy, and None to wait for the next transfer."""
        while True:
            for copy in in_chunks(self._transfers[0][0].copies, self._block_bytes):
                yield max(copy_seconds(copy, self._block_bytes, self._network.tier_bytes_per_s), MIN_SLEEP_S)
            self._network.send(self._on_ran)
            yield None

    def _on_ran(self, _: None) -> None:
        transfer, lease, deadline = self._transfers.popleft()
        if self._network.clock() >= deadline:
            raise NeedsProtocolError(f"a copy between the tiers of {self._name} would take over {TRANSFER_TIMEOUT_S} s")
        if self._transfers:
            self._network.send(self._on_run)
        self.tiers.settle(transfer, ())
        if lease is not None:
            lease.is_ready = True
        self.offload()
