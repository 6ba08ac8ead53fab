"""A NumPy scalar works as an argument, although a log cannot store one."""

import numpy as np
import pytest
from helpers import filled

from kvratchet.events import Event, read_log
from kvratchet.fsm import NEW, Data, Machine, State, edge
from kvratchet.runtime import Node, TieredCache, Timeouts, WorkerGroup
from kvratchet.sim import FaultPlan, Skew, World

SECONDS = np.float64(30)


class Opened(Event):
    pass


def door(deadline):
    states = [State("open", rank=0, deadline=deadline)]
    return Machine("door", data=Data, states=states, edges=[edge(NEW, Opened, "open")])


def transfer(node):
    pool = node.register("kv", filled())
    with node.sender("a", pool) as sender, node.receiver("a", pool, [1], source=node.address) as receiver:
        sender.send([0])
        receiver.wait(30)
        sender.wait(30)


def successes(log):
    return {record.machine for record in read_log(log) if record.after == "success"}


@pytest.mark.parametrize(
    ("name", "timeouts"), [("n", Timeouts(drain=SECONDS)), (np.str_("n"), Timeouts())], ids=["timeouts", "name"]
)
def test_a_node_logs_its_rooms(tmp_path, name, timeouts):
    with Node(name, timeouts=timeouts, log=tmp_path / "log.db") as node:
        transfer(node)
    assert len(successes(tmp_path / "log.db")) == 2


@pytest.mark.parametrize("option", ["timeout", "grace"])
def test_a_group_logs_its_commands(tmp_path, monkeypatch, option):
    (tmp_path / "numbered.py").write_text("def create(rank, world_size):\n    return {'rank': lambda: rank}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with WorkerGroup.launch("numbered:create", world_size=1, log=tmp_path / "log.db", **{option: SECONDS}) as group:
        assert group.call("rank") == [0]
    assert (
        sum(record.machine == "group_command" and record.after == "done" for record in read_log(tmp_path / "log.db"))
        == 2
    )


@pytest.mark.parametrize("timeout", [None, "5", 0])
def test_a_cache_names_a_bad_timeout(timeout):
    with Node("n") as node, pytest.raises(ValueError, match="timeout must be a positive number of seconds"):
        TieredCache(node, host_blocks=1, timeout=timeout)


@pytest.mark.parametrize(
    ("options", "pause"),
    [
        ({}, np.float64(0.1)),
        ({}, np.float32(0.1)),
        ({"latency_s": np.float64(0.001)}, 0.1),
        ({"bytes_per_s": np.float64(1e6)}, 0.1),
        ({"faults": FaultPlan(faults=[Skew(nodes=["n"], by_s=SECONDS)])}, 0.1),
    ],
    ids=["sleep", "narrow sleep", "latency", "speed", "skew"],
)
def test_a_world_logs_its_rooms(tmp_path, options, pause):
    with World(log=tmp_path / "log.db", **options) as world:
        world.node("n").sleep(pause)
        transfer(world.node("n"))
        assert type(world.now()) is float
    assert len(successes(tmp_path / "log.db")) == 2


@pytest.mark.parametrize("deadline", [SECONDS, lambda _: SECONDS], ids=["fixed", "computed"])
def test_a_deadline_is_kept_over_a_restart(tmp_path, records_or_snapshot, deadline):
    machine = door(deadline)
    with Node("n", listen=None, machines=[machine], log=tmp_path / "log.db") as node:
        node.submit(machine, "a", Opened())
    with Node("n", listen=None, machines=[machine], log=tmp_path / "log.db") as node:
        assert node.get(machine, "a").state == "open"


def test_a_deadline_passes_in_a_world(tmp_path):
    machine = door(SECONDS)
    with World(log=tmp_path / "log.db") as world:
        world.node("n", machines=[machine]).submit(machine, "a", Opened())
        world.run(31)
    assert [record.after for record in read_log(tmp_path / "log.db")] == ["open", "failed"]
