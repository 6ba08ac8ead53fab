"""The lists of blocks that allocators and leases return. They know their origin, so a stale one can be refused."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, SupportsIndex, cast


class History:
    """When each block of a pool or a cache was last handed out, counted in allocations."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.latest = 0
        self.allocated_at: dict[int, int] = {}

    def note(self, blocks: Iterable[int]) -> int:
        """Records that these blocks have a new owner, and returns the number of that allocation."""
        self.latest += 1
        self.allocated_at.update(dict.fromkeys(blocks, self.latest))
        return self.latest


class Allocation(list[int]):
    """Its slices keep its origin. A copy, or a pickle for another rank, is a plain list."""

    __slots__ = ("_added_at", "_allocated_at", "_history")

    _history: History
    _allocated_at: int
    _added_at: dict[int, int]
    """For the blocks that were put in later, the latest allocation at that time."""

    @classmethod
    def of(cls, blocks: Iterable[int], history: History, allocated_at: int) -> "Allocation":
        allocation = cls(blocks)
        allocation._history, allocation._allocated_at, allocation._added_at = history, allocated_at, {}
        return allocation

    def check_current(self, history: History | None) -> None:
        """Raises `ValueError` if it is from another allocator or cache, or if one of its blocks has a new owner."""
        if history is None or not hasattr(self, "_history"):
            return
        if self._history is not history and any(block not in self._added_at for block in self):
            raise ValueError(f"these blocks are from {self._history.origin}, not from {history.origin}")
        for block in self if self._history is history else ():
            if history.allocated_at.get(block, 0) > self._added_at.get(block, self._allocated_at):
                raise ValueError(f"block {block} of {history.origin} was freed, and has been allocated again since")

    def append(self, block: int) -> None:
        super().extend(self._noted([block]))

    def extend(self, blocks: Iterable[int]) -> None:
        super().extend(self._noted(blocks))

    def insert(self, at: SupportsIndex, block: int) -> None:
        super().insert(at, *self._noted([block]))

    def __iadd__(self, blocks: Iterable[int]) -> "Allocation":
        self.extend(blocks)
        return self

    def __setitem__(self, at: Any, value: Any) -> None:
        super().__setitem__(at, self._noted(value) if isinstance(at, slice) else self._noted([value])[0])

    def __getitem__(self, at: Any) -> Any:
        found = cast(Any, super().__getitem__(at))
        if type(at) is not slice or not hasattr(self, "_history"):
            return found
        part = self.of(found, self._history, self._allocated_at)
        if self._added_at:
            part._added_at = {block: self._added_at[block] for block in part if block in self._added_at}
        return part

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (tuple(self),)

    def _noted(self, blocks: Iterable[Any]) -> list[Any]:
        """Their owner may have allocated them since it got this list."""
        added = list(blocks)
        if hasattr(self, "_history"):
            self._added_at.update({int(block): self._history.latest for block in added if isinstance(block, Integral)})
        return added


def check_current(blocks: object, history: History | None) -> None:
    if type(blocks) is Allocation:
        blocks.check_current(history)
