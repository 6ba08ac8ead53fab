"""Encodes an entity's data for its records: whole while it is small, and as changes once it is large."""

from collections.abc import Iterable, Sequence
from copy import copy as shallow_copy
from decimal import Decimal
from itertools import compress, count, repeat
from operator import is_not
from typing import Any, Generic, cast

from msgspec import Raw, Struct, msgpack, structs

from ..events.codec import UNFIT, encode
from .frozen import PLAIN_TYPES, SCALARS, field_names, frozen
from .table import D

LARGE_BYTES = 1024
"""Above this size, data is stored as changes. Otherwise a list that grows would fill the log quadratically."""
_ABSENT = object()


class Whole(Struct, tag=0, array_like=True):
    """A field's new value."""

    value: Raw


class Splice(Struct, tag=1, array_like=True):
    """A change to a list or a tuple, in which `items` replace the slice from `start` to `end`."""

    start: int
    end: int
    items: list[Raw]


class Update(Struct, tag=2, array_like=True):
    """A change to a dict, which loses the keys in `removed` and then gets `entries`."""

    removed: list[str | int]
    entries: dict[str | int, Raw]


Changes = dict[str, Whole | Splice | Update]
"""The changes to an entity's data, by the stored name of each field that has changed."""


class DataWriter(Generic[D]):
    """Checks and encodes the data of one machine's entities."""

    def __init__(self, kind: type[D], has_mutable_types: bool) -> None:
        self.decode = msgpack.Decoder(kind).decode
        self.large: set[str] = set()
        """The keys whose data this incarnation has stored whole, and found large. Only those are stored as changes,
        so changes always have the same shape as the data that they apply to."""
        self._has_mutable_types = has_mutable_types
        self._names = [field.encode_name for field in structs.fields(kind)]
        config = kind.__struct_config__
        self._stores_each_field = not (config.array_like or config.omit_defaults)

    def checked(self, key: str, data: D, before: D) -> tuple[D, bytes | Changes]:
        """Return the read-only data to keep, and what to store. Raises `TypeError` if it would not read back.

        The data to keep is what a restart would decode. That may differ from `data` although the two are equal: a
        datetime comes back in UTC, and an int in a `float` field as a float.
        """
        if self._has_mutable_types or key in self.large:
            data = frozen(data, before)
        if key in self.large and (changed := self._checked_changes(data, before)) is not None:
            return changed
        try:
            copy = self.decode(encode(data))
            if not (copy == data or _is_same(data, copy)):
                raise TypeError(f"{data!r:.200} would come back as {copy!r:.200}")
        except UNFIT as error:
            raise TypeError(f"{type(data).__name__} does not fit its annotations: {error}") from None
        return cast(D, frozen(copy) if self._has_mutable_types else copy), encode(copy)

    def note_whole(self, key: str, size: int) -> None:
        """Note that an entity's data has been stored whole."""
        if size > LARGE_BYTES and self._stores_each_field:
            self.large.add(key)
        elif self.large:
            self.large.discard(key)

    def _checked_changes(self, data: D, before: D) -> tuple[D, Changes] | None:
        """Return the data to keep and its changes, or None unless the changed fields read back by themselves."""
        new, old = structs.astuple(data), structs.astuple(before)
        changed = list(compress(count(), map(is_not, new, old)))
        try:
            copy = structs.astuple(self.decode(encode({self._names[i]: new[i] for i in changed})))
        except UNFIT:
            return None
        if any(copy[i] != new[i] for i in changed):
            return None
        kept, changes = shallow_copy(data), Changes()
        for i in changed:
            value, changes[self._names[i]] = _change(old[i], new[i], copy[i])
            structs.force_setattr(kept, data.__struct_fields__[i], value)
        return kept, changes


class StoredData:
    """An entity's data as the log has it. Changes are applied to it without its class, which may have changed."""

    __slots__ = ("_encoded", "_fields", "removed", "upgrades")

    def __init__(self, encoded: bytes | Raw, upgrades: int, removed: bytes | None) -> None:
        self.upgrades = upgrades
        """How many upgrades the machine had when the data was stored."""
        self.removed = removed
        """An encoded map of the fields that its class lacked by then."""
        self._encoded = encoded
        self._fields: dict[str, Any] | None = None

    def encoded(self) -> bytes | Raw:
        return self._encoded if self._fields is None else encode(self._fields)

    def apply(self, changes: Changes) -> None:
        if self._fields is None:
            self._fields = msgpack.decode(self._encoded, type=dict[str, Raw])
        fields = self._fields
        for name, change in changes.items():
            if isinstance(change, Whole):
                fields[name] = change.value
                continue
            if isinstance(fields[name], Raw):
                fields[name] = msgpack.decode(fields[name], type=list[Raw] | dict[str | int, Raw])
            if isinstance(change, Splice):
                fields[name][change.start : change.end] = change.items
            else:
                for key in change.removed:
                    del fields[name][key]
                fields[name].update(change.entries)


def _change(old: Any, new: Any, decoded: Any) -> tuple[Any, Whole | Splice | Update]:
    """Return the read-only value to keep for a field that has changed, and a description of the change.

    The value takes its new items from `decoded`, which is `new` as it reads back, and shares the others with `old`.
    Items are compared by identity, which is quick and tells 1 from True.
    """
    kinds = {_plain_type(old), _plain_type(new), _plain_type(decoded)}
    if kinds in ({list}, {tuple}):
        start = _shared_length(old, new, min(len(old), len(new)))
        end = _shared_length(reversed(old), reversed(new), min(len(old), len(new)) - start)
        items = decoded[start : len(new) - end]
        splice = Splice(start, len(old) - end, [Raw(encode(item)) for item in items])
        types = [*map(type, items)]
        if SCALARS.issuperset(types) and types == [*map(type, new[start : len(new) - end])]:
            return new, splice  # Decoding has altered nothing, so a long list need not be copied.
        return new.__class__(old[:start] + frozen(items) + old[splice.end :]), splice
    if kinds == {dict} and {*map(type, old), *map(type, new), *map(type, decoded)} <= {str, int}:
        kept: list[Any] = [*filter(cast(dict[Any, Any], new).__contains__, old)]
        if kept == list(new)[: len(kept)]:  # An update cannot reorder the keys.
            earlier: Iterable[object] = map(old.get, new, repeat(_ABSENT))
            entries = {key: decoded[key] for key in compress(new, map(is_not, new.values(), earlier))}
            removed = [key for key in old if key not in new] if len(kept) < len(old) else []
            update = Update(removed, {key: Raw(encode(item)) for key, item in entries.items()})
            return new.__class__(new | frozen(entries)), update
    if _plain_type(old) is _plain_type(decoded) and kinds <= {set, frozenset} and old < decoded:
        added = decoded - old
        return old.__class__(old | added), Splice(0, 0, [Raw(encode(item)) for item in added])
    return frozen(decoded), Whole(Raw(encode(decoded)))


def _shared_length(old: Iterable[object], new: Iterable[object], limit: int) -> int:
    """Return how many leading items the two share, up to `limit`."""
    return min(limit, next(compress(count(), map(is_not, old, new)), limit))


def _plain_type(value: object) -> type:
    return PLAIN_TYPES.get(type(value)) or type(value)


def _is_same(original: Any, decoded: Any) -> bool:
    """Return whether decoding has kept a value, though it is not equal: a list may become a tuple, and NaN stays."""
    kind, decoded_kind = _plain_type(original), _plain_type(decoded)
    if kind in SCALARS or kind is Decimal:
        return original == decoded or (original != original and decoded != decoded)
    if kind is decoded_kind and hasattr(kind, "astimezone"):
        return not original - decoded  # In an hour that its zone repeats or skips, a datetime equals none in UTC.
    if kind in (list, tuple) and decoded_kind in (list, tuple):
        return _are_same(original, decoded)
    if kind in (set, frozenset) and decoded_kind in (set, frozenset):
        return original == decoded or _are_same(sorted(original, key=encode), sorted(decoded, key=encode))
    if kind is not decoded_kind:
        return original == decoded
    if isinstance(original, Struct):
        return _are_same(structs.astuple(original), structs.astuple(decoded))
    if kind is dict:
        return _are_same([*original.items()], [*decoded.items()])
    if names := field_names(kind):
        return all(_is_same(getattr(original, name), getattr(decoded, name)) for name in names)
    return _are_same(original, decoded) if issubclass(kind, tuple) else original == decoded


def _are_same(originals: Sequence[Any], decoded: Sequence[Any]) -> bool:
    return len(originals) == len(decoded) and all(map(_is_same, originals, decoded))
