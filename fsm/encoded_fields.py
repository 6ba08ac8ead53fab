"""Looks into an encoded value without its class, which may have changed since the value was stored."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import Raw, msgpack

from ..events.codec import UNREADABLE

_decode_container: Callable[[Any], list[Raw] | dict[Any, Raw]] = msgpack.Decoder(list[Raw] | dict[Any, Raw]).decode


def parts_of(encoded: bytes | Raw) -> list[Raw] | dict[Any, Raw] | None:
    """Return the items of an encoded array or map. Return None for a scalar, and for a dict whose keys are structs."""
    try:
        return _decode_container(encoded)
    except UNREADABLE:
        return None


def field_path(path: str, name: object) -> str:
    """Return the dotted path of a field of the struct or dict at `path`."""
    return f"{path}.{name}" if path else str(name)


def fields_of(encoded: bytes | Raw) -> dict[str, Counter[object]]:
    """Return the dotted path of each field in an encoded value, at any depth, with the scalars that it holds.

    The items of a list are counted under the list's path, because a set is stored in any order.
    """
    fields = defaultdict[str, Counter[object]](Counter)

    def visit(value: Raw | bytes, path: str) -> None:
        scalars = fields[path]
        if isinstance(parts := parts_of(value), dict):
            for name, item in parts.items():
                visit(item, field_path(path, name))
        elif parts is not None:
            for item in parts:
                visit(item, path)
        else:
            with suppress(*UNREADABLE, TypeError):  # A dict whose keys are structs is not compared.
                scalar = msgpack.decode(value)
                scalars[scalar if scalar == scalar else "nan"] += 1

    visit(encoded, "")
    return fields
