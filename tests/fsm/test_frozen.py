"""Entities share nothing mutable, and a change in place raises."""

import copy
import heapq
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import pytest

from kvratchet.events import Event, read_log
from kvratchet.fsm import NEW, NO_DEADLINE, STAY, Data, DefinitionError, Machine, State, edge, replace
from kvratchet.runtime import Node


class Opened(Event):
    pass


class Added(Event):
    items: list[str]


class Pair(NamedTuple):
    tags: set[str]


@dataclass(frozen=True)
class Box:
    pairs: tuple[Pair, ...] = ()


class Cart(Data):
    items: list[str] = []  # noqa: RUF012
    boxes: dict[str, list[Box]] = {}  # noqa: RUF012
    anything: Any = None


def carts(apply, react=None, data=Cart):
    edges = [edge(NEW, Opened, "open"), edge("open", Added, STAY, apply=apply, react=react)]
    return Machine("cart", data=data, states=[State("open", rank=0, deadline=NO_DEADLINE)], edges=edges)


def filled(node, machine):
    for key in "ab":
        node.submit(machine, key, Opened())
    node.submit(machine, "a", Added(["pen"]))
    return node.get(machine, "a"), node.get(machine, "b")


def add(cart, event):
    return replace(cart, items=cart.items + event.items, boxes=cart.boxes | {"x": [Box((Pair({"t"}),))]})


@pytest.mark.parametrize(
    "machine",
    [
        carts(lambda cart, event: cart.items.extend(event.items) or cart),
        carts(lambda cart, event: event.items.clear() or cart),
        carts(add, lambda cart, _: cart.data.items.clear() or ()),
    ],
    ids=["data in apply", "the event in apply", "data in react"],
)
def test_a_function_that_changes_a_list_in_place_fails_its_entity_and_no_other_sees_it(machine, tmp_path):
    with Node("n", machines=[machine], log=tmp_path / "n.db") as node:
        a, b = filled(node, machine)
    assert a.state == "failed" and "cannot be changed in place" in a.failure.message and b.data == Cart()
    assert {"@": "Added", "items": ["pen"]} in [record.event for record in read_log(tmp_path / "n.db")]


@pytest.mark.parametrize("log_gb", [1, 0.0001], ids=["from the records", "from a snapshot"])
def test_data_is_read_only_at_any_depth_and_after_a_restart_and_its_copies_are_plain(tmp_path, log_gb, caplog):
    machine = carts(add)
    options = {"machines": [machine], "log": tmp_path / "n.db", "log_gb": log_gb}
    with Node("n", **options) as node:
        live = filled(node, machine)[0].data
        for _ in range(1000):
            node.submit(machine, "b", Opened())
    with Node("n", **options) as node:
        reopened = node.get(machine, "a").data
    assert live == reopened == Cart(["pen"], {"x": [Box((Pair({"t"}),))]}) and not caplog.text
    for cart in (live, reopened):
        for change in (cart.items.sort, cart.boxes.clear, cart.boxes["x"].pop, cart.boxes["x"][0].pairs[0].tags.pop):
            with pytest.raises(TypeError, match="cannot be changed in place"):
                change()
        copy.deepcopy(cart.boxes)["x"][0].pairs[0].tags.pop()
        assert type(cart.items.copy()) is type(copy.copy(cart.items)) is list and "ReadOnly" not in repr(cart)


def test_large_data_stays_read_only_when_only_its_changes_are_stored():
    def grow(cart, event):
        return replace(cart, items=cart.items + event.items, boxes=cart.boxes | {event.items[0]: []}, anything=[[1]])

    with Node("n", listen=None, machines=[machine := carts(grow)]) as node:
        for event in (Opened(), Added(["large" * 300]), Added(["pen"])):
            node.submit(machine, "a", event)
        cart = node.get(machine, "a").data
    for container in (cart.items, cart.boxes, cart.boxes["pen"], cart.anything[0]):
        with pytest.raises(TypeError, match="cannot be changed in place"):
            container.clear()


def test_an_entity_does_not_share_a_list_with_the_code_that_gave_it():
    defaults = ["bag"]
    with Node("n", machines=[machine := carts(lambda cart, _: replace(cart, items=defaults))]) as node:
        filled(node, machine)
        defaults.append("later")
        assert node.get(machine, "a").data.items == ["bag"]


@dataclass
class Line:
    notes: list[str] = field(default_factory=list)


class Row(msgspec.Struct):
    price: int = 0


@pytest.mark.parametrize("kind", [Line, Row, bytearray])
def test_what_cannot_be_made_read_only_is_refused_when_the_machine_is_defined(kind):
    class Order(Data):
        lines: dict[str, tuple[kind, ...]] | None = None

    with pytest.raises(DefinitionError, match=f"Order holds a {kind.__name__}, which can be changed in place"):
        carts(None, data=Order)


@pytest.mark.parametrize("value", [Line(), Counter(), bytearray()])
def test_what_cannot_be_made_read_only_is_refused_when_it_is_put_in_an_entity(value):
    with Node("n", machines=[machine := carts(lambda cart, _: replace(cart, anything=[value]))]) as node:
        assert f"cannot hold a {type(value).__name__}" in filled(node, machine)[0].failure.message


def test_heapq_which_bypasses_a_lists_methods_is_noticed_and_reaches_no_other_entity():
    machine = carts(lambda cart, event: heapq.heappush(cart.items, *event.items) or cart)
    with Node("n", machines=[machine]) as node:
        changed, other = filled(node, machine)
    assert "in place" in changed.failure.message and other.data.items == []
