"""Nested states, and their import from `transitions`."""

import enum
import random

import pytest
import transitions
from transitions.extensions import HierarchicalMachine

from kvratchet.events import Event
from kvratchet.fsm import (
    FAILED,
    NEW,
    NO_DEADLINE,
    DefinitionError,
    Expired,
    Machine,
    State,
    Work,
    edge,
    from_transitions,
    reject,
)
from kvratchet.fsm.engine import Engine
from kvratchet.runtime import Node
from kvratchet.sim.testing import core_rules_test


class Opened(Event):
    pass


class Next(Event):
    pass


class Back(Event):
    pass


class Cancel(Event):
    pass


class Note(Work):
    text: str


def order_machine(*rows, **parent):
    children = [State("paying", rank=0, deadline=30), State("packing", rank=0), State("shipping", rank=1)]
    return Machine(
        "order",
        states=[
            State("active", deadline=100, waits_for="the order", children=children, **parent),
            State("cancelled", final=True),
        ],
        edges=[
            edge(NEW, Opened, "active"),
            edge("paying", Next, "packing"),
            edge("paying", Expired, "paying"),
            edge("packing", Next, "shipping"),
            edge("packing", Back, "active"),
            edge("active", Cancel, "cancelled"),
            reject("shipping", Cancel, "it has left"),
            *rows,
        ],
    )


ORDER = order_machine()
TestOrder = core_rules_test(ORDER).TestCase


def run(machine, events, until=0):
    """Submit each event at its second, and let every second up to `until` pass."""
    engine = Engine("n#1", [machine])
    for now in range(max(until, *events) + 1):
        engine.fire_timers(now)
        if now in events:
            engine.submit(machine, "k", events[now], now)
    return engine


@pytest.mark.parametrize(("moves", "state"), [(0, "cancelled"), (1, "cancelled"), (2, "shipping")])
def test_a_parents_edge_covers_the_children_that_have_no_row_of_their_own(moves, state):
    engine = run(ORDER, dict(enumerate([Opened(), *[Next()] * moves, Cancel()])), until=99)
    assert engine.get(ORDER, "k").state == state


@pytest.mark.parametrize(
    ("events", "failed_at"), [({}, 100), ({10: Next(), 50: Next()}, 100), ({10: Next(), 50: Back()}, 150)]
)
def test_a_parents_deadline_runs_over_its_children_and_their_own_retries(events, failed_at):
    order = run(ORDER, {0: Opened(), **events}, until=200).get(ORDER, "k")
    assert (order.state, order.since, order.failure.message) == (FAILED, failed_at, "waited 100 s for the order")


def test_a_parents_deadline_starts_again_if_its_edge_stays_inside():
    engine = run(machine := order_machine(edge("active", Expired, "shipping")), {0: Opened()}, until=250)
    assert [record.time for record in engine.records if record.event == Expired(100, "active")] == [100, 200]
    assert engine.get(machine, "k").state == "shipping"


def test_a_parent_is_entered_once_and_owes_under_one_id_until_it_is_left():
    machine = order_machine(entered=lambda _: [Note("entered")], owes=lambda _: [Note("owed")])
    engine = run(machine, {0: Opened(), 2: Next(), 10: Cancel()}, until=99)
    assert [(each.effect.text, each.seq) for each in engine.effects] == [
        ("owed", 1),
        ("entered", 1),
        *[("owed", 1)] * 3,
    ]


def test_a_parents_deadline_is_kept_over_a_restart_and_it_lists_its_children(tmp_path):
    with Node("n", listen=None, machines=[ORDER], log=tmp_path / "n.db") as node:
        opened = node.submit(ORDER, "k", Opened())
        node.submit(ORDER, "k", Next())
    with Node("n", listen=None, machines=[ORDER], log=tmp_path / "n.db") as node:
        assert [node.wait(ORDER, "k", state="active")] == node.entities(ORDER, state="active")
        assert node._host.engine.timers.earliest == opened.time + 100


def test_a_diagram_nests_the_children_and_draws_a_parents_edge_once():
    lines = [line.strip() for line in ORDER.diagram().splitlines()]
    assert lines[1:7] == [
        'state "active" as s0 {',
        'state "paying" as s1',
        'state "packing" as s2',
        'state "shipping" as s3',
        "[*] --> s1",
        "}",
    ]
    assert [line for line in lines if "Cancel" in line or "s5:" in line] == ["s0 --> s4: Cancel", "s0 --> s5: Expired"]


def test_the_rules_hold_for_each_child():
    with pytest.raises(DefinitionError, match="Opened goes backward, from shipping to paying"):
        order_machine(edge("active", Opened, "active"))
    with pytest.raises(DefinitionError, match="active has children"):
        order_machine(rank=0)
    with pytest.raises(DefinitionError, match="state b needs a deadline"):
        Machine("m", states=[State("a", children=[State("b", rank=0)])], edges=[edge(NEW, Opened, "a")])


EVENTS = {"next": Next, "back": Back, "cancel": Cancel}


def convert(graph, *unfinished):
    ranks, deadlines = dict.fromkeys(unfinished, 0), dict.fromkeys(unfinished, NO_DEADLINE)
    return from_transitions("m", graph, opening=Opened, events=EVENTS, ranks=ranks, deadlines=deadlines)


def test_an_imported_hierarchy_moves_as_the_original_does():
    inner = {"name": "b", "children": ["x", "y"], "initial": "y", "transitions": [["next", "y", "x"]]}
    outer = {
        "name": "on",
        "children": ["a", inner],
        "initial": "a",
        "transitions": [["next", "a", "b"], ["back", "b", "a"]],
    }
    moves = [["next", "off", "on"], ["cancel", "on", "off"], ["cancel", "on_b_x", "on_b"], ["back", "on_b_y", "off"]]
    graph = HierarchicalMachine(states=["off", outer], initial="off", transitions=moves, ignore_invalid_triggers=True)
    machine, rng, visited = convert(graph, "off", "on_a", "on_b_x", "on_b_y"), random.Random(0), set()
    (engine := Engine("n", [machine])).submit(machine, "k", Opened(), 0)
    for trigger in rng.choices(list(EVENTS), [3, 1, 1], k=500):
        graph.trigger(trigger)
        assert engine.submit(machine, "k", EVENTS[trigger](), 0).after == graph.state
        visited.add(graph.state)
    assert len(visited) == 4


@pytest.mark.parametrize(
    ("parent", "message"),
    [
        ({"parallel": ["a", "b"]}, "are parallel states"),
        ({"children": ["a", "b"]}, "on is entered, but has no initial child"),
        ({"children": ["a", "b"], "initial": "a"}, "on_b needs a rank"),
    ],
)
def test_a_hierarchy_that_would_move_differently_is_refused(parent, message):
    moves = [["next", "off", "on"], ["cancel", "on", "off"]]
    graph = HierarchicalMachine(None, ["off", {"name": "on", **parent}], "off", moves)
    with pytest.raises(DefinitionError, match=message):
        convert(graph, "off", "on_a")


class Light(enum.Enum):
    RED = 1
    GREEN = 2


@pytest.mark.parametrize("kind", [transitions.Machine, HierarchicalMachine])
@pytest.mark.parametrize("red", [Light.RED, "RED"])
def test_enum_states_go_by_their_names(kind, red):
    machine = convert(kind(None, Light, Light.RED, [["next", Light.RED, Light.GREEN]]), red)
    assert [record.after for record in run(machine, {0: Opened(), 1: Next()}).records] == ["RED", "GREEN"]


def test_nested_enum_states_can_be_named_by_their_members():
    states = [{"name": "on", "children": Light, "initial": Light.RED}]
    machine = convert(HierarchicalMachine(None, states, "on", [["next", Light.RED, Light.GREEN]]), Light.RED)
    assert [record.after for record in run(machine, {0: Opened(), 1: Next()}).records] == ["on_RED", "on_GREEN"]
