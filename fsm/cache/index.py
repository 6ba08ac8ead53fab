"""Which workers have which blocks cached, by their own reports. It only guides routing, so it may lag or forget."""

from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import count

from msgspec import Struct

from ...events.tiers import TIERS, Tier

_RECENT_PROMPTS, _COMMON_AMONG = 16, 4


class Match(Struct, frozen=True, gc=False):
    """Who has how much of one prompt."""

    bits: Mapping[Tier, Mapping[str, int]]
    depths: Sequence[tuple[int, int]]
    """Sets of workers' tiers, as bits, and how many leading blocks each of them has; the deepest first."""
    common_blocks: int
    """The leading ones that a quarter of the latest prompts had too."""
    holders: Collection[str]
    """The workers that have more than those."""

    def blocks_on(self, worker: str, tier: Tier = "device") -> int:
        bit = self.bits[tier].get(worker, 0)
        for workers, blocks in self.depths:
            if workers & bit:
                return blocks
        return 0


NO_MATCH = Match({tier: {} for tier in TIERS}, (), 0, ())


class PrefixIndex:
    """Holds up to `limit` pairs of a worker's tier and a block, and forgets those that were longest not asked for."""

    def __init__(self, limit: int) -> None:
        self.size = 0
        self._limit = limit
        self._holders: OrderedDict[int, int] = OrderedDict()
        """By block hash, a bit for each worker and tier that has it."""
        self._bits: dict[Tier, dict[str, int]] = {tier: {} for tier in TIERS}
        self._blocks: dict[int, set[int]] = {}
        """By bit."""
        self._workers: dict[int, str] = {}
        self._recent: deque[Sequence[int]] = deque(maxlen=_RECENT_PROMPTS)

    def store(self, worker: str, hashes: Sequence[int], tier: Tier = "device") -> None:
        bits = self._bits[tier]
        if worker not in bits:
            bit = bits[worker] = next(1 << place for place in count() if 1 << place not in self._workers)
            self._workers[bit], self._blocks[bit] = worker, set()
        bit, holders = bits[worker], self._holders
        blocks = self._blocks[bit]
        self.size -= len(blocks)
        blocks.update(hashes)
        self.size += len(blocks)
        # Last block first, here and in `match`, so that a chain is forgotten from its tail.
        for block in reversed(hashes):
            holders[block] = holders.pop(block, 0) | bit
        while self.size > self._limit:
            block, workers = holders.popitem(last=False)
            for holder in _each_bit(workers):
                self._blocks[holder].remove(block)
                self.size -= 1

    def evict(self, worker: str, hashes: Iterable[int], tier: Tier = "device") -> None:
        if bit := self._bits[tier].get(worker):
            gone = self._blocks[bit].intersection(hashes)
            self._blocks[bit] -= gone
            self.size -= len(gone)
            for block in gone:
                if others := self._holders[block] ^ bit:
                    self._holders[block] = others
                else:
                    del self._holders[block]

    def forget(self, worker: str) -> None:
        for tier, bits in self._bits.items():
            if bit := bits.get(worker):
                self.evict(worker, self._blocks[bit], tier)
                del bits[worker], self._workers[bit], self._blocks[bit]

    def blocks_of(self, worker: str, tier: Tier = "device") -> frozenset[int]:
        return frozenset(self._blocks.get(self._bits[tier].get(worker, 0), ()))

    def match(self, hashes: Sequence[int]) -> Match:
        holders, depths = self._holders, list[tuple[int, int]]()
        still, depth = holders.get(hashes[0], 0) if hashes else 0, 0
        if not still:
            self._recent.append(hashes)
            return NO_MATCH
        for block in hashes:
            further = still & holders.get(block, 0)
            if not further:
                break
            if further != still:
                depths.append((still, depth))
            still, depth = further, depth + 1
        depths.append((still, depth))
        depths.reverse()
        for block in hashes[depth - 1 :: -1]:
            holders.move_to_end(block)
        common = bisect_left(range(depth), True, key=lambda at: self._is_rare(hashes[at], at))
        self._recent.append(hashes)
        beyond = next((workers for workers, blocks in reversed(depths) if blocks > common), 0)
        return Match(self._bits, depths, common, {self._workers[bit] for bit in _each_bit(beyond)})

    def _is_rare(self, block: int, at: int) -> bool:
        return len([None for other in self._recent if at < len(other) and other[at] == block]) < _COMMON_AMONG


def _each_bit(bits: int) -> Iterator[int]:
    while bits:
        yield (lowest := bits & -bits)
        bits ^= lowest
