"""Finds the parts of a machine's stored values whose meaning lies in the code, so that a change to one is noticed.

Most fields are stored by name. But a named tuple is stored by position, an enum by value, and some defaults not at all.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from msgspec import UNSET, inspect, structs

from .upgrade import Upgrade, converter_name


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
    changed = [name for name, was in without_upgraded(stored, upgrades).items() if now.get(name, was) != was]
    if changed:
        name, fields = changed[0], sorted({_top_field(each) for each in changed})
        functions = " and ".join(sorted({f"{converter_name(field)}=" for field in fields}))
        raise ValueError(
            f"{name} was {stored[name]}, and is now {now[name]}, so stored values would change; add an Upgrade that"
            f" converts them with {functions}, and give it changed_fields={fields}. If no stored value needs to change,"
            " give dict as the function"
        )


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
        yield from ((f"the value of {member.name} in {path}", repr(member.value)) for member in info.cls)
    elif hasattr(info, "fields"):
        if info.cls in enclosing or info.cls.__module__.startswith("kvratchet."):
            return
        is_positional = isinstance(info, inspect.NamedTupleType) or getattr(info, "array_like", False)
        omits_defaults = isinstance(info, inspect.StructType) and info.cls.__struct_config__.omit_defaults
        for position, field in enumerate(info.fields):
            inner = f"{path}.{field.encode_name}"
            if is_positional:
                yield f"the position of {inner}", str(position)
            default = _default_of(info.cls, field)
            if not field.required and (all_defaults or omits_defaults or default is UNSET):
                yield f"the unstored default of {inner}", repr(default)
            yield from _parts(field.type, inner, (*enclosing, info.cls), all_defaults)
    else:
        nested = [getattr(info, name, None) for name in ("type", "item_type", "key_type", "value_type")]
        for part in filter(None, (*nested, *getattr(info, "types", ()), *getattr(info, "item_types", ()))):
            tag = getattr(part, "tag", None)
            yield from _parts(part, path if tag is None else f"{path}.{tag}", enclosing, all_defaults)


def _default_of(kind: Any, field: inspect.Field) -> object:
    """Return a field's default. msgspec's description leaves it out if it is `UNSET`."""
    names: Any = getattr(kind, "__struct_fields__", ())
    defaults: Any = getattr(kind, "__struct_defaults__", ())
    by_name: dict[str, object] = dict(zip(names[::-1], defaults[::-1], strict=False))
    default: Any = UNSET if by_name.get(field.name) is UNSET else field.default
    return sorted(map(repr, default)) if default.__class__ is frozenset else default  # A set's order varies.
