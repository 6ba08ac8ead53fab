"""Looks into an encoded value without its class, which may have changed since the value was stored."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from msgspec import Raw, msgpack

from ..events.codec import UNREADABLE

_decode_container: Callable[[Any], list[Raw] | dict[Any, Raw]] = msgpack.Decoder(list[Raw] | dict[Any, Raw]).decode
_MAP_HEADER_BYTES = {**dict.fromkeys(range(0x80, 0x90), 1), 0xDE: 3, 0xDF: 5}
"""The length of a MessagePack map's header, by its first byte."""


def top_fields(encoded: bytes | Raw) -> dict[Any, Raw]:
    """Return the fields of an encoded struct, with their values still encoded. One stored as an array has none."""
    return parts if isinstance(parts := _parts_of(encoded), dict) else {}


def fields_of(encoded: bytes | Raw) -> dict[str, Counter[object]]:
    """Return the dotted path of each field in an encoded value, at any depth, with the scalars that it holds.

    The items of a list are counted under the list's path, because a set is stored in any order.
    """
    fields = defaultdict[str, Counter[object]](Counter)

    def visit(value: Raw | bytes, path: str) -> None:
        scalars = fields[path]
        if isinstance(parts := _parts_of(value), dict):
            for name, item in parts.items():
                visit(item, f"{path}.{name}" if path else str(name))
        elif parts is not None:
            for item in parts:
                visit(item, path)
        else:
            scalar = msgpack.decode(value)
            scalars[scalar if scalar == scalar else "nan"] += 1

    visit(encoded, "")
    return fields


def _parts_of(encoded: bytes | Raw) -> list[Raw] | dict[Any, Raw] | None:
    """Return the items of an encoded array or map, or None for a scalar."""
    try:
        return _decode_container(encoded)
    except (*UNREADABLE, TypeError):
        data = bytes(encoded)
        if (header := _MAP_HEADER_BYTES.get(data[0])) is None:
            return None
        # Its keys are structs, which msgspec cannot decode without their class. So read it as an array twice as long.
        entries = int.from_bytes(data[1:header]) if header > 1 else data[0] - 0x80
        return _decode_container(b"\xdd" + (2 * entries).to_bytes(4) + data[header:])
