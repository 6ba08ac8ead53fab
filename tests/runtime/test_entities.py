"""Listing and waiting for entities, versions, deadlines over restarts, and a node without sockets."""

import inspect
import os
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
from helpers import ROOT, eventually
from lamp import LAMP, Heat, Installed, Removed, SwitchedOn, Warm, lamp_machine

from kvratchet.events import Failure
from kvratchet.fsm import FAILED, NEW, Fail, Machine, Send, State, edge
from kvratchet.runtime import ConflictError, Coordinator, Node
from kvratchet.sim import Crash, FaultPlan, Pause, Shutdown, World


@pytest.fixture
def node():
    with Node("n", listen=None, machines=[LAMP], effects={Heat: lambda _: None}) as node:
        yield node


def test_entities_are_listed_by_state_also_after_a_restart_and_an_eviction(tmp_path):
    def listed(node):
        return [[entity.key for entity in node.entities(machine, state=state)] for state in ("off", "removed", None)]

    machine = lamp_machine(max_tombstones=2)
    with Node("n", listen=None, machines=[machine], log=tmp_path / "n.db") as node:
        for number in range(1000):
            node.submit(machine, str(number), Installed())
        for number in range(2, 1000):
            node.submit(machine, str(number), Removed())
        assert listed(node) == [["0", "1"], ["998", "999"], ["0", "1", "998", "999"]]
        with pytest.raises(ValueError, match="no state 'of'; there are off, "):
            node.entities(machine, state="of")
    with Node("n", listen=None, machines=[machine], log=tmp_path / "n.db") as again:
        assert listed(again) == listed(node)


def test_a_wait_ends_in_the_state_past_it_or_in_a_final_one(node):
    with pytest.raises(TimeoutError, match="lamp a does not exist after 0 s"):
        node.wait(LAMP, "a", timeout=0)
    node.submit(LAMP, "a", Installed())
    node.submit(LAMP, "a", SwitchedOn())
    assert node.wait(LAMP, "a", state="off").state == node.wait(LAMP, "a", state="warming").state == "warming"
    node.submit(LAMP, "a", Warm())
    for state in ("resting", None):  # A state of the same rank may yet come.
        with pytest.raises(TimeoutError, match="lamp a is still lit"):
            node.wait(LAMP, "a", state=state, timeout=0.01)
    threading.Timer(0.05, node.submit, [LAMP, "a", Fail(Failure("x", "y"))]).start()
    assert node.wait(LAMP, "a", state="resting", timeout=10).state == FAILED


def test_a_wait_sees_an_entity_that_leaves_no_tombstone():
    machine = Machine("m", states=[State("done", final=True, tombstone=False)], edges=[edge(NEW, Warm, "done")])
    with World() as world:
        world.spawn("n", lambda node: (node.sleep(1), node.submit(machine, "a", Warm())), machines=[machine])
        node = world.node("n")
        assert node.wait(machine, "a").state == "done" and node.get(machine, "a") is None


def finishing(tombstone_s):
    return Machine("m", states=[State("done", final=True)], edges=[edge(NEW, Warm, "done")], tombstone_s=tombstone_s)


@pytest.mark.parametrize("call", ["get", "entities", "wait", "submit"])
def test_every_call_agrees_on_when_a_tombstone_is_gone(call):
    def is_kept():
        with suppress(TimeoutError):
            match call:
                case "get":
                    return node.get(machine, "a") is not None
                case "entities":
                    return node.entities(machine, state="done") != []
                case "wait":
                    return node.wait(machine, "a", timeout=0) is not None
                case "submit":
                    return node.submit(machine, "a", Warm()).verdict == "ignored"
        return False

    with World() as world:
        node = world.node("n", machines=[machine := finishing(10)])
        node.submit(machine, "a", Warm())
        node.sleep(9)
        assert is_kept()
        node.sleep(2)
        assert not is_kept()


def test_older_tombstones_do_not_hold_up_a_lowered_tombstone_s(tmp_path):
    for key, machine in [("old", finishing(3600)), ("new", finishing(0))]:
        with Node("n", listen=None, machines=[machine], log=tmp_path / "n.db") as node:
            node.submit(machine, key, Warm())
    assert node.entities(machine) == []


def test_the_signature_of_a_node_has_only_public_arguments():
    assert not [name for name in inspect.signature(Node).parameters if name.startswith("_")]


def test_a_wait_ends_when_the_node_closes(node):
    threading.Timer(0.05, node.close).start()
    with pytest.raises(RuntimeError, match="is closed"):
        node.wait(LAMP, "a")


def test_a_stale_version_is_refused_and_leaves_no_record(node):
    node.submit(LAMP, "a", Installed(), expect=0)
    assert node.submit(LAMP, "a", Installed(), expect=1).verdict == "ignored"
    node.submit(LAMP, "a", SwitchedOn(), expect=1)
    for stale in (0, 1, 3):
        with pytest.raises(ConflictError, match=f"lamp a has version 2, not {stale}"):
            node.submit(LAMP, "a", Warm(), expect=stale)
    assert node.submit(LAMP, "a", Warm(), expect=node.get(LAMP, "a").version).seq == 4


WAITING = Machine("m", states=[State("open", rank=0, deadline=3600)], edges=[edge(NEW, Warm, "open")])


@pytest.mark.parametrize(
    ("faults", "expired_at"),
    [
        ([Shutdown(nodes=("n",), at_s=at_s, for_s=1) for at_s in (1000, 2000, 3000)], 3600),
        ([Crash(nodes=("n",), at_s=3000, for_s=1000)], 4000),
        ([Pause(nodes=("n",), at_s=1000, for_s=3000)], 4000),
    ],
)
def test_a_deadline_counts_from_the_entry_into_the_state(faults, expired_at):
    failed = []

    def loop(node):
        node.submit(WAITING, "a", Warm())
        failed.append(node.wait(WAITING, "a"))

    with World(faults=FaultPlan(faults=faults)) as world:
        world.spawn("n", loop, machines=[WAITING], durable=True)
        world.run(5000)
    assert failed[0].since == pytest.approx(expired_at, abs=1) and failed[0].failure.code == "deadline"


def test_a_node_without_an_address_opens_no_socket_and_its_timers_fire():
    program = """
import os, stat
from lamp import *
from kvratchet.runtime import Node

def sockets():
    paths = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    return [path for path in paths if os.path.exists(path) and stat.S_ISSOCK(os.stat(path).st_mode)]

before = sockets()
machine = Machine("m", states=[State("on", rank=0, deadline=0.05)], edges=[edge(NEW, Warm, "on")])
with Node("n", listen=None, machines=[machine]) as node:
    node.submit(machine, "a", Warm())
    assert node.wait(machine, "a", timeout=10).failure.code == "deadline" and sockets() == before
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": ROOT / "tests/support"}, check=True)


def test_a_node_without_an_address_refuses_what_needs_one(node):
    for call in (
        lambda: Coordinator(node),
        lambda: node.register("kv", []),
        lambda: Node("m", listen=None, world_size=2),
    ):
        with pytest.raises(ValueError, match="listen=None"):
            call()
    rows = [edge(NEW, Warm, "on", react=lambda *_: [Send("tcp://127.0.0.1:1", LAMP, "k", SwitchedOn())])]
    machine = Machine("m", states=[State("on", rank=0, deadline=60)], edges=rows)
    with Node("m", listen=None, machines=[machine]) as sender:
        sender.submit(machine, "a", Warm())
        assert "listen=None" in eventually(lambda: sender.get(machine, "a").failure).message


def test_no_event_overtakes_a_deadline_that_passed_while_the_node_was_down(tmp_path):
    states = [State("open", rank=0, deadline=0.1), State("paid", final=True)]
    machine = Machine("m", states=states, edges=[edge(NEW, Warm, "open"), edge("open", Removed, "paid")])
    for event in (Warm(), Removed()):
        with Node("n", listen=None, machines=[machine], log=tmp_path / "n.db") as node:
            node.submit(machine, "a", event)
        node.sleep(0.15)
    assert node.get(machine, "a").failure.code == "deadline"


@pytest.mark.parametrize("snapshot_bytes", [1, 10**9])
def test_a_computed_deadline_is_kept_over_a_restart(snapshot_bytes):
    with World(faults=FaultPlan(faults=[Crash(nodes=("n",), at_s=40, for_s=1)])) as world:
        world._impl.disks.snapshot_every_bytes = snapshot_bytes
        state = State("open", rank=0, deadline=lambda _: 100 - world.now())
        machine = Machine("m", states=[state], edges=[edge(NEW, Warm, "open")])
        world.node("n", machines=[machine], durable=True).submit(machine, "a", Warm())
        world.run(200)
        assert world.node("n").get(machine, "a").since == pytest.approx(100)


def test_the_listing_by_state_follows_events_before_and_after_its_first_use(node):
    def listed():
        return [[entity.key for entity in node.entities(LAMP, state=state)] for state in ("off", "warming", "removed")]

    for key in "abcd":
        node.submit(LAMP, key, Installed())
    for key in "cb":
        node.submit(LAMP, key, SwitchedOn())
    assert listed() == [["a", "d"], ["c", "b"], []]
    node.submit(LAMP, "a", SwitchedOn())
    node.submit(LAMP, "d", Removed())
    node.submit(LAMP, "e", Installed())
    assert listed() == [["e"], ["c", "b", "a"], ["d"]]


@pytest.mark.parametrize("listed_before", [False, True])
def test_an_entity_that_enters_its_state_again_is_listed_last(listed_before):
    edges = [edge(NEW, Installed, "off"), edge("off", Warm, "off")]
    machine = Machine("again", states=[State("off", rank=0, deadline=100)], edges=edges)
    with Node("n", listen=None, machines=[machine]) as node:
        assert not (listed_before and node.entities(machine, state="off"))
        for key, event in [("x", Installed()), ("y", Installed()), ("x", Warm())]:
            node.submit(machine, key, event)
        assert [entity.key for entity in node.entities(machine, state="off")] == ["y", "x"]
