"""Defining a machine: the checks of its table, its diagram, and conversion from `transitions`."""

from functools import partial

import pytest
import transitions
from lamp import LAMP, Installed, Removed, SwitchedOn, Warm

from kvratchet.events import Event
from kvratchet.fsm import (
    FAILED,
    NEW,
    NO_DEADLINE,
    STAY,
    Data,
    DefinitionError,
    Expired,
    Machine,
    State,
    edge,
    from_transitions,
    ignore,
)
from kvratchet.fsm.engine import Engine
from kvratchet.fsm.frozen import may_be_mutable
from kvratchet.runtime.services import BUILT_IN

A, B, END = State("a", rank=0, deadline=1), State("b", rank=1, deadline=1), State("end", final=True)
EDGES = [edge(NEW, Installed, "a"), edge("a", Warm, "b"), edge("b", Removed, "end")]


class Required(Data):
    number: int


class Twin(Event, tag="Warm"):
    pass


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("unknown state 'c'", {"edges": [*EDGES, edge("a", Removed, "c")]}),
        ("nothing leads from NEW to b, end", {"edges": [EDGES[0], EDGES[2]]}),
        ("goes backward, from b to a", {"edges": [*EDGES, edge("b", Warm, "a")]}),
        ("goes backward, from failed to end", {"edges": [*EDGES, edge(FAILED, Warm, "end")]}),
        ("Warm in a is ambiguous", {"edges": [*EDGES, edge("a", Warm, "end", when=lambda *_: True)]}),
        ("b needs a deadline", {"states": [A, State("b", rank=1), END]}),
        ("b needs a rank", {"states": [A, State("b", deadline=1), END]}),
        ("deadline of -1", {"states": [A, State("b", rank=1, deadline=-1), END]}),
        ("a state's name must be a str, not 7", {"states": [A, B, END, State(7, final=True)]}),
        ("waits_for= of state b must be a str", {"states": [A, State("b", rank=1, deadline=1, waits_for=7), END]}),
        ("why= of the row for Warm must be a str, not 7", {"edges": [*EDGES, ignore("b", Warm, 7)]}),
        ("'a' is taken", {"states": [A, A, B, END]}),
        ("a has a deadline but cannot fail", {"can_fail": False}),
        ("would wait for ever", {"edges": [*EDGES, edge("a", Expired, STAY)]}),
        ("needs choose=", {"edges": [*EDGES, edge("a", Removed, ("b", "end"))]}),
        ("needs a state to go to", {"edges": [*EDGES, edge(NEW, Warm, STAY)]}),
        ("'Warm' is not a subclass of Event", {"edges": [*EDGES, edge("b", "Warm", "end")]}),
        ("every field of Required needs a default", {"data": Required}),
        ("unique `tag`", {"edges": [*EDGES, edge("b", Twin, "end")]}),
        (
            "leaves the final state end",
            {"states": [A, B, END, State("z", final=True)], "edges": [*EDGES, edge("end", Warm, "z")]},
        ),
    ],
)
def test_a_bad_table_fails_when_it_is_defined(message, change):
    Machine("m", states=[A, B, END], edges=EDGES)
    with pytest.raises(DefinitionError, match=f"machine m: .*{message}"):
        Machine("m", **{"states": [A, B, END], "edges": EDGES, **change})


def test_a_machines_name_must_be_text():
    with pytest.raises(DefinitionError, match="machine 7: its name must be a str, not 7"):
        Machine(7, states=[A, B, END], edges=EDGES)


def test_the_graph_can_be_inspected_and_drawn():
    assert set(LAMP.graph.get_triggers("off")) == {"SwitchedOn", "Removed"}
    lines = LAMP.diagram().splitlines()
    assert {'    state "warming" as s1', "    [*] --> s0: Installed", "    s1 --> s5: Expired"} <= set(lines)


def convert(*moves, **changes):
    graph = transitions.Machine(None, ["off", "on", "gone"], "off", list(moves))
    options = {
        "opening": Installed,
        "events": {"switch": SwitchedOn, "remove": Removed},
        "ranks": {"off": 0, "on": 1},
        "deadlines": {"off": NO_DEADLINE, "on": 5},
    }
    return from_transitions("old", graph, **{**options, **changes})


def test_a_transitions_machine_can_be_brought_in():
    machine = convert(["switch", "off", "on"], ["remove", "*", "gone"])
    engine = Engine("n", [machine])
    for key, event in [("a", Installed()), ("a", SwitchedOn()), ("b", Installed()), ("b", Removed())]:
        engine.submit(machine, key, event, 0)
    engine.fire_timers(5)
    assert (engine.get(machine, "a").failure.code, engine.get(machine, "b").state) == ("deadline", "gone")


def test_a_transitions_machine_is_held_to_the_same_rules():
    with pytest.raises(DefinitionError, match="backward"):
        convert(["switch", "off", "on"], ["switch", "on", "off"], ["remove", "on", "gone"])
    with pytest.raises(DefinitionError, match="has a condition"):
        convert({"trigger": "switch", "source": "off", "dest": "on", "conditions": "ready"})
    with pytest.raises(DefinitionError, match="no type for the trigger 'kick'"):
        convert(["kick", "off", "on"])


async def always(*_):
    return True


async def effects(*_):
    yield


@pytest.mark.parametrize("function", [always, effects, partial(always, 1)])
def test_an_async_function_is_refused(function):
    for name in ("when", "apply", "failure", "react"):
        with pytest.raises(DefinitionError, match=f"{name}= of the row for Installed is async"):
            Machine("m", states=[A], edges=[edge(NEW, Installed, "a", **{name: function})])
    for name in ("deadline", "owes", "entered"):
        with pytest.raises(DefinitionError, match=f"{name}= of state a is async"):
            Machine("m", states=[State("a", rank=0, **{"deadline": 1, name: function})], edges=EDGES[:1])


def test_a_guard_that_returns_a_coroutine_does_not_pass():
    machine = Machine("m", states=[A], edges=[edge(NEW, Installed, "a", when=lambda *_: always())])
    record = Engine("n", [machine]).submit(machine, "k", Installed(), 0)
    assert record.verdict == "rejected" and "must return True or False at once, not a coroutine" in record.reason


@pytest.mark.parametrize("machine", BUILT_IN, ids=lambda machine: machine.name)
def test_a_built_in_machine_has_nothing_to_freeze(machine):
    """The library relies on this, and skips the check at import."""
    assert [kind for kind in (type(machine.initial_data), *machine.events) if may_be_mutable(kind)] == []
