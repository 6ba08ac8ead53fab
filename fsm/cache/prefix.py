"""One tier of a prefix cache, which keeps computed blocks for later prompts that begin with the same tokens."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import filterfalse


class PrefixCache:
    """Tracks which blocks of one tier are free, in use or cached.

    Blocks are identified by chained hashes, so equal hashes mean equal tokens from the start of the prompt. A cached
    block that nothing uses is idle. When blocks are needed, idle ones are evicted, least recently used first.

    Only a block that is cached or shared has an entry of its own. The others are taken and released in bulk.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.block_of: dict[int, int] = {}
        """For each cached hash, its block."""
        self._hash_of: list[int | None] = [None] * total
        self._free = list(range(total - 1, -1, -1))
        self._in_use: set[int] | None = None
        """It is None until `is_in_use` is first called, since only rooms ask."""
        self._further_users: dict[int, int] = {}
        """For each shared block, how many users it has beside the first."""
        self._idle: OrderedDict[int, int] = OrderedDict()
        """The idle blocks with their hashes, the least recently used first."""
        self._changed: dict[int, None] | None = None
        """The hashes that were stored or evicted since `take_changes`. It is None until the first call of that."""

    @property
    def available(self) -> int:
        """The number of blocks that are free or idle."""
        return len(self._free) + len(self._idle)

    def available_beside(self, cached: Sequence[int]) -> int:
        """Return how many blocks would be available if these cached blocks were in use."""
        return len(self._free) + len(self._idle) - sum(map(self._idle.__contains__, cached))

    def leading_blocks(self, hashes: Iterable[int]) -> list[int]:
        """Return the blocks of the longest cached prefix of `hashes`."""
        blocks: list[int] = []
        for block_hash in hashes:
            if (block := self.block_of.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def is_in_use(self, block: int) -> bool:
        """Return whether a lease, a transfer or a room uses that block."""
        if self._in_use is None:
            self._in_use = set(range(self.total)).difference(self._free, self._idle)
        return block in self._in_use

    def is_cached(self, block: int) -> bool:
        return self._hash_of[block] is not None

    def is_shared(self, block: int) -> bool:
        return block in self._further_users

    def take(self, count: int) -> list[int]:
        """Return `count` blocks to write, which are in use until released. That many must be available."""
        free = self._free
        blocks = free[: -count - 1 : -1]
        del free[len(free) - len(blocks) :]
        if count > len(blocks):
            blocks += self._evict(count - len(blocks))
        if self._in_use is not None:
            self._in_use.update(blocks)
        return blocks

    def use(self, blocks: Sequence[int]) -> None:
        """Add a user to each block, which is in use or idle. That keeps the block from being evicted."""
        idle, further = self._idle, self._further_users
        for block in blocks:
            if block in idle:
                del idle[block]
            else:
                further[block] = further.get(block, 0) + 1
        if self._in_use is not None:
            self._in_use.update(blocks)

    def publish(self, blocks: Iterable[int], hashes: Iterable[int]) -> None:
        """Cache blocks that are in use under these hashes. A hash that is already cached keeps its earlier block."""
        block_of, hash_of, changed = self.block_of, self._hash_of, self._changed
        for block, block_hash in zip(blocks, hashes, strict=False):
            if block_hash not in block_of:
                block_of[block_hash] = block
                hash_of[block] = block_hash
                if changed is not None:
                    _note_change(changed, block_hash)

    def forget(self, block: int) -> None:
        """Stop caching the contents of a block. The block must not be idle."""
        if (block_hash := self._hash_of[block]) is not None:
            self._hash_of[block] = None
            del self.block_of[block_hash]
            if self._changed is not None:
                _note_change(self._changed, block_hash)

    def forget_all(self) -> None:
        """Stop caching the contents of every block. Those that are in use stay so."""
        self._free += self._evict(len(self._idle))
        for block in list(self.block_of.values()):
            self.forget(block)

    def release(self, blocks: Sequence[int]) -> None:
        """Remove a user from each block. A block with no user left becomes idle if it is cached, and free if not.

        The last block goes first, here and in `touch`, so that a prompt is evicted from its end and the rest stays
        usable.
        """
        if self._further_users and not self._further_users.keys().isdisjoint(blocks):
            blocks = self._leave_shared(blocks)
        if self._in_use is not None:
            self._in_use.difference_update(blocks)
        if not self.block_of:
            self._free += reversed(blocks)
            return
        idle, hash_of, free = self._idle, self._hash_of, self._free
        for block in reversed(blocks):
            if (block_hash := hash_of[block]) is None:
                free.append(block)
            else:
                idle[block] = block_hash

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
        idle, block_of, hash_of, changed = self._idle, self.block_of, self._hash_of, self._changed
        blocks: list[int] = []
        for _ in range(count):
            block, block_hash = idle.popitem(False)
            blocks.append(block)
            hash_of[block] = None
            del block_of[block_hash]
            if changed is not None:
                _note_change(changed, block_hash)
        return blocks

    def _leave_shared(self, blocks: Sequence[int]) -> list[int]:
        """Remove a user from those of the blocks that have several, and return the other blocks."""
        further = self._further_users
        unshared: list[int] = []
        for block in blocks:
            if block not in further:
                unshared.append(block)
            elif left := further.pop(block) - 1:
                further[block] = left
        return unshared


def _note_change(changed: dict[int, None], block_hash: int) -> None:
    """Note that a hash was stored or evicted. A second change cancels the first."""
    if block_hash in changed:
        del changed[block_hash]
    else:
        changed[block_hash] = None
