"""An immutable sequence that is stored in pages, so that a change copies one page and not every item."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")

Pages = tuple[tuple[T, ...], ...]
"""The first page is empty only if the whole sequence is. There is always a first page."""

PAGE_ITEMS = 256


def extended(pages: Pages[T], items: Sequence[T]) -> Pages[T]:
    space = max(0, PAGE_ITEMS - len(pages[-1]))
    further = [tuple(items[start : start + PAGE_ITEMS]) for start in range(space, len(items), PAGE_ITEMS)]
    return (*pages[:-1], (*pages[-1], *items[:space]), *further)


def without(pages: Pages[T], page: int, index: int) -> Pages[T]:
    rest = pages[page][:index] + pages[page][index + 1 :]
    return pages[:page] + (rest,) * bool(rest) + pages[page + 1 :] or ((),)
