"""The less common types that msgspec supports work in a machine's data, events and work."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import ClassVar, Generic, NamedTuple, TypeVar

import attrs
import pytest
from helpers import eventually
from hypothesis import find, settings
from msgspec import UNSET, Raw, Struct, UnsetType, defstruct
from msgspec.msgpack import Ext, encode

from kvratchet.events import Event, LogError
from kvratchet.fsm import NEW, NO_DEADLINE, Data, DefinitionError, Machine, State, Work, edge, replace
from kvratchet.runtime import Node
from kvratchet.sim.testing import events

T = TypeVar("T")


class Box(Struct, Generic[T], frozen=True):
    item: T


@dataclass(frozen=True)
class Crate(Generic[T]):
    item: T


class Tray(NamedTuple, Generic[T]):
    item: T


class OpenBox(Struct, Generic[T]):
    item: T


@dataclass(frozen=True)
class Price:
    RATES: ClassVar[dict[str, int]] = {"eur": 1}
    cents: int


@attrs.frozen
class Reading:
    value: float


@attrs.define(eq=False)
class Counter:
    count: int


@attrs.frozen
class Square:
    side: int
    area: int = attrs.Factory(lambda self: self.side**2, takes_self=True)


class Patch(Struct, Generic[T], frozen=True):
    item: T | UnsetType = UNSET


class Tree(Struct, frozen=True):
    children: tuple["Tree", ...]
    named: dict[str, "Tree"]


def machine_of(row, data=Data):
    return Machine("shelf", data=data, states=[State("full", rank=0, deadline=NO_DEADLINE)], edges=[row])


def event_of(kind):
    return defstruct("Put", [("item", kind)], bases=(Event,), module=__name__)


def shelf(kind):
    """Return a machine that stores values of this type in a list, and the event that brings one."""
    data, put = defstruct("Shelf", [("items", list[kind], [])], bases=(Data,), module=__name__), event_of(kind)
    return machine_of(edge(NEW, put, "full", apply=lambda d, e: replace(d, items=[e.item])), data), put


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Box[int], Box(7)),
        (Crate[int], Crate(7)),
        (Tray[int], Tray(7)),
        (Price, Price(7)),
        (Raw, Raw(b"\x07")),
        (Ext, Ext(1, b"a")),
        (Reading, Reading(math.nan)),
        (frozenset[float], frozenset({math.nan})),
    ],
    ids=["struct", "dataclass", "named tuple", "class variable", "Raw", "Ext", "NaN in attrs", "NaN in a set"],
)
def test_a_value_is_stored_and_restored(tmp_path, records_or_snapshot, kind, value):
    machine, put = shelf(kind)
    for is_first in (True, False, False):
        with Node("n", listen=None, machines=[machine], log=tmp_path / "log.db") as node:
            if is_first:
                node.submit(machine, "a", put(value))
            items = node.get(machine, "a").data.items
        assert [*map(type, items)] == [type(value)] and encode([*items]) == encode([value])


def test_a_change_to_an_enum_in_a_generic_struct_is_noticed(tmp_path):
    before, after = Enum("Size", "small large"), Enum("Size", "large small")
    machine, put = shelf(Box[Box[before]])
    with Node("n", listen=None, machines=[machine], log=tmp_path / "log.db") as node:
        node.submit(machine, "a", put(Box(Box(before.small))))
    with pytest.raises(LogError, match="stored values would change"):
        Node("n", listen=None, machines=[shelf(Box[Box[after]])[0]], log=tmp_path / "log.db")


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        (OpenBox[int], "OpenBox, which can be changed"),
        (Counter, "Counter, which can be changed"),
        (Square, "takes_self"),
    ],
)
def test_a_type_that_data_cannot_hold_is_refused(kind, why):
    with pytest.raises(DefinitionError, match=why):
        shelf(kind)


def test_replacing_a_default_of_unset_in_a_generic_struct_is_noticed(tmp_path):
    class Filled(Struct, Generic[T], frozen=True):
        item: T | UnsetType = 0

    machine, put = shelf(Patch[int])
    with Node("n", listen=None, machines=[machine], log=tmp_path / "log.db") as node:
        node.submit(machine, "a", put(Patch()))
    with pytest.raises(LogError, match="stored values would change"):
        Node("n", listen=None, machines=[shelf(Filled[int])[0]], log=tmp_path / "log.db")


def test_an_event_with_a_generic_struct_that_is_not_frozen_counts_as_mutable():
    put = event_of(OpenBox[int])
    assert machine_of(edge(NEW, put, "full")).mutable_events == (put,)


def test_data_must_be_a_class():
    with pytest.raises(DefinitionError, match=r"data= must be a subclass of Data, not .*Box\[int\]"):
        machine_of(edge(NEW, event_of(int), "full"), Box[int])


@pytest.mark.parametrize(("kind", "value"), [("NotImported", 7), (Patch[int], Patch())], ids=["annotation", "UNSET"])
def test_work_reaches_its_handler(kind, value):
    work, put, done = defstruct("Ship", [("item", kind)], bases=(Work,), module=__name__), event_of(int), []
    machine = machine_of(edge(NEW, put, "full", react=lambda *_: [work(value)]))
    with Node("n", listen=None, machines=[machine], effects={work: done.append}) as node:
        node.submit(machine, "a", put(1))
        assert [each.item for each in eventually(lambda: done)] == [value]


def test_events_of_a_recursive_type_can_be_drawn():
    machine, put = shelf(Tree)
    drawn = find(events(machine), lambda event: isinstance(event, put), settings=settings(derandomize=True))
    assert drawn.item == Tree((), {})
