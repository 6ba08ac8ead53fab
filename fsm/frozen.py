"""Makes an entity's data read-only, so that entities share nothing mutable and a change in place raises."""

import copy
from collections.abc import Callable, Iterable, Iterator
from operator import is_
from typing import Any, NoReturn

from msgspec import inspect
from msgspec.structs import astuple, force_setattr

_SCALARS = frozenset({int, float, str, bytes, bool, type(None)})
_ADVICE = "declare a class with frozen=True, and use bytes, or a plain list, dict or set, for a container"


def _read_only(kind: type, mutators: str) -> Any:
    """A subclass of that container whose mutators raise. Its copies and pickles are of the plain type."""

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
"""For each read-only container, the type that it stands for."""
_FROZEN = _SCALARS | PLAIN_TYPES.keys()


def frozen(value: Any, earlier: Any = None, *, strict: bool = True) -> Any:
    """`value`, with read-only copies of the lists, dicts and sets in it.

    `earlier` is a frozen value that it was derived from; the parts that they share are not looked at again.
    Anything else that is mutable raises `TypeError`, or with `strict=False` is copied.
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
        return _with_frozen_fields(
            value, getattr(kind, "__dataclass_fields__", ()), object.__setattr__, earlier, strict
        )
    if strict:
        raise TypeError(f"an entity's data cannot hold a {kind.__name__}, which can be changed in place; {_ADVICE}")
    return copy.deepcopy(value)


def list_lengths(data: Any) -> list[int]:
    """Of the lists among a struct's fields. `heapq` changes a list without calling the methods that refuse."""
    return [len(field) for field in astuple(data) if type(field) is _READ_ONLY[list]]


def _frozen_items(items: Any, earlier: Any, strict: bool) -> Any:
    """Returns `items` itself if none of them has to change."""
    if _FROZEN.issuperset(map(type, items)):
        return items
    known = set(map(id, earlier if hasattr(earlier, "__len__") else ()))
    result = [item if id(item) in known else frozen(item, strict=strict) for item in items]
    return items if all(map(is_, result, items)) else result


def _with_frozen_fields(
    value: Any, names: Iterable[str], set_field: Callable[[Any, str, Any], None], earlier: Any, strict: bool
) -> Any:
    result = value
    for name in names:
        field = getattr(value, name, None)
        if (new := frozen(field, getattr(earlier, name, None), strict=strict)) is not field:
            result = copy.copy(value) if result is value else result
            set_field(result, name, new)
    return result


def _is_mutable_class(kind: Any) -> bool:
    options = getattr(kind, "__struct_config__", None) or getattr(kind, "__dataclass_params__", None)
    return kind.__hash__ is None if options is None else not options.frozen


def check_can_freeze(data: type) -> None:
    """Raises `TypeError` if the annotations of that class call for something mutable that `frozen` refuses."""
    for info in _parts(inspect.type_info(data), set()):
        kind = bytearray if isinstance(info, inspect.ByteArrayType) else getattr(info, "cls", None)
        if isinstance(kind, type) and not isinstance(info, inspect.TypedDictType) and _is_mutable_class(kind):
            raise TypeError(f"{data.__name__} holds a {kind.__name__}, which can be changed in place; {_ADVICE}")


def may_be_mutable(struct: type) -> bool:
    """Whether the annotations of that class allow for anything mutable."""
    containers = (inspect.AnyType, inspect.ByteArrayType, inspect.DictType, inspect.ListType, inspect.SetType)
    return any(
        isinstance(info, containers)
        or (isinstance(kind := getattr(info, "cls", None), type) and _is_mutable_class(kind))
        for info in _parts(inspect.type_info(struct), set())
    )


def _parts(info: Any, seen: set[int]) -> Iterator[Any]:
    """A description of a type, and of each type within it."""
    if id(info) not in seen:
        seen.add(id(info))
        yield info
        for member in astuple(info):
            for part in member if type(member) is tuple else (member,):  # pyright: ignore[reportUnknownVariableType]
                if isinstance(part, inspect.Type | inspect.Field):
                    yield from _parts(part, seen)
