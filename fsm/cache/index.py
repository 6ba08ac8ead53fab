"""An index of which workers have which blocks cached, built from the workers' own reports.

The index only guides routing, so it may lag behind the workers or forget blocks. Each pair of a worker and a tier is
given one bit, so that a set of such pairs is an int.
"""

from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import count

from msgspec import Struct

from ...events.tiers import TIERS, Tier

INDEX_BLOCKS = 1_000_000
"""The default limit of a coordinator's index."""

# A block is common if at least 4 of the latest 16 prompts had it.
_RECENT_PROMPTS, _COMMON_AMONG = 16, 4


class Match(Struct, frozen=True, gc=False):
    """How much of one prompt each worker has cached."""

    bits: Mapping[Tier, Mapping[str, int]]
    """For each tier and worker, the bit that stands for the pair."""
    depths: Sequence[tuple[int, int]]
    """Pairs of a bit set and a number of leading blocks that all in the set have, the largest number first."""
    common_blocks: int
    """How many of the cached leading blocks are common to many recent prompts, as a system prompt is."""
    holders: Collection[str]
    """The workers that have more of the prompt than the common blocks."""

    def blocks_on(self, worker: str, tier: Tier = "device") -> int:
        """Return how many of the prompt's leading blocks the worker has in that tier."""
        bit = self.bits[tier].get(worker, 0)
        for workers, blocks in self.depths:
            if workers & bit:
                return blocks
        return 0


NO_MATCH = Match({tier: {} for tier in TIERS}, (), 0, ())


class PrefixIndex:
    """Maps block hashes to the workers and tiers that have them.

    It holds up to `limit` entries, each of one block in one tier of one worker. Beyond that, it forgets the blocks that
    were least recently stored or matched.
    """

    def __init__(self, limit: int) -> None:
        self.size = 0
        """The number of entries."""
        self._limit = limit
        self._holders: OrderedDict[int, int] = OrderedDict()
        """For each block hash, the bit set of those that have the block. The least recently used comes first."""
        self._bits: dict[Tier, dict[str, int]] = {tier: {} for tier in TIERS}
        self._blocks: dict[int, set[int]] = {}
        """For each bit, its block hashes."""
        self._workers: dict[int, str] = {}
        """For each bit, its worker."""
        self._recent: deque[Sequence[int]] = deque(maxlen=_RECENT_PROMPTS)

    def store(self, worker: str, hashes: Sequence[int], tier: Tier = "device") -> None:
        """Record that the worker has these blocks in that tier."""
        bits = self._bits[tier]
        if worker not in bits:
            bit = bits[worker] = next(1 << place for place in count() if 1 << place not in self._workers)
            self._workers[bit], self._blocks[bit] = worker, set()
        bit, holders = bits[worker], self._holders
        blocks = self._blocks[bit]
        self.size -= len(blocks)
        blocks.update(hashes)
        self.size += len(blocks)
        # The last block goes first, here and in `match`, so that a prompt is forgotten from its end.
        for block in reversed(hashes):
            holders[block] = holders.pop(block, 0) | bit
        while self.size > self._limit:
            block, workers = holders.popitem(last=False)
            for holder in _each_bit(workers):
                self._blocks[holder].remove(block)
                self.size -= 1

    def evict(self, worker: str, hashes: Iterable[int], tier: Tier = "device") -> None:
        """Record that the worker no longer has these blocks in that tier."""
        if bit := self._bits[tier].get(worker):
            gone = self._blocks[bit].intersection(hashes)
            self._blocks[bit] -= gone
            self.size -= len(gone)
            for block in gone:
                if others := self._holders[block] ^ bit:
                    self._holders[block] = others
                else:
                    del self._holders[block]

    def update(self, worker: str, tier: Tier, stored: Sequence[int], evicted: Iterable[int]) -> None:
        """Apply a worker's report on one tier. A block that it lists as both is stored."""
        self.evict(worker, evicted, tier)
        self.store(worker, stored, tier)

    def forget(self, worker: str) -> None:
        """Remove everything about a worker, and free its bits."""
        for tier, bits in self._bits.items():
            if bit := bits.get(worker):
                self.evict(worker, self._blocks[bit], tier)
                del bits[worker], self._workers[bit], self._blocks[bit]

    def blocks_of(self, worker: str, tier: Tier = "device") -> frozenset[int]:
        return frozenset(self._blocks.get(self._bits[tier].get(worker, 0), ()))

    def match(self, hashes: Sequence[int]) -> Match:
        """Return how much of a prompt each worker has. The prompt counts as recent, and its blocks as just used."""
        holders = self._holders
        depths: list[tuple[int, int]] = []
        matching, depth = holders.get(hashes[0], 0) if hashes else 0, 0
        if not matching:
            self._recent.append(hashes)
            return NO_MATCH
        for block in hashes:
            matching_next = matching & holders.get(block, 0)
            if not matching_next:
                break
            if matching_next != matching:
                depths.append((matching, depth))
            matching, depth = matching_next, depth + 1
        depths.append((matching, depth))
        depths.reverse()
        for block in hashes[depth - 1 :: -1]:
            holders.move_to_end(block)
        common = bisect_left(range(depth), True, key=lambda position: self._is_rare(hashes[position], position))
        self._recent.append(hashes)
        beyond = next((workers for workers, blocks in reversed(depths) if blocks > common), 0)
        return Match(self._bits, depths, common, {self._workers[bit] for bit in _each_bit(beyond)})

    def _is_rare(self, block: int, position: int) -> bool:
        """Return whether too few recent prompts had this block at this position for it to be common."""
        return (
            len([None for other in self._recent if position < len(other) and other[position] == block]) < _COMMON_AMONG
        )


def _each_bit(bits: int) -> Iterator[int]:
    while bits:
        yield (lowest := bits & -bits)
        bits ^= lowest
