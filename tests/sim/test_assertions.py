"""An assertion that fails in an effect handler or in a machine's function fails the world's test."""

import asyncio
import time

import pytest

from kvratchet.events import Event
from kvratchet.fsm import FAILED, NEW, Data, Machine, State, Work, edge
from kvratchet.sim import Crash, FaultPlan, InvariantError, World


class Opened(Event):
    is_valid: bool = True


class Done(Event):
    pass


class Check(Work):
    pass


class Empty(Data):
    pass


def validate(data, event):
    assert event.is_valid, "my own words"
    return data


JOB = Machine(
    "job",
    data=Empty,
    states=[State("open", rank=0, deadline=10, entered=lambda _: [Check()]), State("done", final=True)],
    edges=[edge(NEW, Opened, "open", apply=validate), edge("open", Done, "done")],
)


def asserts(_):
    raise AssertionError("my own words")


async def asserts_in_a_task(work):
    await asyncio.sleep(1)
    asserts(work)


def asserts_after_the_deadline(work):
    time.sleep(20)
    asserts(work)


def run(handler, is_valid=True, **options):
    with World(**options) as world:
        world.node("n", machines=[JOB], effects={Check: handler}).submit(JOB, "k", Opened(is_valid))
        world.run(30)
        return world.node("n").get(JOB, "k")


@pytest.mark.parametrize("faults", [[], [Crash(nodes=["n"], at_s=25, for_s=1)]])
@pytest.mark.parametrize("handler", [asserts, asserts_in_a_task, asserts_after_the_deadline])
def test_an_assertion_in_a_handler_is_reported_once_with_its_traceback(handler, faults):
    with pytest.raises(InvariantError, match=f"(?s)in {handler.__name__}\n.*AssertionError: my own words") as caught:
        run(handler, faults=FaultPlan(faults=faults))
    assert [violation.kind for violation in caught.value.violations] == ["lost_exception"]


def test_an_assertion_in_a_machine_is_reported_with_its_traceback():
    with pytest.raises(InvariantError, match=r"(?s)in validate\n.*AssertionError: my own words"):
        run(lambda _: Done(), is_valid=False)


def test_other_exceptions_and_allowed_assertions_only_fail_the_entity():
    assert run(lambda _: 1 / 0).state == FAILED
    assert run(asserts, allow=["lost_exception"]).state == FAILED
