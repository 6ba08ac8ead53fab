"""An immutable sequence that is stored in pages, so that a change copies one page instead of every item."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")

Pages = tuple[tuple[T, ...], ...]
"""A sequence as a tuple of pages. There is always a first page, which is empty only if the sequence is."""

PAGE_ITEMS = 256


def append_items(pages: Pages[T], items: Sequence[T]) -> Pages[T]:
    """Return the sequence with `items` added at its end."""
    space = max(0, PAGE_ITEMS - len(pages[-1]))
    new_pages = [tuple(items[start : start + PAGE_ITEMS]) for start in range(space, len(items), PAGE_ITEMS)]
    return (*pages[:-1], (*pages[-1], *items[:space]), *new_pages)


def remove_item(pages: Pages[T], page: int, index: int) -> Pages[T]:
    """Return the sequence without the item at `index` of `page`. A page that becomes empty is dropped."""
    rest = pages[page][:index] + pages[page][index + 1 :]
    return pages[:page] + (rest,) * bool(rest) + pages[page + 1 :] or ((),)
