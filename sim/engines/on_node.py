"""Runs a modelled engine on a simulated node, with the same worker, rooms and cache that users embed."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import asdict

from ...fsm.cache.prefix import PrefixCache
from ...fsm.cache.sizing import Sizes
from ...fsm.serving.worker_protocol import Role
from ...runtime import BlockAllocator, CacheWorker, Node, Pool, TieredCache, Worker
from ...runtime.handles import impl_of
from ...transports.memory import SizeOnlyPool
from ..driver import driver_of

_CACHE_START_S = 1e9
"""The timeout for starting a tiered cache. It outlasts any fault."""


class _EngineCache(TieredCache):
    """A `TieredCache` that also answers what an engine's scheduler asks between steps."""

    @property
    def device(self) -> PrefixCache:
        return self._impl.tiers.device

    def is_transferring(self) -> bool:
        return bool(self._under_way)


class OnNode:
    """The `Platform` of an engine whose worker is on `node`, and whose coordinator is at that address."""

    def __init__(self, node: Node, coordinator: str) -> None:
        self.clock = driver_of(node).working_time
        self._node, self._coordinator = node, coordinator

    def stopped_s(self) -> float:
        return driver_of(self._node).stopped_s

    def register(self, name: str, pool: SizeOnlyPool) -> Pool:
        return self._node.register(name, pool)

    def worker(self, role: Role, block_tokens: int, can_prefill: bool) -> Worker:
        return Worker(
            self._node, role, coordinator=self._coordinator, block_tokens=block_tokens, can_prefill=can_prefill
        )

    def allocator(self, pool: Pool) -> BlockAllocator:
        return BlockAllocator(pool)

    def tiered_cache(self, pool: Pool, sizes: Sizes) -> _EngineCache:
        cache = _EngineCache(self._node, **asdict(sizes), timeout=_CACHE_START_S)
        CacheWorker(self._node, pool, leader=self._node.address, timeout=_CACHE_START_S)
        cache.wait()
        return cache

    def reuse_check(self, pool: Pool) -> Callable[[list[int]], None]:
        return partial(driver_of(self._node).env.checker.check_freed, impl_of(pool))
