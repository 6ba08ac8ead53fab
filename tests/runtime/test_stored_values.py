"""An entity looks the same before and after a restart."""

from datetime import datetime, timedelta, timezone
from decimal import Decimal
from enum import StrEnum
from zoneinfo import ZoneInfo

import msgspec
import pytest
from orders import Paid, Placed
from reopening import OPEN, opened

from kvratchet.events import Failure
from kvratchet.fsm import FAILED, NEW, Data, Machine, State, edge, replace

pytestmark = pytest.mark.usefixtures("records_or_snapshot")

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


def test_data_stays_read_only_after_a_restart(tmp_path):
    class Basket(Data):
        items: list[int] = msgspec.field(default_factory=list)

    machine = Machine("m", data=Basket, states=[OPEN], edges=[edge(NEW, Paid, "open", apply=lambda *_: Basket([1]))])
    with opened(machine, tmp_path / "m.db") as node:
        node.submit(machine, "a", Paid())
    with opened(machine, tmp_path / "m.db") as again, pytest.raises(TypeError, match="cannot be changed in place"):
        again.get(machine, "a").data.items.append(2)


@pytest.mark.parametrize("failure", [Failure(404, "not found"), Failure("declined", ValueError())])
def test_a_failure_that_does_not_fit_its_annotations_does_not_damage_the_log(tmp_path, failure):
    machine = Machine("m", states=[], edges=[edge(NEW, Paid, FAILED, failure=lambda *_: failure)])
    with opened(machine, tmp_path / "m.db") as node:
        node.submit(machine, "a", Paid())
    with opened(machine, tmp_path / "m.db") as node:
        assert "does not fit its annotations" in node.get(machine, "a").failure.message
