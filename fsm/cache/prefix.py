"""One tier of a prefix cache, which keeps computed blocks for later prompts that begin with the same tokens."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import filterfalse, takewhile


class PrefixCache:
    """Tracks which blocks of one tier are free, in use or cached.

    Blocks are identified by chained hashes, so equal hashes mean equal tokens from the start of the prompt. A cached
    block that nothing uses is idle. When blocks are needed, idle ones are evicted, least recently used first.

    Most blocks have one user and no hash. Those are taken and released in bulk, and have no entry of their own.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.block_of: dict[int, int] = {}
        """For each cached hash, its block."""
        self._hash_of: dict[int, int] = {}
        self._free = list(range(total - 1, -1, -1))
        self._in_use: set[int] = set()
        self._further_users: dict[int, int] = {}
        """For each block with several users, their number less one."""
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._changed: dict[int, None] | None = None
        """The hashes that were stored or evicted since `take_changes`. It is None until the first call of that."""

    @property
    def available(self) -> int:
        """The number of blocks that are free or idle."""
        return len(self._free) + len(self._idle)

    def available_beside(self, cached: Sequence[int]) -> int:
        """Return how many blocks would be available if these cached blocks were in use."""
        return self.available - sum(map(self._idle.__contains__, cached))

    def leading_blocks(self, hashes: Iterable[int]) -> list[int]:
        """Return the blocks of the longest cached prefix of `hashes`."""
        return [self.block_of[block_hash] for block_hash in takewhile(self.block_of.__contains__, hashes)]

    def users(self, block: int) -> int:
        """Return how many leases, transfers and rooms use that block."""
        return (block in self._in_use) + self._further_users.get(block, 0)

    def is_cached(self, block: int) -> bool:
        return block in self._hash_of

    def take(self, count: int) -> list[int]:
        """Return `count` blocks to write, which are in use until released. That many must be available."""
        free = self._free
        blocks = free[: -count - 1 : -1]
        del free[len(free) - len(blocks) :]
        if count > len(blocks):
            blocks += self._evict(count - len(blocks))
        self._in_use.update(blocks)
        return blocks

    def use(self, blocks: Iterable[int]) -> None:
        """Add a user to each block, which is in use or idle. That keeps the block from being evicted."""
        in_use, further = self._in_use, self._further_users
        for block in blocks:
            if block in in_use:
                further[block] = further.get(block, 0) + 1
            else:
                del self._idle[block]
                in_use.add(block)

    def publish(self, blocks: Iterable[int], hashes: Iterable[int]) -> None:
        """Cache blocks that are in use under these hashes. A hash that is already cached keeps its earlier block."""
        block_of, hash_of = self.block_of, self._hash_of
        stored: list[int] = []
        for block, block_hash in zip(blocks, hashes, strict=False):
            if block_hash not in block_of:
                block_of[block_hash], hash_of[block] = block, block_hash
                stored.append(block_hash)
        self._note_changes(stored)

    def forget(self, block: int) -> None:
        """Stop caching the contents of a block. The block must not be idle."""
        if (block_hash := self._hash_of.pop(block, None)) is not None:
            del self.block_of[block_hash]
            self._note_changes([block_hash])

    def release(self, blocks: Sequence[int]) -> None:
        """Remove a user from each block. A block with no user left becomes idle if it is cached, and free if not.

        The last block goes first, here and in `touch`, so that a prompt is evicted from its end and the rest stays
        usable.
        """
        if not self._in_use.issuperset(blocks):
            raise ValueError("a block that is not in use cannot be released")
        if self._further_users and not self._further_users.keys().isdisjoint(blocks):
            blocks = self._leave_shared(blocks)
        self._in_use.difference_update(blocks)
        if self._hash_of:
            idle, is_cached = self._idle, self._hash_of.__contains__
            for block in filter(is_cached, reversed(blocks)):
                idle[block] = None
            self._free += filterfalse(is_cached, blocks)
        else:
            self._free += blocks

    def touch(self, hashes: Sequence[int]) -> None:
        """Mark the idle blocks among these hashes as just used."""
        for block in map(self.block_of.get, reversed(hashes)):
            if block is not None and block in self._idle:
                self._idle.move_to_end(block)

    def take_changes(self) -> tuple[list[int], list[int]]:
        """Return the hashes that were stored, and those that were evicted, since the last call or the start."""
        changed, self._changed = self.block_of if self._changed is None else self._changed, {}
        is_cached = self.block_of.__contains__
        return list(filter(is_cached, changed)), list(filterfalse(is_cached, changed))

    def _evict(self, count: int) -> list[int]:
        """Stop caching the least recently used idle blocks, and return them."""
        pop_idle, block_of = self._idle.popitem, self.block_of
        blocks = [pop_idle(False)[0] for _ in range(count)]
        hashes = list(map(self._hash_of.pop, blocks))
        for block_hash in hashes:
            del block_of[block_hash]
        self._note_changes(hashes)
        return blocks

    def _leave_shared(self, blocks: Sequence[int]) -> list[int]:
        """Remove a user from those of the blocks that have several, and return the other blocks."""
        further = self._further_users
        unshared = list(filterfalse(further.__contains__, blocks))
        for block in further.keys() & blocks:
            if left := further.pop(block) - 1:
                further[block] = left
        return unshared

    def _note_changes(self, hashes: list[int]) -> None:
        """Note that hashes were stored or evicted. A second change cancels the first."""
        if (changed := self._changed) is not None:
            for block_hash in hashes:
                if block_hash in changed:
                    del changed[block_hash]
                else:
                    changed[block_hash] = None
