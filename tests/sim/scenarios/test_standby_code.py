"""A standby whose code differs from the leader's reads the log as a restarted node would."""

from enum import Enum

import msgspec
import pytest

from kvratchet.events import Event, LogError
from kvratchet.fsm import NEW, NO_DEADLINE, Data, Machine, State, Upgrade, edge
from kvratchet.runtime import Timeouts
from kvratchet.sim import Pause, World

LEASE_S = Timeouts().lease
OPEN = State("open", rank=0, deadline=NO_DEADLINE)


class Opened(Event):
    pass


def in_event(names=None, **options):
    """Return a machine whose opening event has an enum with these members, and an event that holds the last."""
    members = list(Enum("Size", names)) if names else []
    kind = msgspec.defstruct("Sized", [("size", type(member)) for member in members[-1:]], bases=(Event,))
    return Machine("m", states=[OPEN], edges=[edge(NEW, kind, "open")], **options), kind(*members[-1:])


def in_data(names=None, **options):
    """Return a machine whose opening event puts the last of these enum members in the data, and that event."""
    members = list(Enum("Size", names)) if names else []
    kind = msgspec.defstruct("Sized", [("size", type(member) | None, None) for member in members[-1:]], bases=(Data,))
    opening = edge(NEW, Opened, "open", apply=lambda *_: kind(*members[-1:]))
    return Machine("m", data=kind, states=[OPEN], edges=[opening], **options), Opened()


@pytest.fixture
def world():
    with World() as world:
        yield world


def standby(world, name, machine):
    return world.node(name, standby_for="r", machines=[machine])


def after_another_leader(world, machine, leaders_machine, event=None):
    """Return a standby that follows a leader with its own code, and is paused while one with other code leads."""
    (first := standby(world, "a", machine)).wait_leading(10)
    node = standby(world, "b", machine)
    world.run(LEASE_S)
    world.inject(Pause(nodes=("b",), for_s=20))
    first.close()
    (leader := standby(world, "c", leaders_machine)).wait_leading(10)
    if event:
        leader.submit(leaders_machine, "a", event)
    leader.close()
    world.run(20)
    return node


@pytest.mark.parametrize("code", [in_event, in_data])
def test_older_code_keeps_the_enum_values_of_a_newer_leader(world, code):
    world._impl.disks.snapshot_every_bytes = 1
    machine, event = code()
    (older := after_another_leader(world, machine, *code("small large"))).wait_leading(10)
    older.submit(machine, "b", event)
    world.run(1)
    older.close()
    with pytest.raises(LogError, match=r"large in \w+\.size was 2, and is now 3"):
        standby(world, "d", code("small medium large")[0]).wait_leading(10)


@pytest.mark.parametrize("code", [in_event, in_data])
def test_a_standby_refuses_a_number_that_the_leader_gave_to_another_member(world, code):
    (first := standby(world, "a", code("small")[0])).wait_leading(10)
    node = standby(world, "b", code("small medium")[0])
    world.run(LEASE_S)
    world.inject(Pause(nodes=("b",), for_s=20))
    first.close()
    machine, event = code("small large")
    (leader := standby(world, "c", machine)).wait_leading(10)
    leader.submit(machine, "a", event)
    leader.close()
    with pytest.raises(LogError, match="was 2, so stored values would now read as medium"):
        node.wait_leading(30)


def test_a_standby_that_lacks_an_upgrade_never_leads_though_the_leader_was_idle(world):
    upgraded, _ = in_event("large small", upgrades=[Upgrade(event=dict, changed_fields="Sized.size")])
    node = after_another_leader(world, in_event("small large")[0], upgraded)
    with pytest.raises(LogError, match="lacks upgrade number 1"):
        node.wait_leading(10)


def test_a_standby_that_lacks_a_machine_and_cannot_store_its_change_lets_another_lead(world):
    other = Machine("other", states=[OPEN], edges=[edge(NEW, Opened, "open")])
    machines = [in_event("small large")[0], other]
    (first := world.node("a", standby_for="r", machines=machines)).wait_leading(10)
    first.submit(other, "a", Opened())
    unfit = standby(world, "b", in_event("large small", upgrades=[Upgrade(event=dict, changed_fields="Sized.size")])[0])
    first.close()
    with pytest.raises(LogError, match="the change to machine m needs all of the log's machines"):
        unfit.wait_leading(10)
    world.node("c", standby_for="r", machines=machines).wait_leading(2 * LEASE_S)
