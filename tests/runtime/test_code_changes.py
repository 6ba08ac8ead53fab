"""History does not change when a machine's code does."""

import gzip
import re
import sqlite3
from contextlib import closing
from dataclasses import make_dataclass
from enum import Enum
from typing import NamedTuple

import msgspec
import pytest
from helpers import ROOT
from orders import Noted, Order, Paid, Placed, order_machine
from reopening import OPEN, opened

from kvratchet.events import Event, LogError, read_log
from kvratchet.fsm import FAILED, NEW, STAY, Data, DefinitionError, Machine, State, Upgrade, edge, replace
from kvratchet.runtime import Node

pytestmark = pytest.mark.usefixtures("records_or_snapshot")


@pytest.fixture
def path(tmp_path, records_or_snapshot):
    """A log with one order for 119."""
    with opened(machine := order_machine(), tmp_path / "shop.db") as node:
        node.submit(machine, "a", Placed())
    return tmp_path / "shop.db"


def test_new_code_applies_only_to_new_events(path):
    with opened(machine := order_machine(place=lambda _, e: Order(e.price * 121 // 100)), path) as node:
        node.submit(machine, "b", Placed())
        assert [entity.data.total for entity in node.entities(machine)] == [119, 121]


def test_an_event_is_stored_with_its_defaults(path):
    assert [record.event for record in read_log(path)] == [{"@": "Placed", "price": 100}]


class InCents(Data):
    cents: int = 0
    notes: tuple[str, ...] = ()


def test_an_upgrade_converts_each_entity_once(path):
    def in_cents(**options):
        return order_machine(InCents, lambda _, e: InCents(e.price), **options)

    with pytest.raises(LogError, match=r"has the field total, but InCents has cents instead; .*Upgrade\(data="):
        opened(in_cents(), path)
    with pytest.raises(LogError, match=r"entity 'a' does not fit machine order: its upgrade raises KeyError\('totl'\)"):
        opened(in_cents(upgrades=[Upgrade(data=lambda old: old["totl"])]), path)
    machine = in_cents(upgrades=[Upgrade(data=lambda old: {"cents": 100 * old["total"], "notes": old["notes"]})])
    for _ in range(2):
        with opened(machine, path) as node:
            node.submit(machine, "b", Placed(5))
            assert [entity.data.cents for entity in node.entities(machine)] == [11_900, 5]
    with pytest.raises(LogError, match="the log has had 1 upgrades, but the machine lists 0"):
        opened(in_cents(), path)


def test_a_renamed_field_of_a_nested_struct_is_noticed(tmp_path):
    def machine(name):
        line = msgspec.defstruct("Line", [(name, int, 0)], bases=(Data,))
        data = msgspec.defstruct("Cart", [("lines", tuple[line, ...], ())], bases=(Data,))
        return Machine(
            "m", data=data, states=[OPEN], edges=[edge(NEW, Paid, "open", apply=lambda *_: data((line(3),)))]
        )

    with opened(old := machine("count"), tmp_path / "m.db") as node:
        node.submit(old, "a", Paid())
    with pytest.raises(LogError, match=r"has the field lines\.count, but Cart has lines\.quantity"):
        opened(machine("quantity"), tmp_path / "m.db")


def test_old_events_are_read_through_upgrades_and_a_retired_one_stays_a_dict(path):
    class Ordered(Event):
        cents: int = 0

    def machine(*upgrades):
        return Machine("order", data=Order, states=[OPEN], edges=[edge(NEW, Ordered, "open")], upgrades=upgrades)

    def convert(event):
        return {"@": "Ordered", "cents": 100 * event["price"]} if event["@"] == "Placed" else event

    with opened(old := order_machine(), path) as node:
        node.submit(old, "a", Noted("gift"))
    with pytest.raises(LogError, match=r"record 1 of shop does not fit machine order: .*Upgrade\(event="):
        list(read_log(path, machines=[machine()]))
    new = machine(Upgrade(event=convert, retired_events=["Noted"]))
    with opened(new, path) as node:
        node.submit(new, "b", Ordered(7))
    events = [record.event for record in read_log(path, machines=[new])]
    assert events == [Ordered(10_000), {"@": "Noted", "note": "gift"}, Ordered(7)]


@pytest.mark.parametrize("before", [(), ("a",), ("a", "b")])
@pytest.mark.parametrize("after", [(), ("a",), ("c",), ("a", "b")])
def test_an_entity_has_the_parents_that_its_state_has_now(tmp_path, before, after):
    def inside(parents):
        state = OPEN
        for name in reversed(parents):
            state = State(name, deadline=60, children=[state])
        return Machine("m", states=[state], edges=[edge(NEW, Paid, "open")])

    with opened(machine := inside(before), tmp_path / "m.db") as node:
        node.submit(machine, "a", Paid())
    with opened(machine := inside(after), tmp_path / "m.db") as node:
        assert tuple(name for name, _, _ in node.get(machine, "a").parents) == after


def test_a_finished_entity_is_refused_if_its_state_is_no_longer_final(tmp_path):
    with opened(
        Machine("m", states=[State("open", final=True)], edges=[edge(NEW, Paid, "open")]), tmp_path / "m.db"
    ) as node:
        node.submit("m", "a", Paid())
    with pytest.raises(LogError, match="no longer final"):
        opened(Machine("m", states=[OPEN], edges=[edge(NEW, Paid, "open")]), tmp_path / "m.db")


@pytest.mark.parametrize("target", ["done", FAILED])
def test_a_state_can_be_retired_into_a_final_one(path, target):
    rows, upgrades = [edge(NEW, Placed, "done")], [Upgrade(states={"open": target})]
    machine = Machine("order", data=Order, states=[State("done", final=True)], edges=rows, upgrades=upgrades)
    for _ in range(2):
        with opened(machine, path) as node:
            [order] = node.entities(machine, state=target)
            assert (order.data.total, order.failure and order.failure.code) == (
                119,
                "retired" if target == FAILED else None,
            )
            assert "a" in node._host.engine.store(machine).tombstones


@pytest.mark.parametrize(("before", "after"), [(1, 100), (100, 1)])
def test_the_limit_on_tombstones_may_change(tmp_path, before, after):
    with opened(machine := order_machine(max_tombstones=before), tmp_path / "shop.db") as node:
        for key in "abca":
            node.submit(machine, key, Placed())
            node.submit(machine, key, Paid())
        node.submit(machine, "b", Placed(200))
        still_open = node.entities(machine, state="open")
    with opened(machine := order_machine(max_tombstones=after), tmp_path / "shop.db") as node:
        assert node.entities(machine, state="open") == still_open
        assert 1 <= len(node.entities(machine, state="paid")) <= after


def test_the_log_grows_in_step_with_data_that_grows(tmp_path):
    class Cart(Data):
        items: list[str] = []  # noqa: RUF012
        prices: dict[str, int] = {}  # noqa: RUF012

    def add(cart, event):
        return replace(cart, items=[*cart.items, event.note], prices={**cart.prices, event.note: 1})

    rows = [edge(NEW, Placed, "open"), edge("open", Noted, STAY, apply=add)]
    with opened(machine := Machine("cart", data=Cart, states=[OPEN], edges=rows), tmp_path / "c.db") as node:
        node.submit(machine, "a", Placed())
        for number in range(2000):
            node.submit(machine, "a", Noted(f"item-{number}"))
        cart = node.get(machine, "a")
    with closing(sqlite3.connect(tmp_path / "c.db")) as db:
        assert db.execute("SELECT sum(length(payload)) FROM batches").fetchone()[0] < 2000 * 200
    with opened(machine, tmp_path / "c.db") as node:
        assert node.get(machine, "a") == cart


@pytest.fixture
def format_1(tmp_path):
    (tmp_path / "old.db").write_bytes(gzip.decompress((ROOT / "tests/logs/orders-format-1.db.gz").read_bytes()))
    return tmp_path / "old.db"


def totals(machine, path):
    with opened(machine, path) as node:
        return {order.key: (order.state, order.data.total, order.data.notes) for order in node.entities(machine)}


class DearerOrder(Data):
    total: int = 121
    notes: tuple[str, ...] = ()


def dearer(**options):
    return order_machine(DearerOrder, lambda _, e: DearerOrder(e.price * 121 // 100), **options)


def test_a_log_of_format_1_opens_whole_and_is_then_safe_from_new_code(format_1):
    records = list(read_log(format_1))
    expected = {"early": ("open", 119, ("fragile",)), "late": ("paid", 238, ())}
    assert totals(order_machine(), format_1) == expected == totals(dearer(), format_1)
    assert list(read_log(format_1)) == records


def test_a_log_of_format_1_refuses_new_code_until_the_machine_accepts_it(format_1):
    with pytest.raises(LogError, match="Open the log once with that code") as refusal:
        totals(dearer(), format_1)
    accepts = re.findall(r"accepts=\['(\w+)'\]", str(refusal.value))
    assert totals(dearer(accepts=accepts), format_1) == totals(dearer(), format_1) != {}


def holding(kind, value, **options):
    """Return a machine whose data has one field of that type, and whose opening edge sets it."""
    data = msgspec.defstruct("Holder", [("field", kind, None)], bases=(Data,))
    return Machine(
        "m", data=data, states=[OPEN], edges=[edge(NEW, Paid, "open", apply=lambda *_: data(value))], **options
    )


def price(*fields):
    kind = NamedTuple("Price", [(name, int) for name in fields])
    return holding(kind | None, kind(*range(len(fields))))


def size(names, **options):
    kind = Enum("Size", names)
    return holding(kind | None, kind.large, **options)


def tax(default, **config):
    kind = msgspec.defstruct("Tax", [("percent", int | msgspec.UnsetType, default)], frozen=True, **config)
    return holding(kind | None, kind())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (price("net", "tax"), price("tax", "net"), "the position of data.field.net was 0, and is now 1"),
        (size("small large"), size("small medium large"), "the value of large in data.field was 2, and is now 3"),
        (tax(19, omit_defaults=True), tax(21, omit_defaults=True), "default of data.field.percent was 19"),
        (tax(msgspec.UNSET), tax(21), "default of data.field.percent was UNSET"),
        (holding(list[int] | None, [1, 1]), holding(set[int] | None, None), "field of its data would not read as"),
    ],
)
@pytest.mark.parametrize("upgrades", [[], [Upgrade(states={"old": "open"})], [Upgrade(data=dict)]])
def test_a_change_that_would_alter_a_stored_value_is_refused(tmp_path, old, new, message, upgrades):
    new = Machine("m", data=type(new.initial_data), states=[OPEN], edges=[edge(NEW, Paid, "open")], upgrades=upgrades)
    with opened(old, tmp_path / "m.db") as node:
        node.submit(old, "a", Paid())
    with pytest.raises(LogError, match=re.escape(message) + ".*Upgrade"):
        opened(new, tmp_path / "m.db")
    with opened(old, tmp_path / "m.db") as again:
        assert again.get(old, "a") == node.get(old, "a")


def test_an_upgrade_that_names_a_changed_field_converts_it(tmp_path):
    def renumbered(named):
        upgrade = Upgrade(data=lambda data: {"field": data["field"] + 1}, changed_fields=named)
        return size("small medium large", upgrades=[upgrade])

    with opened(old := size("small large"), tmp_path / "m.db") as node:
        node.submit(old, "a", Paid())
    with pytest.raises(LogError, match=re.escape("changed_fields=['data.field']")):
        opened(renumbered(["data.fie"]), tmp_path / "m.db")
    for _ in range(2):
        with opened(new := renumbered("data.field"), tmp_path / "m.db") as node:
            assert node.get(new, "a").data.field.name == "large"


def sized(names, *upgrades):
    """Return a machine whose event `Sized` has an enum with these members, or has no field if there are none."""
    event = msgspec.defstruct("Sized", [("size", Enum("Size", names))] if names else [], bases=(Event,))
    return Machine("m", states=[OPEN], edges=[edge(NEW, event, "open")], upgrades=upgrades)


def renumbered_event(named="Sized.size"):
    upgrade = Upgrade(data=dict, event=lambda event: event | {"size": event["size"] + 1}, changed_fields=named)
    return sized("small medium large", upgrade)


@pytest.fixture
def large_event(tmp_path, records_or_snapshot):
    """A log with one event, whose size is `large`, with the value 2."""
    with opened(machine := sized("small large"), tmp_path / "m.db") as node:
        event = next(kind for kind in machine.events if kind.__name__ == "Sized")
        node.submit(machine, "a", event(event.__annotations__["size"].large))
    return tmp_path / "m.db"


def without_sized(*upgrades):
    return Machine("m", states=[OPEN], edges=[edge(NEW, Paid, "open")], upgrades=upgrades)


@pytest.mark.parametrize(
    "between",
    [sized("small large"), sized("small"), sized(""), without_sized()],
    ids=["same code", "without the member", "without the field", "without the event"],
)
def test_a_renumbered_enum_of_an_event_needs_an_upgrade_that_names_it(large_event, between):
    for _ in range(2):
        opened(between, large_event).close()
    advice, unconverted = (
        re.escape("with event=, and give it changed_fields=['Sized.size']"),
        sized("small medium large"),
    )
    with pytest.raises(LogError, match=advice):
        opened(renumbered_event("data.size"), large_event)
    with pytest.raises(LogError, match=advice):
        opened(unconverted, large_event, rebuild=[unconverted])
    with pytest.raises(LogError, match=advice):
        next(read_log(large_event, machines=[unconverted]))
    for _ in range(2):
        opened(new := renumbered_event(), large_event).close()
        assert [record.event.size.name for record in read_log(large_event, machines=[new])] == ["large"]


def test_a_rebuild_keeps_the_enum_values_of_old_events(large_event):
    opened(between := sized(""), large_event, rebuild=[between]).close()
    with pytest.raises(LogError, match=r"the value of large in Sized\.size was 2, and is now 3"):
        opened(sized("small medium large"), large_event)


def test_an_enum_that_comes_back_needs_no_conversion_if_its_events_were_retired(large_event):
    opened(without_sized(retire := Upgrade(retired_events="Sized")), large_event).close()
    with pytest.raises(LogError, match="give dict as the function"):
        opened(sized("small medium large", retire), large_event)
    new = sized("small medium large", retire, Upgrade(event=dict, changed_fields="Sized.size"))
    opened(new, large_event).close()
    assert [record.event for record in read_log(large_event, machines=[new])] == [{"@": "Sized", "size": 2}]


def test_a_reader_that_lacks_an_upgrade_is_refused_at_once(path):
    opened(order_machine(upgrades=[Upgrade(data=dict)]), path).close()
    with pytest.raises(LogError, match="the log has had 1 upgrades, but the machine lists 0"):
        next(read_log(path, machines=[order_machine()]))


@pytest.mark.parametrize("named", ["size", "data.", 1])
def test_a_changed_field_is_named_with_what_it_belongs_to(named):
    with pytest.raises(DefinitionError, match=r"'data\.size' or 'Placed\.size', not "):
        Upgrade(data=dict, event=dict, changed_fields=[named])


def test_older_code_that_lacks_an_enum_member_or_a_state_is_told_to_copy_it(tmp_path):
    with opened(new := size("small large"), tmp_path / "m.db") as node:
        node.submit(new, "a", Paid())
    other_state = Machine(
        "m", data=type(new.initial_data), states=[State("b", rank=0, deadline=1)], edges=[edge(NEW, Paid, "b")]
    )
    for old in (holding(Enum("Size", "small") | None, None), other_state):
        with pytest.raises(LogError, match="going back to older code, copy what it lacks from the newer code"):
            opened(old, tmp_path / "m.db")


def test_events_are_read_though_the_data_needs_an_upgrade(tmp_path):
    with opened(old := size("small large"), tmp_path / "m.db") as node:
        node.submit(old, "a", Paid())
    assert [record.event for record in read_log(tmp_path / "m.db", machines=[size("small medium large")])] == [Paid()]


@pytest.mark.parametrize(("named", "given", "needed"), [("data.size", "event", "data"), ("Paid.size", "data", "event")])
def test_a_changed_field_needs_the_function_that_converts_it(named, given, needed):
    with pytest.raises(DefinitionError, match=f"'{named}' in changed_fields needs {needed}="):
        Upgrade(**{given: dict}, changed_fields=[named])


def test_code_from_before_one_field_was_added_and_another_removed_is_told_what_to_add(tmp_path):
    def machine(*names):
        data = msgspec.defstruct("Fields", [(name, int, 0) for name in names], bases=(Data,))
        opening = edge(NEW, Paid, "open", apply=lambda *_: data(*range(1, len(names) + 1)))
        return Machine("m", data=data, states=[OPEN], edges=[opening])

    for key, names in enumerate([["old"], ["old", "new"], ["new"]]):
        with opened(code := machine(*names), tmp_path / "m.db") as node:
            node.submit(code, str(key), Paid())
    with pytest.raises(LogError, match=r"has the field new, .* and no upgrade made the field new, add it"):
        opened(machine("old"), tmp_path / "m.db")
    with opened(code := machine("old", "new"), tmp_path / "m.db") as node:
        assert [(entity.data.old, entity.data.new) for entity in node.entities(code)] == [(1, 0), (1, 2), (0, 1)]


def test_a_removed_field_cannot_come_back_with_another_meaning(tmp_path):
    with opened(old := size("small large"), tmp_path / "m.db") as node:
        node.submit(old, "a", Paid())
    for key in "bc":
        with opened(without := Machine("m", states=[OPEN], edges=[edge(NEW, Paid, "open")]), tmp_path / "m.db") as node:
            node.submit(without, key, Paid())
    with pytest.raises(LogError, match=r"the value of large in data\.field was 2, and is now 3"):
        opened(size("small medium large"), tmp_path / "m.db")
    with opened(old, tmp_path / "m.db") as node:
        assert node.get(old, "a").data.field.name == "large"


def test_an_upgrade_may_not_lose_a_field_by_mistake(path):
    with pytest.raises(LogError, match="its upgrade leaves out the field total"):
        opened(order_machine(upgrades=[Upgrade(data=lambda old: {"notes": []})]), path)


def test_a_new_field_is_refused_while_it_could_not_be_stored(path):
    class Taxed(Order):
        percent: int = 19

    other = Machine("other", states=[OPEN], edges=[edge(NEW, Paid, "open")])
    with Node("shop", listen=None, machines=[order_machine(), other], log=path) as node:
        node.submit(other, "a", Paid())
    with pytest.raises(LogError, match="needs all of the log's machines in machines=; add other"):
        opened(order_machine(Taxed), path)


def test_a_field_that_is_added_to_a_dataclass_keeps_its_first_default(tmp_path):
    seen = []
    for fields in ([], [("percent", int, 19)], [("percent", int, 21)]):
        kind = make_dataclass("Tax", fields, frozen=True)
        with opened(machine := holding(kind | None, kind()), tmp_path / "m.db") as node:
            node.submit(machine, "a", Paid())
            seen.append(getattr(node.get(machine, "a").data.field, "percent", None))
    assert seen == [None, 19, 19]
