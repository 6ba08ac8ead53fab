"""Stored values keep their meaning when an enum, a named tuple or an unstored default changes."""

import re
from dataclasses import make_dataclass
from enum import Enum
from typing import NamedTuple

import msgspec
import pytest
from orders import Paid
from reopening import OPEN, opened

from kvratchet.events import Event, LogError, read_log
from kvratchet.fsm import NEW, Data, DefinitionError, Machine, State, Upgrade, edge
from kvratchet.runtime import Node

pytestmark = pytest.mark.usefixtures("records_or_snapshot")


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
        re.escape("Upgrade(event=convert, changed_fields=['Sized.size'])"),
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
    with pytest.raises(LogError, match=r"needs to change, add Upgrade\(event=dict, changed"):
        opened(sized("small medium large", retire), large_event)
    new = sized("small medium large", retire, Upgrade(event=dict, changed_fields="Sized.size"))
    opened(new, large_event).close()
    assert [record.event for record in read_log(large_event, machines=[new])] == [{"@": "Sized", "size": 2}]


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


def test_a_field_that_is_added_to_a_dataclass_keeps_its_first_default(tmp_path):
    seen = []
    for fields in ([], [("percent", int, 19)], [("percent", int, 21)]):
        kind = make_dataclass("Tax", fields, frozen=True)
        with opened(machine := holding(kind | None, kind()), tmp_path / "m.db") as node:
            node.submit(machine, "a", Paid())
            seen.append(getattr(node.get(machine, "a").data.field, "percent", None))
    assert seen == [None, 19, 19]


def test_a_new_member_may_not_take_the_number_of_a_stored_one(tmp_path):
    with opened(old := size("small large"), tmp_path / "m.db") as node:
        node.submit(old, "a", Paid())
    with pytest.raises(
        LogError, match=r"large in data\.field was 2, so .* read as medium.* add large = 2 below medium = 2"
    ):
        opened(holding(Enum("Size", "small medium") | None, None), tmp_path / "m.db")


def test_a_new_member_may_not_take_a_number_that_only_old_events_have(large_event):
    opened(sized("small"), large_event).close()
    for attempt in (lambda m: opened(m, large_event), lambda m: next(read_log(large_event, machines=[m]))):
        with pytest.raises(LogError, match=r"large in Sized\.size was 2, so stored values would now read as tiny"):
            attempt(sized("small tiny"))


def test_a_member_is_renamed_by_keeping_its_old_name_as_an_alias_once(large_event):
    for members in ({"small": 1, "big": 2, "large": 2}, {"small": 1, "big": 2}):
        opened(new := sized(members), large_event).close()
        assert [record.event.size.name for record in read_log(large_event, machines=[new])] == ["big"]


def test_a_member_whose_value_is_a_string_is_renamed_freely(tmp_path):
    with opened(old := size({"large": "l"}), tmp_path / "m.db") as node:
        node.submit(old, "a", Paid())
    with opened(new := holding(Enum("Size", {"big": "l"}) | None, None), tmp_path / "m.db") as node:
        assert node.get(new, "a").data.field.name == "big"


@pytest.mark.parametrize("container", [dict, tuple])
@pytest.mark.parametrize("renumbered", [0, 1])
def test_two_enums_in_one_field_may_have_members_of_the_same_name(tmp_path, container, renumbered):
    def machine(*members):
        return holding(container[tuple(Enum("Level", names) for names in members)] | None, None)

    members = ["low high", "low high"]
    opened(machine(*members), tmp_path / "m.db").close()
    members[renumbered] = "high low"
    with pytest.raises(LogError, match=r"was 1, and is now 2.*changed_fields=\['data\.field'\]"):
        opened(machine(*members), tmp_path / "m.db")


OTHER = Machine("other", states=[OPEN], edges=[edge(NEW, Paid, "open")])


def opened_with_other(machine, path):
    return Node("shop", listen=None, machines=[machine, OTHER], log=path)


@pytest.mark.parametrize("first", [without_sized(), size({"large": 2})], ids=["no enum", "an enum"])
def test_enum_values_are_stored_while_another_machine_is_left_out(tmp_path, first):
    with opened_with_other(first, tmp_path / "m.db") as node:
        node.submit(OTHER, "a", Paid())
    with opened(machine := size("small large"), tmp_path / "m.db") as node:
        node.submit(machine, "a", Paid())
    with pytest.raises(LogError, match=r"the value of small in data\.field was 1, and is now 3"):
        opened_with_other(size({"large": 2, "small": 3}), tmp_path / "m.db")
    with opened_with_other(machine, tmp_path / "m.db") as node:
        assert (node.get(machine, "a").data.field.name, node.get(OTHER, "a").state) == ("large", "open")


def test_an_enum_cannot_be_renumbered_while_another_machine_is_left_out(large_event):
    with opened_with_other(sized("small large"), large_event) as node:
        node.submit(OTHER, "a", Paid())
    with pytest.raises(LogError, match="needs all of the log's machines in machines=; add other"):
        opened(renumbered_event(), large_event)


def test_the_events_of_a_retired_machine_keep_their_enum_values(tmp_path):
    def machine(names):
        event = msgspec.defstruct("Sized", [("size", Enum("Size", names))], bases=(Event,))
        return Machine("m", states=[State("done", final=True)], edges=[edge(NEW, event, "done")])

    opened(machine("small large"), tmp_path / "m.db").close()
    for key in "ab":
        with opened(OTHER, tmp_path / "m.db") as node:
            node.submit(OTHER, key, Paid())
    with pytest.raises(LogError, match=r"the value of large in Sized\.size was 2, and is now 3"):
        opened(machine("small medium large"), tmp_path / "m.db")


def test_a_reader_that_cannot_fetch_the_snapshot_does_not_go_on_unchecked(large_event, monkeypatch):
    def fail(*_):
        raise LogError("the database is away")

    monkeypatch.setattr("kvratchet.events.log.sql_log.SqlLog.snapshot", fail)
    with pytest.raises(LogError, match="the database is away"):
        next(read_log(large_event, machines=[sized("small medium large")]))


def test_a_renamed_member_can_be_rolled_back(tmp_path):
    for key, members in enumerate([{"large": 2}, {"big": 2, "large": 2}] * 2):
        with opened(machine := size(members), tmp_path / "m.db") as node:
            node.submit(machine, str(key), Paid())
            assert {entity.data.field.name for entity in node.entities(machine)} == {min(members)}


def test_an_alias_may_move_to_another_member_but_does_not_hide_a_reused_number(large_event):
    for usual in (1, 2):
        opened(sized({"small": 1, "large": 2, "usual": usual}), large_event).close()
    with pytest.raises(LogError, match="would now read as medium"):
        opened(sized({"small": 1, "medium": 2, "usual": 2}), large_event)


def test_a_renumbered_enum_is_noticed_though_its_list_has_become_a_tuple(tmp_path):
    old, new = Enum("Size", "small large"), Enum("Size", "small medium large")
    opened(holding(list[old] | None, None), tmp_path / "m.db").close()
    with pytest.raises(LogError, match="was 2, and is now 3"):
        opened(holding(tuple[new, new] | None, None), tmp_path / "m.db")


def test_a_new_machine_may_take_the_name_of_a_retired_one_that_had_upgrades(tmp_path):
    opened(sized("small large", Upgrade(data=dict)), tmp_path / "m.db").close()
    with opened(OTHER, tmp_path / "m.db") as node:
        node.submit(OTHER, "a", Paid())
    for _ in range(2):
        with opened_with_other(new := without_sized(), tmp_path / "m.db") as node:
            node.submit(new, "a", Paid())
            assert node.get(new, "a").state == "open"
