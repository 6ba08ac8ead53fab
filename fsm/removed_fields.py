"""Keeps the stored values of fields that an entity's data class no longer has, for code that has them again.

Going back to older code looks just like removing a field, so dropping the values would lose data in a rollback.
"""

import hashlib
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from typing import Any

from msgspec import Raw, Struct, msgpack

from ..events.codec import encode
from .encoded_fields import field_path, fields_of, parts_of

_Fields = dict[Any, Raw]
"""An encoded struct or dict, with its values still encoded."""


# The log stores these fields by position, so new fields must go last and have defaults.
class RemovedFields(Struct, frozen=True, array_like=True):
    """The fields that were taken out of an entity's data, or out of one struct that is nested in it."""

    path: str
    """The dotted path of the nested struct. It is empty for the data itself."""
    digest: bytes
    """A digest of the rest of a nested struct. Such a struct has no key, so it is recognized by its contents."""
    values: dict[Any, Raw]


_decode = msgpack.Decoder(list[RemovedFields]).decode


def take_out(data: bytes | Raw, paths: Collection[str]) -> bytes:
    """Return the fields of encoded data that have these paths, in the form that `put_back` takes."""
    removed = list[RemovedFields]()

    def strip(fields: _Fields, path: str) -> _Fields:
        values = {name: fields.pop(name) for name in list(fields) if field_path(path, name) in paths}
        rest = _rewrite_values(fields, path, strip)
        if values:
            removed.append(RemovedFields(path, _digest(rest, path), values))
        return rest

    _rewrite(data, "", strip)
    return encode(removed)


def put_back(data: bytes | Raw, removed: bytes) -> Raw:
    """Return encoded data with the fields that `take_out` took. A nested struct that has changed since gets none."""
    waiting = defaultdict[tuple[str, bytes], deque[_Fields]](deque)
    for each in _decode(removed):
        waiting[each.path, each.digest].append(each.values)
    paths = {path for path, _ in waiting}

    def fill(fields: _Fields, path: str) -> _Fields:
        matches = waiting.get((path, _digest(fields, path))) if path in paths else None
        return (matches.popleft() if matches else {}) | _rewrite_values(fields, path, fill)

    return _rewrite(data, "", fill)


def _rewrite(value: bytes | Raw, path: str, change: Callable[[_Fields, str], _Fields]) -> Raw:
    """Pass each outermost struct or dict in an encoded value through `change`, with its path."""
    if (parts := parts_of(value)) is None:
        return Raw(value)
    return Raw(encode(change(parts, path) if isinstance(parts, dict) else [_rewrite(p, path, change) for p in parts]))


def _rewrite_values(fields: _Fields, path: str, change: Callable[[_Fields, str], _Fields]) -> _Fields:
    return {name: _rewrite(value, field_path(path, name), change) for name, value in fields.items()}


def _digest(fields: _Fields, path: str) -> bytes:
    """Return a digest of a nested struct, which does not depend on the order of its fields or of its sets' items."""
    if not path:
        return b""
    contents = sorted((name, sorted(map(repr, items.elements()))) for name, items in fields_of(encode(fields)).items())
    return hashlib.blake2b(encode(contents), digest_size=8).digest()
