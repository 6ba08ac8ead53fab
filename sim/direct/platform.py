"""Runs a modelled engine on the direct path."""

from ...fsm.cache.allocator import Allocator
from ...fsm.cache.sizing import Sizes
from ...fsm.serving.worker_protocol import Endpoint, Role, RoomSource
from ...transports.memory import SizeOnlyPool
from ..engines.platform import Loop
from .coordinator import DirectCoordinator
from .network import Network
from .tiers import DirectTieredCache
from .workers import DirectWorker


class DirectPlatform:
    """The `Platform` of the engine of the worker with this name."""

    def __init__(self, name: str, network: Network, coordinator: DirectCoordinator, stall_s: float) -> None:
        self.clock = network.clock
        self._name, self._network, self._coordinator, self._stall_s = name, network, coordinator, stall_s

    def stopped_s(self) -> float:
        return 0.0

    def register(self, name: str, pool: SizeOnlyPool) -> SizeOnlyPool:
        return pool

    def worker(self, role: Role, block_tokens: int, can_prefill: bool) -> DirectWorker:
        name = self._name
        endpoint = Endpoint(
            name, role, name, RoomSource(name), host=name, block_tokens=block_tokens, can_prefill=can_prefill
        )
        self._worker = DirectWorker(endpoint, self._network, self._coordinator, self._stall_s)
        return self._worker

    def start(self, loop: Loop) -> None:
        self._worker.start(loop)

    def allocator(self, pool: SizeOnlyPool) -> Allocator:
        return Allocator(pool.blocks)

    def tiered_cache(self, pool: SizeOnlyPool, sizes: Sizes) -> DirectTieredCache:
        return DirectTieredCache(self._name, self._network, pool, sizes)

    def reuse_check(self, pool: SizeOnlyPool) -> None:
        """Return None, because rooms here hold no blocks."""
