"""History does not change when a machine's code does."""

import gzip
import re
import sqlite3
from contextlib import closing

import msgspec
import pytest
from helpers import ROOT
from orders import Noted, Order, Paid, Placed, order_machine
from reopening import OPEN, opened

from kvratchet.events import Event, LogError, read_log
from kvratchet.events.log.locations import open_log
from kvratchet.fsm import FAILED, NEW, STAY, Data, Machine, State, Upgrade, edge, replace
from kvratchet.fsm.engine import Engine
from kvratchet.runtime import Node
from kvratchet.runtime.core.recovery import Recovery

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

    with pytest.raises(LogError, match=r"has the field total, but InCents has cents instead\. .*Upgrade\(data="):
        opened(in_cents(), path)
    with pytest.raises(LogError, match=r"entity 'a' does not fit machine order: its upgrade raises KeyError\('totl'\)"):
        opened(in_cents(upgrades=[Upgrade(data=lambda old: old["totl"])]), path)
    machine = in_cents(upgrades=[Upgrade(data=lambda old: {"cents": 100 * old["total"], "notes": old["notes"]})])
    for _ in range(2):
        with opened(machine, path) as node:
            node.submit(machine, "b", Placed(5))
            assert [entity.data.cents for entity in node.entities(machine)] == [11_900, 5]
    with pytest.raises(LogError, match="the machine lacks upgrade number 1"):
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


def test_a_reader_that_lacks_an_upgrade_is_refused_at_once(path):
    opened(order_machine(upgrades=[Upgrade(data=dict)]), path).close()
    with pytest.raises(LogError, match="the machine lacks upgrade number 1"):
        next(read_log(path, machines=[order_machine()]))


def test_code_from_before_one_field_was_added_and_another_removed_is_told_what_to_add(tmp_path):
    def machine(*names):
        data = msgspec.defstruct("Fields", [(name, int, 0) for name in names], bases=(Data,))
        opening = edge(NEW, Paid, "open", apply=lambda *_: data(*range(1, len(names) + 1)))
        return Machine("m", data=data, states=[OPEN], edges=[opening])

    for key, names in enumerate([["old"], ["old", "new"], ["new"]]):
        with opened(code := machine(*names), tmp_path / "m.db") as node:
            node.submit(code, str(key), Paid())
    with pytest.raises(LogError, match=r"has the field new, .* older code, copy what it lacks"):
        opened(machine("old"), tmp_path / "m.db")
    with opened(code := machine("old", "new"), tmp_path / "m.db") as node:
        assert [(entity.data.old, entity.data.new) for entity in node.entities(code)] == [(1, 0), (1, 2), (0, 1)]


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


def test_retiring_an_event_leaves_those_whose_tags_begin_with_its_tag(path):
    machine = order_machine(upgrades=[Upgrade(retired_events="Place")])
    assert [record.event for record in read_log(path, machines=[machine])] == [Placed()]


def test_a_standby_notices_a_rebuild_by_the_same_code(path):
    opened(machine := dearer(), path).close()
    engine, recovery = Engine("shop", [machine]), Recovery()
    with closing(open_log(path, "read")) as log:
        recovery.begin(engine, log, "shop")
        recovery.replay_tail(engine, log, "shop")
        for rebuild in ([], [machine]):
            opened(machine, path, rebuild=rebuild).close()
            recovery.compared_at = None
            assert recovery.has_code_changed(engine, log, "shop") == bool(rebuild)
