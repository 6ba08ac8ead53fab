"""Keeps computed blocks for later prompts that begin alike."""

from collections import OrderedDict
from collections.abc import Sequence

from msgspec import Struct

from .allocator import Allocator


class Lease(Struct, gc=False):
    """One prompt's blocks, in order."""

    blocks: list[int]
    hashes: Sequence[int]
    hits: int
    """How many leading blocks were already computed."""
    published: int


class PrefixCache:
    """Blocks are known by chained hashes: equal hashes mean equal tokens from the prompt's start.

    A cached block that no lease uses is evicted when room is needed, least recently used first.
    """

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._block_of: dict[int, int] = {}
        self._users: dict[int, int] = {}
        """For each cached block in use, the number of leases."""
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._hash_of: dict[int, int] = {}
        self._news: dict[int, bool] = {}
        """The hashes that came or went lately, and whether each is cached now."""

    @property
    def available(self) -> int:
        return self._allocator.available + len(self._idle)

    def acquire(self, count: int, hashes: Sequence[int], max_hits: int) -> Lease | None:
        """`count` blocks, or None if they do not fit now. `hashes` names the leading full ones."""
        hits: list[int] = []
        for block_hash in hashes[:max_hits]:
            block = self._block_of.get(block_hash)
            if block is None:
                break
            hits.append(block)
        idle, users = self._idle, self._users
        needed = count - len(hits)
        if needed > self.available - len([block for block in hits if block in idle]):
            return None
        for block in hits:
            idle.pop(block, None)
            users[block] = users.get(block, 0) + 1
        evicted = [idle.popitem(last=False)[0] for _ in range(needed - self._allocator.available)]
        for block in evicted:
            block_hash = self._hash_of.pop(block)
            del self._block_of[block_hash]
            self._news[block_hash] = False
        fresh = self._allocator.allocate(needed - len(evicted))
        assert fresh is not None
        return Lease(hits + fresh + evicted, hashes, len(hits), len(hits))

    def publish(self, lease: Lease, computed_blocks: int) -> None:
        """Lets other prompts use the lease's first `computed_blocks`."""
        start = lease.published
        for block, block_hash in zip(lease.blocks[start:computed_blocks], lease.hashes[start:], strict=False):
            if block_hash not in self._block_of:
                self._block_of[block_hash] = block
                self._hash_of[block] = block_hash
                self._users[block] = 1
                self._news[block_hash] = True
        lease.published = max(start, computed_blocks)

    def take_news(self) -> tuple[list[int], list[int]]:
        """The hashes that were stored, and those that were evicted, since the last call."""
        news, self._news = self._news.items(), {}
        return [block for block, cached in news if cached], [block for block, cached in news if not cached]

    def release(self, lease: Lease) -> None:
        users = self._users
        uncached: list[int] = []
        # Last block first, so that a chain is evicted from its tail and what is left of it stays usable.
        for block in reversed(lease.blocks):
            count = users.pop(block, 0)
            if count == 1:
                self._idle[block] = None
            elif count:
                users[block] = count - 1
            else:
                uncached.append(block)
        self._allocator.free(uncached)
        lease.blocks = []
