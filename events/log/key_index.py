"""What a batch is about, so that a story need not read every one."""

import re
import struct
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, cast

from ..record import Record

_ROOTS = re.compile(rb"^[^/@#:\n]*", re.MULTILINE)
_NAMING = {
    **dict.fromkeys(("request", "attempt", "command", "aliases"), ""),
    "task": "id",
    "terms": "request",
    "endpoint": "name instance",
}
"""The fields by which an event names something, or else the fields within them that do."""


def index_hash(name: str) -> bytes:
    """The same for all keys that begin alike: a request, its attempts, their rooms and their holds."""
    return zlib.crc32(_ROOTS.findall(name.encode(errors="replace"))[0]).to_bytes(4)


def index_hashes(records: Sequence[Record[Any]]) -> bytes:
    names, events = [record.key for record in records], [record.event for record in records]
    kinds: set[Any] = set(map(type, events))
    if readers := {kind: some for kind in kinds if (some := _readers(kind.__struct_fields__))}:
        found = [read(event) for event in events if type(event) in readers for read in readers[type(event)]]
        found += [alias for aliases in found if type(aliases) is tuple for alias in cast(tuple[object], aliases)]
        names += [name for name in found if type(name) is str]
    roots = dict.fromkeys(_ROOTS.findall("\n".join(dict.fromkeys(names)).encode()))
    return struct.pack(f">{len(roots)}I", *map(zlib.crc32, roots))


@cache
def _readers(all_fields: tuple[str, ...]) -> list[Callable[[Any], object]]:
    def reader(outer: str, inner: str) -> Callable[[Any], object]:
        return lambda event: getattr(getattr(event, outer), inner, None) if inner else getattr(event, outer)

    fields = (field for field in all_fields if field in _NAMING)
    return [reader(outer, inner) for outer in fields for inner in _NAMING[outer].split(" ")]
