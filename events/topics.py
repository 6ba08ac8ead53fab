"""What a batch is about, so that a story need not read every one."""

import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

from .record import Record

_ROOT = re.compile(r"[^/@#:]*")
_NAMING = {"request": "", "attempt": "", "command": "", "task": "id", "terms": "request", "endpoint": "name instance"}
"""The fields by which an event names something, or else the fields within them that do."""


def topic_of(name: str) -> bytes:
    """The same for all keys that begin alike: a request, its attempts, their rooms and their holds."""
    return zlib.crc32(_ROOT.findall(name)[0].encode(errors="replace")).to_bytes(4)


def topics_of(records: Sequence[Record[Any]]) -> bytes:
    names = {record.key for record in records}
    for record in records:
        for read in _readers(record.event.__struct_fields__):
            if type(name := read(record.event)) is str:
                names.add(name)
    roots = {name if name.isalnum() else _ROOT.findall(name)[0] for name in names}
    return b"".join(sorted([zlib.crc32(root.encode()).to_bytes(4) for root in roots]))


@cache
def _readers(all_fields: tuple[str, ...]) -> Iterable[Callable[[Any], object]]:
    def reader(outer: str, inner: str) -> Callable[[Any], object]:
        return lambda event: getattr(getattr(event, outer), inner, None) if inner else getattr(event, outer)

    fields = (field for field in all_fields if field in _NAMING)
    return [reader(outer, inner) for outer in fields for inner in _NAMING[outer].split(" ")]
