"""Finds the parts of a machine's stored values whose meaning lies in the code, so that a change to one is noticed.

Most fields are stored by name. But a named tuple is stored by position, an enum by value, and some defaults not at all.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from msgspec import UNSET, inspect, structs

from .frozen import class_of
from .upgrade import ROLLBACK_ADVICE, Upgrade, converter_name

_MEMBER = re.compile(r"the value of (?P<name>.+?) in (?P<path>.+)")
"""Matches the name of a part that is a member of an enum."""


class StoredTypes(Protocol):
    """What this module needs of a `Machine`, which imports it."""

    @property
    def events(self) -> Iterable[Any]: ...

    @property
    def initial_data(self) -> Any: ...


def meanings(machine: StoredTypes, *, all_defaults: bool = False) -> dict[str, str]:
    """Return a description of each such part, by its name. With `all_defaults`, also describe the stored defaults."""
    roots: dict[str, Any] = {str(kind.__struct_config__.tag): kind for kind in machine.events}
    roots["data"] = machine.initial_data.__class__
    return {
        name: meaning
        for root, kind in roots.items()
        for name, meaning in _parts(inspect.type_info(kind), root, (), all_defaults)
    }


def check_meanings(machine: StoredTypes, stored: Mapping[str, str], upgrades: Sequence[Upgrade]) -> None:
    """Raise `ValueError` if the meaning of a part has changed since it was stored, and no upgrade names its field.

    An upgrade must name the field, because it may have been written for another change.
    """
    now = meanings(machine, all_defaults=True) if stored else {}
    stored = without_upgraded(stored, upgrades)
    changes = {
        name: f"{name} was {was}, and is now {now[name]}, so stored values would change"
        for name, was in stored.items()
        if now.get(name, was) != was and not name.startswith("the alias ")
    }
    changes |= _reused_numbers(stored, now)
    if changes:
        fields = sorted({_top_field(name) for name in changes})
        functions = sorted({converter_name(field) for field in fields})
        converting, keeping = (", ".join(f"{name}={value}" for name in functions) for value in ("convert", "dict"))
        raise ValueError(
            f"{next(iter(changes.values()))}. {ROLLBACK_ADVICE}. Otherwise, add Upgrade({converting},"
            f" changed_fields={fields}), where convert is your function. If no stored value needs to change, add"
            f" Upgrade({keeping}, changed_fields={fields})"
        )


def _reused_numbers(stored: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """Describe each enum member that is gone, and whose number a new member has taken.

    A renamed member looks the same, unless one name is an alias of the other. Members with strings as values are left
    out, because a string is not reused by accident.
    """
    members = {(m["path"], value): m["name"] for name, value in now.items() if (m := _MEMBER.fullmatch(name))}
    reused = dict[str, str]()
    for name, was in stored.items():
        if name in now or was.startswith(("'", '"')) or not (member := _MEMBER.fullmatch(name)):
            continue
        old, path = member["name"], member["path"]
        if (new := members.get((path, was))) and not (_has(now, old, path, was) or _has(stored, new, path, was)):
            reused[name] = (
                f"{name} was {was}, so stored values would now read as {new}. If you have only renamed it, add"
                f" {old} = {was} below {new} = {was} in the enum"
            )
    return reused


def _has(described: Mapping[str, str], name: str, path: str, value: str) -> bool:
    """Return whether the enum at `path` has a member or an alias with this name and value."""
    return value in (described.get(f"the value of {name} in {path}"), described.get(f"the alias {name} in {path}"))


def of_events(stored: Mapping[str, str]) -> dict[str, str]:
    """Return only those stored descriptions that are about events."""
    return {name: was for name, was in stored.items() if not _is_in(name, ["data"])}


def without_upgraded(stored: Mapping[str, str], upgrades: Sequence[Upgrade]) -> dict[str, str]:
    """Return the stored descriptions, except those of the fields that the upgrades name."""
    named = [field for upgrade in upgrades for field in upgrade.changed_fields]
    return {name: was for name, was in stored.items() if not _is_in(name, named)}


def of_removed_fields(machine: StoredTypes, stored: Mapping[str, str]) -> dict[str, str]:
    """Return only those stored descriptions that are about fields which were removed from the data."""
    fields = [f"data.{field.encode_name}" for field in structs.fields(machine.initial_data)]
    return {name: was for name, was in stored.items() if _is_in(name, ["data"]) and not _is_in(name, fields)}


def _is_in(name: str, fields: Iterable[str]) -> bool:
    """Return whether a part is one of these fields, or lies in one. A part's name ends with its dotted path."""
    return any(f" {field}." in f"{name}." for field in fields)


def _top_field(name: str) -> str:
    words, _, path = name.partition(".")
    return f"{words.rpartition(' ')[2]}.{path.partition('.')[0]}"


def _parts(info: Any, path: str, enclosing: tuple[type, ...], all_defaults: bool) -> Iterator[tuple[str, str]]:
    if isinstance(info, inspect.EnumType):
        for name, member in info.cls.__members__.items():
            yield f"the {'value of' if member.name == name else 'alias'} {name} in {path}", repr(member.value)
    elif hasattr(info, "fields"):
        if info.cls in enclosing or info.cls.__module__.startswith("kvratchet."):
            return
        is_positional = isinstance(info, inspect.NamedTupleType) or getattr(info, "array_like", False)
        omits_defaults = isinstance(info, inspect.StructType) and class_of(info).__struct_config__.omit_defaults
        for position, field in enumerate(info.fields):
            inner = f"{path}.{field.encode_name}"
            if is_positional:
                yield f"the position of {inner}", str(position)
            default = _default_of(class_of(info), field)
            if not field.required and (all_defaults or omits_defaults or default is UNSET):
                yield f"the unstored default of {inner}", repr(default)
            yield from _parts(field.type, inner, (*enclosing, info.cls), all_defaults)
    else:
        used_paths = set[str]()
        for part, place in _contents(info):
            inner = path if (tag := getattr(part, "tag", None)) is None else f"{path}.{tag}"
            found = list(_parts(part, inner, enclosing, all_defaults))
            paths = {name.rpartition(" ")[2] for name, _ in found}
            # Two enums in one container may have members of the same name, so the later one gets its own path.
            if place and paths & used_paths:
                found = list(_parts(part, f"{inner}.({place})", enclosing, all_defaults))
            used_paths |= paths
            yield from found


def _contents(info: Any) -> Iterator[tuple[Any, str]]:
    """Yield the types in a container or a union. A tuple's positions and a dict's keys come with a name."""
    nested = [getattr(info, name, None) for name in ("type", "item_type", "value_type")]
    yield from ((part, "") for part in (*nested, *getattr(info, "types", ())) if part)
    yield from ((part, str(position)) for position, part in enumerate(getattr(info, "item_types", ())))
    if key_type := getattr(info, "key_type", None):
        yield key_type, "key"


def _default_of(kind: Any, field: inspect.Field) -> object:
    """Return a field's default. msgspec's description leaves it out if it is `UNSET`."""
    names: Any = getattr(kind, "__struct_fields__", ())
    defaults: Any = getattr(kind, "__struct_defaults__", ())
    by_name: dict[str, object] = dict(zip(names[::-1], defaults[::-1], strict=False))
    default: Any = UNSET if by_name.get(field.name) is UNSET else field.default
    return sorted(map(repr, default)) if default.__class__ is frozenset else default  # A set's order varies.
