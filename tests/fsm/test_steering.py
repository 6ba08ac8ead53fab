"""`core_rules_test` reaches guarded edges, reports the others, and checks a user's invariants."""

import datetime
import decimal
import re
import uuid
import warnings
from typing import Annotated

import msgspec
import pytest
from hypothesis import Phase, given, settings

from kvratchet.events import Event
from kvratchet.fsm import NEW, NO_DEADLINE, STAY, Data, Expired, Machine, State, edge, replace
from kvratchet.sim.testing import core_rules_test, events

LIMIT = decimal.Decimal("250.50")


class Placed(Event):
    currency: str
    price: decimal.Decimal


class Paid(Event):
    amount: decimal.Decimal
    code: str


class Order(Data):
    due: decimal.Decimal = decimal.Decimal(0)
    tries: int = 0


def is_staff(code):
    return code == "STAFF-2024"


def order_machine(*rows):
    return Machine(
        "order",
        data=Order,
        states=[
            State("open", rank=0, deadline=60),
            State("late", rank=1, deadline=NO_DEADLINE),
            State("paid", final=True),
        ],
        edges=[
            *rows,
            edge(NEW, Placed, "open", when=lambda _, e: e.price >= LIMIT, apply=lambda _, e: Order(e.price + 7)),
            edge(
                "open",
                Expired,
                "open",
                when=lambda order, _: order.tries < 5,
                apply=lambda o, _: replace(o, tries=o.tries + 1),
            ),
            edge("open", Expired, "late"),
            edge("late", Paid, "paid", when=lambda order, e: e.amount == order.due and is_staff(e.code)),
        ],
    )


def run(machine, **options):
    case = core_rules_test(machine, **options).TestCase
    case.settings = settings(case.settings, max_examples=5, derandomize=True, phases=[Phase.generate])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        case().runTest()
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


def test_edges_behind_constants_the_entitys_data_and_a_count_are_all_reached():
    assert run(order_machine()) == []


@pytest.mark.parametrize(
    "row",
    [
        edge(NEW, Placed, "open", when=lambda _, e: e.currency == "EUR", apply=lambda *_: 1 / 0),
        edge("late", Placed, STAY, apply=lambda order, e: 1 / 0 if e.currency == "EUR" else order),
    ],
)
def test_an_exception_behind_a_constant_is_found(row):
    with pytest.raises(AssertionError, match=r"ZeroDivisionError.* at .*test_steering\.py:\d+"):
        run(order_machine(row))


def test_an_exception_that_the_library_raises_is_placed_at_the_users_line():
    class Basket(Data):
        items: list[str] = msgspec.field(default_factory=list)

    row = edge(NEW, Paid, "paid", apply=lambda basket, _: basket.items.append("pen"))
    with pytest.raises(AssertionError, match=r"cannot be changed in place.* at \S*test_steering\.py:\d+"):
        run(Machine("basket", data=Basket, states=[State("paid", final=True)], edges=[row]))


def test_an_edge_that_is_never_taken_is_reported():
    row = edge("open", Paid, "paid", when=lambda order, _: order.tries < 0)
    assert run(order_machine(row)) == ["the test of machine order never took: edges[0], open --Paid--> paid"]


def test_a_broken_invariant_is_reported_first_and_then_only_the_steps_that_break_it():
    def few_tries(order):
        return order.data.tries < 4

    with pytest.raises(AssertionError, match=r"^the invariant few_tries does not hold for .*tries=4") as failure:
        run(order_machine(), invariants=[few_tries])
    assert re.findall(r"\d\. (Submit \w+|\w+)", str(failure.value)) == ["Submit Placed", *["Wait"] * 4]
    assert str(failure.value).count("open --Expired--> open") == 4
    assert failure.value.__context__ is None and not hasattr(failure.value, "__notes__")


class Everything(Event):
    price: decimal.Decimal
    length: datetime.timedelta
    at: Annotated[datetime.datetime, msgspec.Meta(tz=True)]
    opens: datetime.time
    day: datetime.date
    id: uuid.UUID
    buffer: bytearray
    view: memoryview
    raw: msgspec.Raw
    extension: msgspec.msgpack.Ext
    tags: Annotated[set[str], msgspec.Meta(min_length=4)]
    counts: Annotated[dict[str, int], msgspec.Meta(min_length=3, max_length=3)]
    nothing: Annotated[str, msgspec.Meta(max_length=0)]


EVERYTHING = Machine("m", states=[State("done", final=True)], edges=[edge(NEW, Everything, "done")])


@settings(derandomize=True, deadline=None)
@given(events(EVERYTHING))
def test_every_type_that_a_log_can_hold_has_a_strategy(event):
    copy = EVERYTHING.codec.read_back(event)
    if isinstance(event, Everything):  # msgspec 0.19 gives back a view that does not equal the original.
        copy = replace(copy, view=event.view)
    assert copy == event


def test_an_invariant_may_return_any_false_value():
    with pytest.raises(AssertionError, match="does not hold"):
        run(order_machine(), invariants=[lambda _: 0])


def test_a_guard_on_a_timedelta_is_passed():
    class Extended(Event):
        by: datetime.timedelta

    row = edge("open", Extended, STAY, when=lambda _, event: event.by == datetime.timedelta(days=30))
    assert run(order_machine(row)) == []
