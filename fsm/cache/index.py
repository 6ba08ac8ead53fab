"""An index of which workers have which blocks cached, built from the workers' own reports and from routing.

The index only guides routing, so it may lag behind the workers or forget blocks. Each pair of a worker and a tier is
given one bit, so that a set of such pairs is an int.
"""

from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import count, islice

from msgspec import Struct

from ...events.tiers import TIERS, Tier

INDEX_BLOCKS = 1_000_000
"""The default limit of a coordinator's index."""

# A block is common if at least 4 of the latest 16 other prompts had it.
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
    expected: Mapping[str, int] = {}
    """For the workers that are computing a prompt which begins like this one, how many blocks the two share."""

    def blocks_on(self, worker: str, tier: Tier = "device") -> int:
        """Return how many of the prompt's leading blocks the worker has in that tier."""
        bit, expected = self.bits[tier].get(worker, 0), self.expected.get(worker, 0) if tier == "device" else 0
        for workers, blocks in self.depths:
            if workers & bit:
                return max(blocks, expected)
        return expected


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
        self._recent: deque[tuple[Sequence[int], int]] = deque(maxlen=_RECENT_PROMPTS)
        """The hashes and the length of the latest prompts."""
        self._estimates: dict[str, tuple[int, OrderedDict[int, None]]] = {}
        """For each worker whose cache is estimated, its size and its blocks, with the least recently routed first."""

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

    def estimate(self, worker: str, blocks: int) -> None:
        """From now on, take a worker to keep that many blocks of the latest prompts that were routed to it."""
        self._estimates[worker] = min(blocks, self._limit), OrderedDict()

    def note_routed(self, worker: str, hashes: Sequence[int]) -> None:
        """Note that a worker has been given a prompt. It changes nothing unless the worker's cache is estimated."""
        if worker not in self._estimates:
            return
        size, blocks = self._estimates[worker]
        for block in reversed(hashes):
            blocks[block] = None
            blocks.move_to_end(block)
        self.store(worker, hashes)
        self.evict(worker, [blocks.popitem(last=False)[0] for _ in range(len(blocks) - size)])

    def forget(self, worker: str) -> None:
        """Remove everything about a worker, and free its bits."""
        self._estimates.pop(worker, None)
        for tier, bits in self._bits.items():
            if bit := bits.get(worker):
                self.evict(worker, self._blocks[bit], tier)
                del bits[worker], self._workers[bit], self._blocks[bit]

    def blocks_of(self, worker: str, tier: Tier = "device") -> frozenset[int]:
        return frozenset(self._blocks.get(self._bits[tier].get(worker, 0), ()))

    def match(
        self, hashes: Sequence[int], tokens: int = 0, computing: Iterable[tuple[str, Sequence[int]]] = ()
    ) -> Match:
        """Return how much of a prompt each worker has. The prompt counts as recent, and its blocks as just used.

        Args:
            tokens: The prompt's length.
            computing: The prompts that workers are computing and may not have reported yet, each with its worker, the
                latest first. Only the first few are looked at.
        """
        depths, expected = self._depths(hashes), dict[str, int]()
        for worker, other in islice(computing, _RECENT_PROMPTS):
            if (shared := _shared_blocks(hashes, other)) > expected.get(worker, 0):
                expected[worker] = shared
        self._drop_earlier_turn(hashes, tokens)
        depth = max([depths[0][1] if depths else 0, *expected.values()])
        common = bisect_left(range(depth), True, key=lambda position: self._is_rare(hashes[position], position))
        self._recent.append((hashes, tokens))
        if not depth:
            return NO_MATCH
        beyond = next((workers for workers, blocks in reversed(depths) if blocks > common), 0)
        holders = {self._workers[bit] for bit in _each_bit(beyond)}
        holders.update(worker for worker, blocks in expected.items() if blocks > common)
        return Match(self._bits, depths, common, holders, expected)

    def _depths(self, hashes: Sequence[int]) -> list[tuple[int, int]]:
        """Return a prompt's `Match.depths`, and mark the blocks that were found as just used."""
        holders = self._holders
        depths: list[tuple[int, int]] = []
        matching, depth = holders.get(hashes[0], 0) if hashes else 0, 0
        if not matching:
            return depths
        for block in hashes:
            matching_next = matching & holders.get(block, 0)
            if not matching_next:
                break
            if matching_next != matching:
                depths.append((matching, depth))
            matching, depth = matching_next, depth + 1
        depths.append((matching, depth))
        for block in hashes[depth - 1 :: -1]:
            holders.move_to_end(block)
        return depths[::-1]

    def _drop_earlier_turn(self, hashes: Sequence[int], tokens: int) -> None:
        """Forget the latest recent prompt that this one repeats or extends.

        So neither the samples of one prompt nor the turns of one conversation make its blocks common.
        """
        for age, (other, other_tokens) in enumerate(reversed(self._recent), 1):
            is_candidate = len(other) < len(hashes) or (len(other), other_tokens) == (len(hashes), tokens)
            if other and is_candidate and other[-1] == hashes[len(other) - 1]:
                del self._recent[-age]
                return

    def _is_rare(self, block: int, position: int) -> bool:
        """Return whether too few recent prompts had this block at this position for it to be common."""
        having = [None for other, _ in self._recent if position < len(other) and other[position] == block]
        return len(having) < _COMMON_AMONG


def _shared_blocks(one: Sequence[int], other: Sequence[int]) -> int:
    """Return how many leading blocks two prompts share. Hashes are chained, so they never agree after a difference."""
    if not (one and other and one[0] == other[0]):
        return 0
    return bisect_left(range(min(len(one), len(other))), True, key=lambda position: one[position] != other[position])


def _each_bit(bits: int) -> Iterator[int]:
    while bits:
        yield (lowest := bits & -bits)
        bits ^= lowest
