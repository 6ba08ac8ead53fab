"""The index that lets `story` skip the batches that do not mention a key.

Each batch is stored with its *topics*: a 4-byte hash for each key or id that its records mention. Stored logs hold
these hashes, so the way that they are computed must not change.
"""

import re
import struct
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, cast

from ..record import Record

_KEY_PREFIX = re.compile(rb"^[^/@#:\n]*", re.MULTILINE)
_ID_FIELDS = {
    **dict.fromkeys(("request", "attempt", "command", "aliases"), ""),
    "task": "id aliases",
    "terms": "request",
    "endpoint": "name instance",
}
"""The event fields that hold ids. Each maps to its inner fields that hold them, or to "" if it holds them itself."""


def index_hash(name: str) -> bytes:
    """Return the topic of a key or id: the CRC-32 of its text up to the first `/`, `@`, `#`, `:` or line break.

    A request, its attempts, their rooms and their holds share that prefix, and so share a topic.
    """
    return zlib.crc32(_KEY_PREFIX.findall(name.encode(errors="replace"))[0]).to_bytes(4)


def index_hashes(records: Sequence[Record[Any]]) -> bytes:
    """Return the concatenated topics of the records' keys and of the ids in their events."""
    names, events = [record.key for record in records], [record.event for record in records]
    event_types: set[Any] = set(map(type, events))
    if getters := {kind: some for kind in event_types if (some := _id_getters(kind.__struct_fields__))}:
        found = [read(event) for event in events if type(event) in getters for read in getters[type(event)]]
        found += [alias for aliases in found if type(aliases) is tuple for alias in cast(tuple[object], aliases)]
        names += [name for name in found if type(name) is str]
    prefixes = dict.fromkeys(_KEY_PREFIX.findall("\n".join(dict.fromkeys(names)).encode()))
    return struct.pack(f">{len(prefixes)}I", *map(zlib.crc32, prefixes))


@cache
def _id_getters(all_fields: tuple[str, ...]) -> list[Callable[[Any], object]]:
    """Return a getter for each id that an event with these fields may hold."""

    def make_getter(outer: str, inner: str) -> Callable[[Any], object]:
        return lambda event: getattr(getattr(event, outer), inner, None) if inner else getattr(event, outer)

    fields = (field for field in all_fields if field in _ID_FIELDS)
    return [make_getter(outer, inner) for outer in fields for inner in _ID_FIELDS[outer].split(" ")]
