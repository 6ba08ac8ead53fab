"""The lists of blocks that allocators and leases return. They know their origin, so a stale one can be refused."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, SupportsIndex, cast


class AllocationHistory:
    """Records when each block of a pool or a cache was last handed out. Time is counted in allocations."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.latest = 0
        self.allocated_at: dict[int, int] = {}

    def note(self, blocks: Iterable[int]) -> int:
        """Record that these blocks have a new owner, and return the number of that allocation."""
        self.latest += 1
        self.allocated_at.update(dict.fromkeys(blocks, self.latest))
        return self.latest


class Allocation(list[int]):
    """A list of blocks that remembers which allocation it came from.

    Its slices remember that too. A copy, or a pickle for another rank, is a plain list. One that was not made by `of`
    has no attributes, and is not checked.
    """

    __slots__ = ("added_at", "allocated_at", "history")

    history: AllocationHistory
    allocated_at: int
    added_at: dict[int, int]
    """For each block that was added to the list later, the number of the latest allocation at that time."""

    @classmethod
    def of(cls, blocks: Iterable[int], history: AllocationHistory, allocated_at: int) -> "Allocation":
        allocation = cls(blocks)
        allocation.history, allocation.allocated_at, allocation.added_at = history, allocated_at, {}
        return allocation

    def append(self, block: int) -> None:
        super().extend(self._note_added([block]))

    def extend(self, blocks: Iterable[int]) -> None:
        super().extend(self._note_added(blocks))

    def insert(self, at: SupportsIndex, block: int) -> None:
        super().insert(at, *self._note_added([block]))

    def __iadd__(self, blocks: Iterable[int]) -> "Allocation":
        self.extend(blocks)
        return self

    def __setitem__(self, at: Any, value: Any) -> None:
        super().__setitem__(at, self._note_added(value) if isinstance(at, slice) else self._note_added([value])[0])

    def __getitem__(self, at: Any) -> Any:
        found = cast(Any, super().__getitem__(at))
        if type(at) is not slice or not hasattr(self, "history"):
            return found
        part = self.of(found, self.history, self.allocated_at)
        if self.added_at:
            part.added_at = {block: self.added_at[block] for block in part if block in self.added_at}
        return part

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (tuple(self),)

    def _note_added(self, blocks: Iterable[Any]) -> list[Any]:
        """Note when blocks are added, since they may be from a later allocation. Return them as a list."""
        added = list(blocks)
        if hasattr(self, "history"):
            self.added_at.update({int(block): self.history.latest for block in added if isinstance(block, Integral)})
        return added


def check_current(blocks: object, history: AllocationHistory | None) -> None:
    """Raise `ValueError` if `blocks` is an `Allocation` from another allocator or cache, or has a reallocated block."""
    if history is None or type(blocks) is not Allocation or not hasattr(blocks, "history"):
        return
    if blocks.history is not history and any(block not in blocks.added_at for block in blocks):
        raise ValueError(f"these blocks are from {blocks.history.origin}, not from {history.origin}")
    for block in blocks if blocks.history is history else ():
        if history.allocated_at.get(block, 0) > blocks.added_at.get(block, blocks.allocated_at):
            raise ValueError(f"block {block} of {history.origin} was freed, and has been allocated again since")
