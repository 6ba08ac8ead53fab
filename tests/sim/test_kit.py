"""Tests of the Hypothesis strategies and the stateful test in `kvratchet.sim.testing`."""

import runpy
from typing import Annotated

import msgspec
import pytest
from helpers import ROOT
from hypothesis import find, given
from msgspec import Meta

from kvratchet.events import Event
from kvratchet.fsm import NEW, STAY, Data, Machine, State, edge
from kvratchet.runtime import Coordinator, RequestError
from kvratchet.sim import Crash, Partition, Pause, SlowWrites, World
from kvratchet.sim.testing import core_rules_test, events, fault_plans, workloads

LOOPS = runpy.run_path(str(ROOT / "examples/serving_loops.py"))


@given(workloads(), fault_plans(["p", "d"], kinds=[Crash, Partition, Pause, SlowWrites], within_s=2))
def test_the_example_loops_never_give_a_wrong_answer(requests, faults):
    outcomes = []

    def client(node):
        coordinator, submitted = Coordinator(node), {}
        for number, request in enumerate(requests):
            node.sleep(max(0, request.time_s - node.now()))
            prompt = b"prompt %d" % number
            submitted[prompt] = coordinator.submit(number, prompt_tokens=1, output_tokens=1, payload=prompt)
        for prompt, request in submitted.items():
            try:
                outcomes.append(request.wait() == prompt.upper())
            except RequestError:
                outcomes.append(bool(faults.faults or faults.drop or faults.delay))

    with World(faults=faults) as world:
        world.spawn("router", client)
        world.spawn("p", lambda node: LOOPS["prefill"](node, world.address("router")))
        world.spawn("d", lambda node: LOOPS["decode"](node, world.address("router")))
        world.run()
    assert outcomes == [True] * len(requests)


class Constrained(Event):
    tokens: Annotated[int, Meta(gt=0, multiple_of=16)]
    share: Annotated[float, Meta(gt=-1, lt=0)]
    debt: Annotated[int, Meta(le=0)]
    tags: dict[str, list[bool]]


CONSTRAINED = Machine("m", states=[State("on", final=True)], edges=[edge(NEW, Constrained, "on")])


@given(events(CONSTRAINED))
def test_drawn_events_respect_their_annotations(event):
    assert CONSTRAINED.codec.read_back(event) == event


def test_drawn_numbers_are_sometimes_large():
    assert find(events(CONSTRAINED), lambda event: getattr(event, "tokens", 0) > 1000).tokens == 1008


def test_the_core_rules_catch_data_that_is_changed_in_place():
    class Noted(Event):
        pass

    class Notes(Data):
        seen: list[int] = msgspec.field(default_factory=list)

    rows = [
        edge(NEW, Noted, "on", apply=lambda *_: Notes()),
        edge("on", Noted, STAY, apply=lambda notes, _: notes.seen.append(1) or notes),
    ]
    notes = Machine("notes", data=Notes, states=[State("on", rank=0, deadline=60)], edges=rows)
    with pytest.raises(AssertionError, match="changed in place"):
        core_rules_test(notes).TestCase().runTest()
