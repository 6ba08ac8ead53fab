"""Hands out block indices."""

from collections.abc import Sequence


class BlockAllocator:
    def __init__(self, total: int) -> None:
        self.total = total
        self._free = list(range(total - 1, -1, -1))
        self._taken: set[int] = set()

    @property
    def available(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int] | None:
        """All of them or none, so that nobody holds part of what it needs while it waits for the rest."""
        if count < 0:
            raise ValueError(f"cannot allocate {count} blocks")
        kept = len(self._free) - count
        if kept < 0:
            return None
        blocks = self._free[kept:][::-1]
        del self._free[kept:]
        self._taken.update(blocks)
        return blocks

    def free(self, blocks: Sequence[int]) -> None:
        distinct = set(blocks)
        if len(distinct) != len(blocks) or not distinct <= self._taken:
            raise ValueError(f"blocks {list(blocks)} are not all taken: one was freed twice")
        self._taken -= distinct
        self._free.extend(reversed(blocks))
