"""History does not change when a machine's code does."""

import gzip
import multiprocessing
import random
import re
import sqlite3
from contextlib import closing
from copy import deepcopy
from dataclasses import make_dataclass
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum, StrEnum
from typing import NamedTuple
from zoneinfo import ZoneInfo

import changing_machine
import msgspec
import pytest
from helpers import ROOT
from orders import Noted, Order, Paid, Placed, order_machine

from kvratchet.events import Event, Failure, LogError, read_log
from kvratchet.fsm import FAILED, NEW, NO_DEADLINE, STAY, Data, Machine, State, Upgrade, edge, replace
from kvratchet.runtime import Node

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["kvratchet.runtime", "kvratchet.runtime.core.local_driver"])
OPEN = State("open", rank=0, deadline=NO_DEADLINE)


def in_process(*arguments):
    ours, theirs = PROCESSES.Pipe()
    (process := PROCESSES.Process(target=changing_machine.run, args=(*arguments, theirs))).start()
    theirs.close()
    result = ours.recv()
    process.join()
    return result


def edit(rng, code, number):
    """Make one random edit. Return the upgrade that it needs, if any."""
    extra = list(code.defaults)[1:]
    match rng.choice(
        ["tax", "apply", "guard", "defaults", "edge", "add", "add", "defaults", "remove", "rename", "retire"]
    ):
        case "tax":
            code.tax = rng.randrange(30)
        case "apply":
            code.doubles = not code.doubles
        case "guard":
            code.min_payment = rng.randrange(10)
        case "defaults":
            code.default_price, code.defaults = rng.randrange(9), {name: rng.randrange(9) for name in code.defaults}
        case "edge":
            code.can_cancel = not code.can_cancel
        case "add":
            code.defaults[f"field_{number}"] = rng.randrange(9)
        case "remove" if extra:
            del code.defaults[rng.choice(extra)]
        case "rename" if extra:
            code.defaults = changing_machine.renamed(old := rng.choice(extra), f"field_{number}", code.defaults)
            return "field", old, f"field_{number}"
        case "retire":
            old, code.waiting_state = code.waiting_state, f"waiting_{number}"
            return "state", old, code.waiting_state
    return None


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 40))])
def test_no_entity_reads_differently_after_random_edits_and_kills(tmp_path, seed):
    rng, code, known = random.Random(seed), changing_machine.Code(), {}
    for number in range(1, 16):
        before, upgrade = deepcopy(code), edit(rng, code, number)
        if upgrade is not None:
            kind, old, new = upgrade
            if any(kind == "field" or entity["state"] == old for entity in known.values()):
                assert "Upgrade(" in in_process(code, tmp_path / "shop.db", 0, 0, False)
            code.upgrades.append(upgrade)
            for key, entity in known.items():
                known[key] = changing_machine.renamed(old, new, entity) | (
                    {"state": new} if entity["state"] == old else {}
                )
        result = in_process(code, tmp_path / "shop.db", rng.random(), rng.choice([0, 20, 200]), rng.random() < 0.6)
        assert not isinstance(result, str), result
        found, left = result
        added = {} if upgrade else {name: value for name, value in code.defaults.items() if name not in before.defaults}
        removed = before.defaults.keys() - code.defaults.keys()
        assert found == {key: {n: v for n, v in e.items() if n not in removed} | added for key, e in known.items()}
        known = left
    assert next(read_log(tmp_path / "shop.db")).seq > 1 and known


def opened(machine, path, **options):
    return Node("shop", listen=None, machines=[machine], log=path, **options)


@pytest.fixture
def path(tmp_path):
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


NOON = datetime(2026, 1, 1, 12, tzinfo=timezone(timedelta(hours=2)))
Color = StrEnum("Color", "red")


@pytest.mark.parametrize("padding", [0, 2000], ids=["stored whole", "stored as changes"])
@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (datetime, [NOON, NOON + timedelta(1)]),
        (datetime, [datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"))]),
        (float, [1, 2]),
        (Decimal, [1, 2, Decimal("NaN")]),
        (str, ["", Color.red]),
        (tuple[float, ...], [(1,), (1, 2), (3, 1, 2)]),
        (list[datetime], [[], [NOON]]),
        (dict[str, datetime], [{"a": NOON}, {"a": NOON, "b": NOON}]),
        (dict[float, int], [{}, {1: 1}, {1: 1, 2: 2}]),
        (frozenset[float], [{1}, {1, 2}]),
    ],
)
def test_data_looks_the_same_before_and_after_a_restart(tmp_path, padding, kind, values):
    data = msgspec.defstruct("Holder", [("field", kind, None), ("pad", str, "x" * padding)], bases=(Data,))
    step = edge((NEW, "open"), Placed, "open", apply=lambda old, e: replace(old, field=values[e.price]))
    with opened(machine := Machine("m", data=data, states=[OPEN], edges=[step]), tmp_path / "m.db") as node:
        for index in range(len(values)):
            node.submit(machine, "a", Placed(index))
    with opened(machine, tmp_path / "m.db") as again:
        assert repr(again.get(machine, "a")) == repr(node.get(machine, "a")) and node.get(machine, "a").state == "open"


def test_defaults_and_the_names_of_states_look_the_same_before_and_after_a_restart(tmp_path):
    class Defaults(Data):
        at: datetime = NOON
        share: float = 1

    machine = Machine("m", data=Defaults, states=[State(Color.red, final=True)], edges=[edge(NEW, Paid, Color.red)])
    with opened(machine, tmp_path / "m.db") as node:
        node.submit(machine, "a", Paid())
    with opened(machine, tmp_path / "m.db") as again:
        assert repr(again.get(machine, "a")) == repr(node.get(machine, "a"))


@pytest.mark.parametrize("failure", [Failure(404, "not found"), Failure("declined", ValueError())])
def test_a_failure_that_does_not_fit_its_annotations_does_not_damage_the_log(tmp_path, failure):
    machine = Machine("m", states=[], edges=[edge(NEW, Paid, FAILED, failure=lambda *_: failure)])
    with opened(machine, tmp_path / "m.db") as node:
        node.submit(machine, "a", Paid())
    with opened(machine, tmp_path / "m.db") as node:
        assert "does not fit its annotations" in node.get(machine, "a").failure.message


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


def holding(kind, value, **config):
    """Return a machine whose data has one field of that type, and whose opening edge sets it."""
    data = msgspec.defstruct("Holder", [("field", kind, None)], bases=(Data,), **config)
    return Machine("m", data=data, states=[OPEN], edges=[edge(NEW, Paid, "open", apply=lambda *_: data(value))])


def price(*fields):
    kind = NamedTuple("Price", [(name, int) for name in fields])
    return holding(kind | None, kind(*range(len(fields))))


def size(names):
    kind = Enum("Size", names)
    return holding(kind | None, kind.large)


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
def test_a_change_that_would_alter_a_stored_value_is_refused(tmp_path, old, new, message):
    with opened(old, tmp_path / "m.db") as node:
        node.submit(old, "a", Paid())
    with pytest.raises(LogError, match=re.escape(message) + ".*Upgrade"):
        opened(new, tmp_path / "m.db")
    with opened(old, tmp_path / "m.db") as again:
        assert again.get(old, "a") == node.get(old, "a")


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
