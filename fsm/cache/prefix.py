"""One tier of a prefix cache, which keeps computed blocks for later prompts that begin with the same tokens."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from .allocator import Allocator


class PrefixCache:
    """Tracks which blocks of one tier are free, in use or cached.

    Blocks are identified by chained hashes, so equal hashes mean equal tokens from the start of the prompt. A cached
    block that nothing uses is idle. When blocks are needed, idle ones are evicted, least recently used first.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.block_of: dict[int, int] = {}
        """For each cached hash, its block."""
        self._hash_of: dict[int, int] = {}
        self._allocator = Allocator(total)
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._changed: dict[int, None] = {}
        """The hashes that were stored or evicted since `take_changes`. A second change cancels the first."""

    @property
    def available(self) -> int:
        """The number of blocks that are free or idle."""
        return self._allocator.available + len(self._idle)

    def available_beside(self, cached: Sequence[int]) -> int:
        """Return how many blocks would be available if these cached blocks were in use."""
        return self.available - len(self._idle.keys() & cached)

    def leading_blocks(self, hashes: Iterable[int]) -> list[int]:
        """Return the blocks of the longest cached prefix of `hashes`."""
        return [self.block_of[block_hash] for block_hash in takewhile(self.block_of.__contains__, hashes)]

    def users(self, block: int) -> int:
        """Return how many leases, transfers and rooms use that block."""
        return self._users.get(block, 0)

    def is_cached(self, block: int) -> bool:
        return block in self._hash_of

    def take(self, count: int) -> list[int]:
        """Return `count` blocks to write, which are in use until released. That many must be available."""
        evicted = [self._idle.popitem(last=False)[0] for _ in range(count - self._allocator.available)]
        for block in evicted:
            self.forget(block)
        blocks = (self._allocator.allocate(count - len(evicted)) or []) + evicted
        self._users.update(dict.fromkeys(blocks, 1))
        return blocks

    def use(self, blocks: Iterable[int]) -> None:
        """Add a user to each block, which keeps the block from being evicted."""
        for block in blocks:
            self._idle.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1

    def publish(self, blocks: Iterable[int], hashes: Iterable[int]) -> None:
        """Cache blocks that are in use under these hashes. A hash that is already cached keeps its earlier block."""
        for block, block_hash in zip(blocks, hashes, strict=False):
            if block_hash not in self.block_of:
                self.block_of[block_hash], self._hash_of[block] = block, block_hash
                self._note_change(block_hash)

    def forget(self, block: int) -> None:
        """Stop caching the contents of a block. The block must not be idle."""
        if (block_hash := self._hash_of.pop(block, None)) is not None:
            del self.block_of[block_hash]
            self._note_change(block_hash)

    def release(self, blocks: Sequence[int]) -> None:
        """Remove a user from each block. A block with no user left becomes idle if it is cached, and free if not.

        The last block goes first, here and in `touch`, so that a prompt is evicted from its end and the rest stays
        usable.
        """
        users, uncached = self._users, list[int]()
        for block in reversed(blocks):
            if (count := users.pop(block)) > 1:
                users[block] = count - 1
            elif block in self._hash_of:
                self._idle[block] = None
            else:
                uncached.append(block)
        self._allocator.free(uncached)

    def touch(self, hashes: Sequence[int]) -> None:
        """Mark the idle blocks among these hashes as just used."""
        for block in map(self.block_of.get, reversed(hashes)):
            if block is not None and block in self._idle:
                self._idle.move_to_end(block)

    def take_changes(self) -> tuple[list[int], list[int]]:
        """Return the hashes that were stored, and those that were evicted, since the last call."""
        changed, self._changed = self._changed, {}
        return [h for h in changed if h in self.block_of], [h for h in changed if h not in self.block_of]

    def _note_change(self, block_hash: int) -> None:
        if block_hash in self._changed:
            del self._changed[block_hash]
        else:
            self._changed[block_hash] = None
