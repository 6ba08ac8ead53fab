"""Allocation of the block indices of one pool."""

from collections import Counter
from collections.abc import Collection, Sequence


class Allocator:
    """Hands out the indices from 0 to `total - 1`.

    A block becomes available again once its owner has freed it and nothing pins it. A room pins the blocks that a write
    may still touch.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._free = list(range(total - 1, -1, -1))
        self._taken: set[int] = set()
        self._pins: Counter[int] = Counter()

    @property
    def available(self) -> int:
        return len(self._free)

    @property
    def held(self) -> int:
        """The number of blocks that have been freed but are still pinned."""
        return self.total - len(self._free) - len(self._taken)

    @property
    def taken(self) -> Collection[int]:
        """The blocks that are allocated and not yet freed."""
        return self._taken

    def allocate(self, count: int) -> list[int] | None:
        """Return `count` blocks, or None if fewer are available.

        It never gives some of them, since two callers that each held a part could wait for each other for ever.
        """
        if count < 0:
            raise ValueError(f"cannot allocate {count} blocks")
        kept = len(self._free) - count
        if kept < 0:
            return None
        blocks = self._free[kept:][::-1]
        del self._free[kept:]
        self._taken.update(blocks)
        return blocks

    def check_taken(self, blocks: Collection[int]) -> None:
        """Raise `ValueError` unless every one of the blocks is allocated."""
        if not self._taken.issuperset(blocks):
            unallocated = next(block for block in blocks if block not in self._taken)
            raise ValueError(f"block {unallocated} is not allocated: it never was, or it has been freed")

    def free(self, blocks: Sequence[int]) -> None:
        """Give blocks back. Raise `ValueError`, and free none, if one is not allocated or is listed twice."""
        distinct = set(blocks)
        self.check_taken(distinct)
        if len(distinct) != len(blocks):
            raise ValueError("a block cannot be freed twice in one call")
        self._taken -= distinct
        self._free.extend([b for b in reversed(blocks) if b not in self._pins] if self._pins else reversed(blocks))

    def pin(self, blocks: Collection[int]) -> None:
        """Keep allocated blocks from being handed out again, even once freed, until each pin is undone."""
        self._pins.update(blocks)

    def unpin(self, blocks: Collection[int]) -> None:
        """Undo one `pin` of each block."""
        for block in sorted(blocks, reverse=True):
            self._pins[block] -= 1
            if not self._pins[block]:
                del self._pins[block]
                if block not in self._taken:
                    self._free.append(block)
