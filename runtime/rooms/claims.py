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
        self._read: set[int] = set()
        self._further_readers: Counter[int] = Counter()
        """For each shared block, how many senders read it beside the first."""

    def first_conflict(self, blocks: Collection[int], *, writes: bool) -> int | None:
        """Return the first of these blocks that cannot be read now or, with `writes`, written; or else None."""
        if self._written.isdisjoint(blocks) and (not writes or self._read.isdisjoint(blocks)):
            return None
        return next(block for block in blocks if block in self._written or (writes and block in self._read))

    def add(self, blocks: Collection[int], *, writes: bool) -> None:
        """Claim distinct blocks for one room."""
        if not writes and (shared := self._read.intersection(blocks)):
            self._further_readers.update(shared)
        (self._written if writes else self._read).update(blocks)

    def remove(self, blocks: set[int], *, writes: bool) -> None:
        further = self._further_readers
        if not writes and further and (shared := further.keys() & blocks):
            for block in shared:
                if left := further.pop(block) - 1:
                    further[block] = left
            blocks = blocks - shared
        (self._written if writes else self._read).difference_update(blocks)
