"""Makes an entity's data read-only, so that entities share nothing mutable and a change in place raises."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, is_dataclass
from functools import cache
from operator import is_
from typing import Any, NoReturn, get_origin

from msgspec import Raw, inspect
from msgspec.msgpack import Ext
from msgspec.structs import astuple, force_setattr

SCALARS = frozenset({int, float, str, bytes, bool, type(None)})
"""The immutable types that contain nothing else."""
_ADVICE = "declare a class with frozen=True, and use bytes, or a plain list, dict or set, for a container"


def _read_only(kind: type, mutators: str) -> Any:
    """Return a subclass of a container type whose mutators raise. Its copies and pickles are of the plain type."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"this {kind.__name__} belongs to an entity or an event, and cannot be changed in place;"
            f" make a new {kind.__name__}, and return replace(data, field=...) from apply"
        )

    def reduce(container: Any, _: int) -> tuple[Any, ...]:
        return kind, (kind(container),)

    def show(container: Any) -> str:
        return repr(kind(container))

    members: dict[str, object] = {"__slots__": (), "__reduce_ex__": reduce, "__repr__": show}
    return type(f"ReadOnly{kind.__name__.title()}", (kind,), members | dict.fromkeys(mutators.split(), refuse))


_READ_ONLY: dict[type, Any] = {
    list: _read_only(
        list, "__setitem__ __delitem__ __iadd__ __imul__ append clear extend insert pop remove reverse sort"
    ),
    dict: _read_only(dict, "__setitem__ __delitem__ __ior__ clear pop popitem setdefault update"),
    set: _read_only(
        set,
        "__iand__ __ior__ __isub__ __ixor__ add clear difference_update discard intersection_update pop remove"
        " symmetric_difference_update update",
    ),
}
PLAIN_TYPES = {read_only: kind for kind, read_only in _READ_ONLY.items()}
"""The plain container type that each read-only type stands for."""
_FROZEN = SCALARS | PLAIN_TYPES.keys()


def frozen(value: Any, earlier: Any = None, *, strict: bool = True) -> Any:
    """Return `value` with read-only copies of the lists, dicts and sets in it.

    Args:
        value: The value to freeze. It is not changed.
        earlier: A frozen value from which `value` was derived. The parts that the two share are not visited again.
        strict: What to do with any other mutable object: True raises `TypeError`, and False makes a deep copy.
    """
    kind = value.__class__
    if kind in _FROZEN or value is earlier:
        return value
    if hasattr(kind, "__struct_config__") and kind.__struct_config__.frozen:
        if _FROZEN.issuperset(map(type, astuple(value))):
            return value
        return _with_frozen_fields(value, kind.__struct_fields__, force_setattr, earlier, strict)
    if kind is dict:
        before = earlier.values() if hasattr(earlier, "values") else None
        return _READ_ONLY[dict](zip(value, _frozen_items(value.values(), before, strict), strict=True))
    if kind in _READ_ONLY:
        return _READ_ONLY[kind](_frozen_items(value, earlier, strict))
    if tuple in kind.__mro__:
        items = _frozen_items(value, earlier, strict)
        return value if items is value else getattr(kind, "_make", kind)(items)
    if not _is_mutable_class(kind):
        return _with_frozen_fields(value, field_names(kind), object.__setattr__, earlier, strict)
    if strict:
        raise TypeError(f"an entity's data cannot hold a {kind.__name__}, which can be changed in place; {_ADVICE}")
    return copy.deepcopy(value)


@cache
def field_names(kind: Any) -> tuple[str, ...]:
    """Return the fields of a dataclass or an attrs class, without its class variables. Other classes have none."""
    found: Iterable[Any] = fields(kind) if is_dataclass(kind) else getattr(kind, "__attrs_attrs__", ())
    return tuple(field.name for field in found)


def list_lengths(data: Any) -> list[int]:
    """Return the lengths of a struct's list fields. This detects `heapq`, which bypasses a list's own methods."""
    return [len(field) for field in astuple(data) if type(field) is _READ_ONLY[list]]


def _frozen_items(items: Any, earlier: Any, strict: bool) -> Any:
    """Return a list of the items, frozen, or `items` itself if none of them has to change."""
    if _FROZEN.issuperset(map(type, items)):
        return items
    known = set(map(id, earlier if hasattr(earlier, "__len__") else ()))
    result = [item if id(item) in known else frozen(item, strict=strict) for item in items]
    return items if all(map(is_, result, items)) else result


def _with_frozen_fields(
    value: Any, names: Iterable[str], set_field: Callable[[Any, str, Any], None], earlier: Any, strict: bool
) -> Any:
    """Return a copy of a struct or dataclass with its fields frozen, or `value` itself if none has to change."""
    result = value
    for name in names:
        field = getattr(value, name, None)
        if (new := frozen(field, getattr(earlier, name, None), strict=strict)) is not field:
            result = copy.copy(value) if result is value else result
            set_field(result, name, new)
    return result


def _is_mutable_class(kind: Any) -> bool:
    options = getattr(kind, "__struct_config__", None) or getattr(kind, "__dataclass_params__", None)
    if options is not None:
        return not options.frozen
    if hasattr(kind, "__attrs_attrs__"):  # A mutable one may have a hash. attrs itself tells a frozen one this way.
        return kind.__setattr__.__name__ != "_frozen_setattrs"
    return kind.__hash__ is None and kind not in (Raw, Ext)  # These two are immutable, though they have no hash.


def class_of(info: Any) -> Any:
    """Return the class of a type that `msgspec.inspect` has described, or None. For `Box[int]`, that is `Box`."""
    kind = getattr(info, "cls", None)
    return get_origin(kind) or kind


def check_can_freeze(data: type) -> None:
    """Raise `TypeError` if the class's annotations name a mutable type that `frozen` refuses."""
    for info in _nested_types(inspect.type_info(data), set()):
        kind = bytearray if isinstance(info, inspect.ByteArrayType) else class_of(info)
        if isinstance(kind, type) and not isinstance(info, inspect.TypedDictType) and _is_mutable_class(kind):
            raise TypeError(f"{data.__name__} holds a {kind.__name__}, which can be changed in place; {_ADVICE}")


def may_be_mutable(struct: type) -> bool:
    """Return whether the class's annotations allow any mutable value."""
    containers = (inspect.AnyType, inspect.ByteArrayType, inspect.DictType, inspect.ListType, inspect.SetType)
    return any(
        isinstance(info, containers) or (isinstance(kind := class_of(info), type) and _is_mutable_class(kind))
        for info in _nested_types(inspect.type_info(struct), set())
    )


def set_dataclass_defaults(value: Any) -> None:
    """In a decoded value, set the dataclass fields that have only their class's default, so that they are stored."""
    if _has_dataclasses(value.__class__):
        _set_defaults(value)


@cache
def _has_dataclasses(struct: type) -> bool:
    return any(isinstance(info, inspect.DataclassType) for info in _nested_types(inspect.type_info(struct), set()))


def _set_defaults(value: Any) -> None:
    kind = value.__class__
    if names := getattr(kind, "__struct_fields__", ()):
        parts = [getattr(value, name) for name in names]
    elif is_dataclass(kind):
        parts = [getattr(value, field.name) for field in fields(kind)]
        for field, part in zip(fields(kind), parts, strict=True):
            object.__setattr__(value, field.name, part)
    else:
        parts = value.values() if kind is dict else value if issubclass(kind, list | tuple | set | frozenset) else ()
    for part in parts:
        _set_defaults(part)


def _nested_types(info: Any, seen: set[int]) -> Iterator[Any]:
    """Yield msgspec's description of a type, and of each type and field within it."""
    if id(info) not in seen:
        seen.add(id(info))
        yield info
        for member in astuple(info):
            for part in member if type(member) is tuple else (member,):  # pyright: ignore[reportUnknownVariableType]
                if isinstance(part, inspect.Type | inspect.Field):
                    yield from _nested_types(part, seen)
