"""A NumPy scalar that is given as an argument works or is refused, and never costs a node its log."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pytest
from helpers import eventually, filled

from kvratchet.events import Event, read_log
from kvratchet.fsm import NEW, Data, DefinitionError, Machine, State, edge, ignore
from kvratchet.fsm.engine import Engine
from kvratchet.runtime import CacheWorker, Deadlines, Node, TieredCache, Timeouts, WorkerGroup
from kvratchet.sim import FaultPlan, Skew, World
from kvratchet.sim.planning import read_scenario, read_trace, sweep

SECONDS = np.float64(30)
DURATION = np.timedelta64(200_000_000, "ns")


class Opened(Event):
    pass


class Shut(Event):
    pass


def door(deadline, **options):
    states = [State("open", rank=0, deadline=deadline)]
    return Machine("door", data=Data, states=states, edges=[edge(NEW, Opened, "open")], **options)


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


@pytest.mark.parametrize("timeout", [SECONDS, np.float32(30), np.int64(30)], ids=repr)
def test_a_cache_starts(timeout):
    with Node("n") as node, TieredCache(node, host_blocks=np.int64(4), timeout=timeout) as cache:
        CacheWorker(node, node.register("kv", filled()), leader=node.address, rank=np.int64(0), world_size=np.int64(1))
        assert eventually(cache.ready)


@pytest.mark.parametrize("timeout", [None, "5", 0, DURATION])
def test_a_cache_names_a_bad_timeout(timeout):
    with Node("n") as node, pytest.raises(ValueError, match="timeout must be a positive number of seconds"):
        TieredCache(node, host_blocks=1, timeout=timeout)


USES_OF_SECONDS = {
    "deadline": lambda seconds, _: door(seconds),
    "tombstone_s": lambda seconds, _: door(1, tombstone_s=seconds),
    "Deadlines": lambda seconds, _: Deadlines(meet=seconds),
    "Timeouts": lambda seconds, _: Timeouts(drain=seconds),
    "run": lambda seconds, world: world.run(seconds),
    "sleep": lambda seconds, world: world.node("n").sleep(seconds),
    "close": lambda seconds, world: world.node("n").close(timeout=seconds),
}


@pytest.mark.parametrize("use", USES_OF_SECONDS.values(), ids=USES_OF_SECONDS)
def test_any_number_counts_as_seconds_but_a_timedelta64_does_not(use):
    with World() as world:
        for wrong in (np.timedelta64(5, "ns"), np.array(5, "timedelta64[ns]"), np.ones(2), np.str_("5")):
            with pytest.raises((ValueError, DefinitionError), match="number of seconds"):
                use(wrong, world)
        for number in (np.int64(5), np.array(5.0), Decimal(5)):
            use(number, world)


def test_time_sleep_in_a_world_refuses_a_timedelta64():
    refused = []

    def loop(_):
        with pytest.raises(ValueError, match="number of seconds") as raised:
            time.sleep(DURATION)
        refused.append(raised.value)

    with World() as world:
        world.spawn("n", loop)
        world.run(1)
    assert len(refused) == 1


def test_a_node_sleeps_for_any_number():
    with Node("n", listen=None) as node:
        began = time.monotonic()
        node.sleep(np.float32(0.06))
        asyncio.run(node.sleep_async(Decimal("0.06")))
        assert time.monotonic() - began > 0.1


def test_a_computed_deadline_that_is_a_timedelta64_fails_its_entity():
    machine = door(lambda _: DURATION)
    with Node("n", listen=None, machines=[machine]) as node:
        node.submit(machine, "a", Opened())
        assert "must be a number of seconds from now" in node.wait(machine, "a", timeout=10).failure.message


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


@pytest.mark.parametrize("deadline", [SECONDS, Decimal(30), lambda _: Decimal(30), lambda _: np.array(30.0)])
def test_a_deadline_passes_in_a_world(tmp_path, deadline):
    machine = door(deadline)
    with World(log=tmp_path / "log.db") as world:
        node = world.node("n", machines=[machine])
        node.submit(machine, "a", Opened())
        world.run(29)
        assert node.get(machine, "a").state == "open"
        world.run(2)
        assert node.get(machine, "a").failure.code == "deadline"
    assert [record.after for record in read_log(tmp_path / "log.db")] == ["open", "failed"]


def test_a_32_bit_deadline_does_not_round_the_clock():
    machine, now = door(np.float32(1)), 1_800_000_000.5
    engine = Engine("n", [machine])
    engine.submit(machine, "a", Opened(), now)
    assert float(engine.deadline_at(machine, "a")) == now + 1


@pytest.mark.parametrize("durable", [False, True])
def test_a_machine_of_numpy_values_is_logged_and_restored(tmp_path, records_or_snapshot, durable):
    name, opened, shut, locked, why = np.array(["door", "open", "shut", "locked", "it is open"])
    machine = Machine(
        name,
        states=[State(opened, rank=0, deadline=60, waits_for=shut), State(shut, final=True), State(locked, final=True)],
        edges=[
            edge(NEW, Opened, opened),
            ignore(opened, Opened, why),
            edge(opened, Shut, (shut, locked), choose=lambda _: locked),
        ],
        tombstone_s=np.int64(60),
    )
    options = {"listen": None, "machines": [machine], "log": tmp_path / "log.db", "durable": durable}
    with Node("n", **options) as node:
        for event in (Opened(), Opened(), Shut()):
            node.submit(machine, "a", event)
    logged = [(record.after, record.reason) for record in read_log(tmp_path / "log.db")]
    assert logged == [("open", None), ("open", "it is open"), ("locked", None)]
    with Node("n", **options) as node:
        assert node.get(machine, "a").state == "locked"


def test_a_sweep_takes_arrays(tmp_path):
    (tmp_path / "trace.csv").write_text("at,prompt,answer\n0,2000,5\n50,2000,5\n")
    (tmp_path / "cluster.toml").write_text("[union]\ntiming = { step_ms = 10, prefill_token_ms = 0.05 }")
    trace = read_trace(tmp_path / "trace.csv", map="time=at:ms,input=prompt,output=answer")
    scenario = read_scenario(tmp_path / "cluster.toml")

    def as_json(rates, counts):
        with ThreadPoolExecutor(1) as executor:
            options = {"targets": {"ttft_ms": {"p99": 500}}, "executor": executor}
            return json.dumps(sweep(trace, scenario, rates=rates, workers={"union": counts}, **options))

    assert as_json(np.linspace(1, 2, 2), np.arange(1, 3)) == as_json([1.0, 2.0], [1, 2])
