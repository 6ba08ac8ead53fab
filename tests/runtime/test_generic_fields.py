"""A field whose type is a generic class with arguments, such as `Box[int]`, is treated like any other."""

from dataclasses import dataclass
from enum import Enum
from typing import Generic, NamedTuple, TypeVar

import pytest
from msgspec import Struct, defstruct

from kvratchet.events import Event, LogError
from kvratchet.fsm import NEW, NO_DEADLINE, Data, DefinitionError, Machine, State, edge, replace
from kvratchet.runtime import Node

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


def shelf(kind):
    """Return a machine that stores one value of this type, and the event that brings the value."""
    put = defstruct("Put", [("box", kind)], bases=(Event,), module=__name__)
    data = defstruct("Shelf", [("box", kind | None, None)], bases=(Data,), module=__name__)
    rows = [edge(NEW, put, "full", apply=lambda data, event: replace(data, box=event.box))]
    return Machine("shelf", data=data, states=[State("full", rank=0, deadline=NO_DEADLINE)], edges=rows), put


@pytest.mark.parametrize("kind", [Box, Crate, Tray])
def test_it_is_stored_and_restored(tmp_path, records_or_snapshot, kind):
    machine, put = shelf(kind[int])
    with Node("n", listen=None, machines=[machine], log=tmp_path / "log.db") as node:
        node.submit(machine, "a", put(kind(7)))
    with Node("n", listen=None, machines=[machine], log=tmp_path / "log.db") as node:
        assert node.get(machine, "a").data.box == kind(7)


def test_a_change_to_an_enum_in_it_is_noticed(tmp_path):
    before, after = Enum("Size", "small large"), Enum("Size", "large small")
    machine, put = shelf(Box[Box[before]])
    with Node("n", listen=None, machines=[machine], log=tmp_path / "log.db") as node:
        node.submit(machine, "a", put(Box(Box(before.small))))
    with pytest.raises(LogError, match="stored values would change"):
        Node("n", listen=None, machines=[shelf(Box[Box[after]])[0]], log=tmp_path / "log.db")


def test_it_must_be_frozen_to_be_in_data():
    with pytest.raises(DefinitionError, match="holds a OpenBox, which can be changed in place"):
        shelf(OpenBox[int])
