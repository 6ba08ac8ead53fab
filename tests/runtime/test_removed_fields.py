"""Code that lacks a stored field, as after a rollback, loses none of its values."""

import sqlite3
from contextlib import closing

import msgspec
import pytest
from orders import Noted, Order, Paid, Placed, order_machine
from reopening import OPEN, opened

from kvratchet.events import LogError
from kvratchet.fsm import NEW, Data, Machine, Upgrade, edge

pytestmark = pytest.mark.usefixtures("records_or_snapshot")


class WithCoupon(Order):
    coupon: str = ""


def with_coupon(**options):
    return order_machine(WithCoupon, lambda _, e: WithCoupon(e.price, coupon="SAVE"), **options)


@pytest.mark.parametrize("log_gb", [1, 0.0001], ids=["from the records", "from a snapshot"])
@pytest.mark.parametrize("note", ["small", "large" * 300], ids=["stored whole", "stored as changes"])
def test_going_back_to_older_code_keeps_the_values_of_a_newer_field(tmp_path, log_gb, note):
    def run(machine, *events):
        with opened(machine, tmp_path / "shop.db", log_gb=log_gb) as node:
            for key, event in events:
                node.submit(machine, key, event)
            return {order.key: order.data for order in node.entities(machine)}

    run(with_coupon(), ("a", Placed()), ("idle", Placed()))
    for _ in range(2):
        run(order_machine(), ("b", Placed()), *[("a", Noted(note))] * 2, *[("nobody", Paid())] * 500)
    expected = {"a": WithCoupon(100, (note,) * 4, "SAVE"), "idle": WithCoupon(100, (), "SAVE"), "b": WithCoupon()}
    assert run(with_coupon()) == run(with_coupon()) == expected


def test_a_removed_field_is_not_taken_for_a_renamed_one_and_an_upgrade_erases_it(tmp_path):
    class WithGift(Order):
        gift: bool = False

    def data_of(machine):
        with opened(machine, tmp_path / "shop.db") as node:
            node.submit(machine, "a", Placed())
            return node.get(machine, "a").data

    assert [data_of(m) for m in (with_coupon(), order_machine(), order_machine(WithGift))][-1] == WithGift(100)
    erase = [Upgrade(data=lambda old: {name: value for name, value in old.items() if name != "coupon"})]
    data_of(order_machine(upgrades=erase))
    assert data_of(with_coupon(upgrades=erase)) == WithCoupon(100)


def test_a_large_removed_value_is_not_stored_with_every_event(tmp_path):
    new = order_machine(WithCoupon, lambda *_: WithCoupon(coupon="x" * 10_000))
    for machine, events in [(new, [Placed()]), (order_machine(), [Noted("")] * 100), (new, [])]:
        with opened(machine, tmp_path / "shop.db") as node:
            for event in events:
                node.submit(machine, "a", event)
    assert node.get(new, "a").data == WithCoupon(119, ("",) * 100, "x" * 10_000)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as db:
        assert db.execute("SELECT sum(length(payload)) FROM batches").fetchone()[0] < 50_000


def test_a_later_entity_under_a_key_gets_no_removed_values(tmp_path):
    with opened(new := with_coupon(max_tombstones=0), tmp_path / "shop.db") as node:
        node.submit(new, "a", Placed())
    with opened(old := order_machine(max_tombstones=0), tmp_path / "shop.db") as node:
        node.submit(old, "a", Paid())
        node.submit(old, "a", Placed())
    with opened(new, tmp_path / "shop.db") as node:
        assert node.get(new, "a").data == WithCoupon()


def cart(fields, kind, lines=None, **options):
    """Return a machine whose data holds structs with those fields. `Paid` sets it to `lines(Line)`."""
    line = msgspec.defstruct("Line", [(name, int, 0) for name in fields], bases=(Data,))
    data = msgspec.defstruct("Cart", [("lines", kind(line) | None, None)], bases=(Data,))
    step = edge(NEW, Paid, "open", apply=lambda *_: data(lines(line)))
    return Machine("m", data=data, states=[OPEN], edges=[step], **options)


class Cell(Data):
    x: int = 0


@pytest.mark.parametrize(
    ("kind", "lines"),
    [
        (lambda line: line, lambda line: line(1, 10)),
        (lambda line: tuple[line, ...], lambda line: (line(1, 10), line(1, 20))),
        (lambda line: dict[Cell, line], lambda line: {Cell(1): line(1, 10)}),
        (lambda line: dict[Cell, line], lambda line: {Cell(x): line(1, 10) for x in range(20)}),
    ],
)
def test_code_that_lacks_a_field_of_a_nested_struct_is_refused_and_loses_nothing(tmp_path, kind, lines):
    with opened(new := cart(["item", "discount"], kind, lines), tmp_path / "m.db") as node:
        node.submit(new, "a", Paid())
    with pytest.raises(LogError, match=r"has the field lines\.discount, which the class lacks"):
        opened(cart(["item"], kind), tmp_path / "m.db")
    with opened(new, tmp_path / "m.db") as again:
        assert again.get(new, "a") == node.get(new, "a")


def test_an_upgrade_erases_a_field_of_a_nested_struct(tmp_path):
    with opened(new := cart(["item", "discount"], lambda line: line, lambda line: line(1, 10)), tmp_path / "m.db") as n:
        n.submit(new, "a", Paid())
    erase = [Upgrade(data=lambda old: {"lines": {"item": old["lines"]["item"]}})]
    with opened(old := cart(["item"], lambda line: line, upgrades=erase), tmp_path / "m.db") as node:
        assert msgspec.to_builtins(node.get(old, "a").data) == {"lines": {"item": 1}}


def test_a_member_of_a_union_can_gain_a_field_that_another_has(tmp_path):
    def machine(*more):
        card = msgspec.defstruct("Card", [("ref", int, 7)], bases=(Data,), tag=True)
        cash = msgspec.defstruct("Cash", more, bases=(Data,), tag=True)
        return cart([], lambda _: tuple[card | cash, ...], lambda _: (card(), cash()))

    with opened(old := machine(), tmp_path / "m.db") as node:
        node.submit(old, "a", Paid())
    with opened(new := machine(("ref", int, 0)), tmp_path / "m.db") as node:
        assert [line.ref for line in node.get(new, "a").data.lines] == [7, 0]


def test_an_upgrade_lets_a_new_field_take_the_name_of_a_removed_one(tmp_path):
    class Reused(Order):
        coupon: float = 0

    erase = [Upgrade(data=lambda old: {name: value for name, value in old.items() if name != "coupon"})]
    for machine in (with_coupon(), order_machine(), order_machine(Reused, upgrades=erase)):
        with opened(machine, tmp_path / "shop.db") as node:
            node.submit(machine, "a", Placed())
    assert repr(node.get(machine, "a").data.coupon) == "0.0"


def test_a_field_comes_back_with_its_value_in_a_class_that_omits_defaults(tmp_path):
    def machine_with(*fields):
        data = msgspec.defstruct("Sparse", [(name, int, 0) for name in fields], bases=(Data,), omit_defaults=True)
        fill = edge(NEW, Paid, "open", apply=lambda *_: data(*range(1, len(fields) + 1)))
        return Machine("m", data=data, states=[OPEN], edges=[fill])

    with opened(machine := machine_with("a", "b"), tmp_path / "m.db") as node:
        node.submit(machine, "k", Paid())
    opened(machine_with("a"), tmp_path / "m.db").close()
    with opened(machine, tmp_path / "m.db") as node:
        assert node.get(machine, "k").data.b == 2
