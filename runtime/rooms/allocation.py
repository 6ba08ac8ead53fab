"""The list that `allocate` returns. It knows its own age, so using it after its blocks have a new owner is caught."""

from collections.abc import Callable
from typing import Any


class History:
    """When each of a pool's blocks was last handed out, counted in allocations."""

    def __init__(self) -> None:
        self.latest = 0
        self.allocated_at: dict[int, int] = {}


def _adding(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a list method that can add blocks. Their owner may have allocated them since it got the list."""

    def add(self: "Allocation", *arguments: Any) -> Any:
        self.current_at = self.history.latest
        return method(self, *arguments)

    return add


_LIST: Any = list


class Allocation(list[int]):
    __slots__ = ("current_at", "history")

    history: History
    current_at: int
    """A block that was handed out after this allocation is not this list's any more."""

    @classmethod
    def of(cls, blocks: list[int], history: History) -> "Allocation":
        history.latest += 1
        history.allocated_at.update(dict.fromkeys(blocks, history.latest))
        allocation = cls(blocks)
        allocation.history, allocation.current_at = history, history.latest
        return allocation

    append, extend, insert = _adding(_LIST.append), _adding(_LIST.extend), _adding(_LIST.insert)
    __iadd__, __setitem__ = _adding(_LIST.__iadd__), _adding(_LIST.__setitem__)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or a pickle for another rank, is a plain list."""
        return list, (tuple(self),)


def check_current(blocks: object, pool: str, history: History | None) -> None:
    """Raises `ValueError` for a list from this pool's allocator that has a block which was handed out again."""
    if type(blocks) is Allocation and history is not None and getattr(blocks, "history", None) is history:
        for block in blocks:
            if history.allocated_at.get(block, 0) > blocks.current_at:
                raise ValueError(f"block {block} of pool {pool!r} was freed, and has been allocated again since")
