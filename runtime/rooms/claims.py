"""Tracks which of a pool's blocks are in rooms, so that no room writes a block that another still uses."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Protocol


class BlockOwner(Protocol):
    """The allocator or the cache that hands out a pool's blocks."""

    def check_usable(self, blocks: Collection[int], *, writes: bool) -> None:
        """Raise `ValueError` unless a room may read these blocks or, with `writes`, write them."""

    def pin(self, blocks: Sequence[int]) -> None:
        """Keep these blocks from being handed out again, even if their holder gives them back."""

    def unpin(self, blocks: Sequence[int]) -> None:
        """Undo one `pin` of these blocks."""


class Claims:
    """The blocks of the rooms that are not yet releasable. A block has one receiver, or any number of senders."""

    def __init__(self) -> None:
        self._written: set[int] = set()
        self._read: Counter[int] = Counter()

    def first_conflict(self, blocks: Collection[int], *, writes: bool) -> int | None:
        """Return the first of these blocks that cannot be read now or, with `writes`, written; or else None."""
        if self._written.isdisjoint(blocks) and (not writes or self._read.keys().isdisjoint(blocks)):
            return None
        return next(block for block in blocks if block in self._written or (writes and block in self._read))

    def add(self, blocks: Collection[int], *, writes: bool) -> None:
        (self._written if writes else self._read).update(blocks)

    def remove(self, blocks: Collection[int], *, writes: bool) -> None:
        if writes:
            self._written.difference_update(blocks)
            return
        read = self._read
        for block in blocks:
            if (senders := read.pop(block, 0)) > 1:
                read[block] = senders - 1
