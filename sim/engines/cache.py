"""The prefix cache of a modelled engine. It calls the cache's directory without a node's lock or checks."""

from collections.abc import Mapping, Sequence

from ...events.tiers import Tier
from ...fsm.cache.tiers import PromptBlocks, Tiers
from .platform import Worker


class ModelledLease:
    """The device blocks of one sequence."""

    __slots__ = ("_holding", "_tiers", "blocks", "hits_by_tier")

    def __init__(self, tiers: Tiers, holding: PromptBlocks) -> None:
        self.blocks, self.hits_by_tier = holding.blocks, holding.hits
        self._tiers, self._holding = tiers, holding

    @property
    def hits(self) -> int:
        return sum(self.hits_by_tier.values())

    def ready(self) -> bool:
        return True

    def publish(self, hashes: Sequence[int]) -> None:
        self._tiers.publish(self._holding, hashes[len(self._holding.computed) :])

    def grow(self, count: int) -> bool:
        return self._tiers.grow(self._holding, count)

    def close(self) -> None:
        self._tiers.release(self._holding)


class ModelledCache:
    """A cache that copies nothing between tiers, as one that has only the device tier."""

    def __init__(self, blocks: Mapping[Tier, int]) -> None:
        self.tiers = Tiers(blocks)
        self.device = self.tiers.device

    def acquire(self, count: int, hashes: Sequence[int]) -> ModelledLease | None:
        acquired = self.tiers.acquire(count, hashes, False)
        return acquired and ModelledLease(self.tiers, acquired[0])

    def report_to(self, worker: Worker) -> None:
        for tier, stored, evicted in self.tiers.take_changes():
            worker.report_cache(stored=stored, evicted=evicted, tier=tier)

    def is_transferring(self) -> bool:
        return False
