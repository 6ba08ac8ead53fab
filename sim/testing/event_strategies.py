"""Hypothesis strategies for events, derived from the annotations of their fields."""

import math
from datetime import UTC, timedelta
from decimal import Decimal
from functools import cache
from string import ascii_lowercase
from typing import Any

from hypothesis import strategies as st
from msgspec import Raw, inspect, msgpack

from ...events.event import Event
from ...fsm.machine import Machine
from ...fsm.table import Crashed, Expired, Restarted

_ENGINE_ONLY = (Crashed, Expired, Restarted)
"""The events that only the engine may submit."""


def events(machine: Machine[Any]) -> st.SearchStrategy[Event]:
    """Return a strategy for any event that can be submitted to a machine.

    Fields mostly draw from a few small values, so that two events often agree on an id and guards come true.

    Args:
        machine: The machine whose events to draw.

    Raises:
        TypeError: A field has a type that a log cannot hold.
    """
    return st.one_of([events_of_type(kind) for kind in machine.events if kind not in _ENGINE_ONLY])


@cache
def events_of_type(kind: type[Event]) -> st.SearchStrategy[Event]:
    return _values(inspect.type_info(kind), ())


def _values(info: inspect.Type, enclosing: tuple[type, ...]) -> st.SearchStrategy[Any]:
    """Return a strategy for values of that type. `enclosing` lists the classes being built, to stop recursion."""
    match info:
        case inspect.Metadata():
            return _values(info.type, enclosing)
        case inspect.StructType() | inspect.DataclassType() | inspect.NamedTupleType() | inspect.TypedDictType():
            if info.cls in enclosing:
                return st.nothing()
            required = {f.name: _values(f.type, (*enclosing, info.cls)) for f in info.fields if f.required}
            optional = {f.name: _values(f.type, (*enclosing, info.cls)) for f in info.fields if not f.required}
            return st.fixed_dictionaries(required, optional=optional).flatmap(lambda kw: _instance(info.cls, kw))
        case inspect.UnionType():
            return st.one_of([_values(member, enclosing) for member in info.types])
        case inspect.IntType() | inspect.FloatType():
            return _numbers(info)
        case inspect.StrType() if info.pattern is not None:
            return st.from_regex(info.pattern)
        case inspect.StrType():
            return st.sampled_from("ab").map(lambda letter: letter * _shortest(info))
        case inspect.BytesType() | inspect.ByteArrayType() | inspect.MemoryViewType():
            return st.sampled_from([b"a", b"b"]).map(lambda byte: _BINARY[type(info)](byte * _shortest(info)))
        case inspect.DateTimeType() | inspect.TimeType():
            zones = st.sampled_from({None: [None, UTC], True: [UTC], False: [None]}[info.tz])
            return st.times(timezones=zones) if isinstance(info, inspect.TimeType) else st.datetimes(timezones=zones)
        case inspect.LiteralType():
            return st.sampled_from(info.values)
        case inspect.EnumType():
            return st.sampled_from(info.cls)
        case inspect.TupleType():
            return st.tuples(*(_values(item, enclosing) for item in info.item_types))
        case inspect.CollectionType():
            least = info.min_length or 0
            most = least + 2 if info.max_length is None else info.max_length
            items, is_set = _values(info.item_type, enclosing), _COLLECTIONS[type(info)] in (set, frozenset)
            items = _enough(items, info.item_type, least) if is_set else items
            if items.is_empty:  # The type is recursive, so stop here.
                return st.nothing() if least else st.builds(_COLLECTIONS[type(info)])
            return st.lists(items, min_size=least, max_size=most, unique=is_set).map(_COLLECTIONS[type(info)])
        case inspect.DictType():
            keys = _enough(_values(info.key_type, enclosing), info.key_type, least := info.min_length or 0)
            most = least + 2 if info.max_length is None else info.max_length
            if (values := _values(info.value_type, enclosing)).is_empty:
                return st.nothing() if least else st.builds(dict[Any, Any])
            return st.dictionaries(keys, values, min_size=least, max_size=most)
        case _ if type(info) in _SIMPLE_TYPES:
            return _SIMPLE_TYPES[type(info)]
        case _:
            raise TypeError(f"a log cannot hold a field of {info}, so there is no strategy for it")


_COLLECTIONS: dict[type, Any] = {
    inspect.ListType: list,
    inspect.VarTupleType: tuple,
    inspect.SetType: set,
    inspect.FrozenSetType: frozenset,
}
_BINARY: dict[type, Any] = {
    inspect.BytesType: bytes,
    inspect.ByteArrayType: bytearray,
    inspect.MemoryViewType: memoryview,
}
_SIMPLE_TYPES: dict[type, st.SearchStrategy[Any]] = {
    inspect.NoneType: st.none(),
    inspect.BoolType: st.booleans(),
    inspect.AnyType: st.none() | st.integers(0, 2),
    inspect.DecimalType: st.integers(0, 3).map(Decimal) | st.decimals(0, 1_000_000, places=2),
    inspect.TimeDeltaType: st.timedeltas(timedelta(0), timedelta(days=1000)),
    inspect.RawType: st.integers(0, 2).map(lambda number: Raw(msgpack.encode(number))),
    inspect.ExtType: st.just(msgpack.Ext(1, b"a")),
    inspect.DateType: st.dates(),
    inspect.UUIDType: st.uuids(),
}


def _shortest(info: Any) -> int:
    """Return the length to draw: the shortest that the type allows, preferring 1 to 0."""
    return 0 if info.max_length == 0 else max(1, info.min_length or 0)


def _enough(values: st.SearchStrategy[Any], info: inspect.Type, distinct: int) -> st.SearchStrategy[Any]:
    """Return a wider strategy if a set or a dict needs more distinct strings than the usual two."""
    is_text = isinstance(info, inspect.StrType) and info.pattern is None
    if distinct > 2 and is_text:
        return st.text(ascii_lowercase, min_size=_shortest(info), max_size=_shortest(info))
    return values


def _instance(kind: type, fields: dict[str, Any]) -> st.SearchStrategy[Any]:
    """Return a strategy for the instance with those fields, or an empty strategy if the class refuses them."""
    try:
        return st.just(kind(**fields))
    except ValueError:  # The class's __post_init__ refuses these values.
        return st.nothing()


def _numbers(info: inspect.IntType | inspect.FloatType) -> st.SearchStrategy[Any]:
    """Return a strategy for numbers that meet the type's constraints.

    It mostly draws one of the four smallest allowed multiples, and sometimes any allowed one. Without an upper bound,
    it draws from the first million.
    """
    step = info.multiple_of or 1
    low = info.ge if info.ge is not None else info.gt
    high = info.le if info.le is not None else info.lt
    first = math.ceil((low if low is not None else min(0, (math.inf if high is None else high) - 3 * step)) / step)
    first += first * step == info.gt
    last = first + 1_000_000 if high is None else math.floor(high / step)
    last -= last * step == info.lt
    if first > last and low is not None and high is not None:
        return st.just((low + high) / 2)
    small = st.integers(first, min(last, first + 3))
    number = int if isinstance(info, inspect.IntType) else float
    picked = st.integers(0, 3).flatmap(lambda die: small if die < 3 else st.integers(first, last))
    return picked.map(lambda multiple: number(multiple * step))
