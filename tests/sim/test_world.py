"""The public behaviour of a simulated world."""

import numpy as np
import pytest
from helpers import filled
from lamp import LAMP, Heat, Installed, SwitchedOn, Warm
from sim_helpers import Side

from kvratchet.events import LogError
from kvratchet.runtime import Status, TransferError
from kvratchet.runtime.rooms.claims import Claims
from kvratchet.sim import (
    Cancel,
    Crash,
    FailLog,
    FaultPlan,
    InvariantError,
    Partition,
    Pause,
    Skew,
    SlowWrites,
    StalledError,
    World,
)
from kvratchet.sim import scheduler as scheduler_module


def test_loops_move_real_bytes_in_virtual_time():
    source, target, took = filled(width=1000), np.zeros((16, 1000), np.uint8), []

    def prefill(node):
        node.sleep(100)
        with node.sender(1, node.register("kv", source)) as room:
            room.send([1, 2])
            room.wait()

    def decode(node):
        room = node.receiver(1, node.register("kv", target), [5, 4], source="tcp://127.0.0.1:7000")
        while room.poll() is not Status.SUCCESS:
            node.sleep(0.25)
        took.append(node.now())

    with World(bytes_per_s=1000) as world:
        world.spawn("prefill-0", prefill, listen="tcp://127.0.0.1:7000")
        world.spawn("decode-0", decode)
        world.run()
    assert np.array_equal(target[[5, 4]], source[[1, 2]]) and took == [102.25]


def order_of_loops(seed):
    order = []
    with World(seed=seed) as world:
        for name in "abcdef":
            world.spawn(name, lambda node: order.append(node.name))
        world.run()
    return order


def test_the_seed_decides_the_order_of_loops():
    assert order_of_loops(1) == order_of_loops(1) != order_of_loops(2)


def test_a_loops_exception_reaches_the_test():
    with pytest.raises(ZeroDivisionError), World() as world:
        world.spawn("a", lambda node: 1 / 0)
        world.run()


@pytest.mark.parametrize(
    "look",
    [lambda _, room: room.poll(), lambda _, room: room.releasable, lambda n, _: n.now(), lambda n, _: n.changes()],
)
def test_polling_without_waiting_raises(monkeypatch, look):
    monkeypatch.setattr(scheduler_module, "MAX_POLLS", 1000)

    def spin(node):
        room = node.sender(1, node.register("kv", filled()))
        while True:
            look(node, room)

    with pytest.raises(StalledError, match=r"call node\.sleep"), World() as world:
        world.spawn("a", spin)
        world.run()


def test_a_run_that_stalls_says_what_waits_for_what():
    with pytest.raises(StalledError, match="sender 1@0 on p is bootstrapping, and waits for the receiver"):  # noqa: SIM117
        with World(limit_s=10) as world:
            node = world.node("p")
            node.sender(1, node.register("kv", filled())).wait()


def test_own_machines_and_their_handlers_run_in_virtual_time():
    def heat(_):
        node.sleep(3)
        return Warm()

    with World() as world:
        node = world.node("n", machines=[LAMP], effects={Heat: heat}, durable=True)
        node.submit(LAMP, "k", Installed())
        node.submit(LAMP, "k", SwitchedOn())
        world.run()
        lamp = node.get(LAMP, "k")
    assert lamp.state == "resting" and lamp.since == pytest.approx(3 + 40, abs=0.01)


def test_a_block_given_to_a_second_room_under_a_write_is_caught_without_being_told(monkeypatch):
    monkeypatch.setattr(Claims, "first_conflict", lambda *_, **__: None)
    with pytest.raises(InvariantError, match=r"blocks \[5\] were given to b@0"), World(fences=False) as world:
        p, d = Side(world, "p"), Side(world, "d")
        world.inject(SlowWrites(nodes=["p"], by_s=5))
        p.sends("a", [1])
        first = d.receives("a", [5], p)
        world.run(1)
        first.abort()
        d.receives("b", [5], p)


def test_a_quiet_node_meets_a_failing_log_at_once():
    with World() as world:
        node = world.node("n", machines=[LAMP])
        world.inject(FailLog(nodes=["n"]))
        world.run(1)
        node.submit(LAMP, "a", Installed())
        world.run(0.1)
        with pytest.raises(LogError):
            node.submit(LAMP, "b", Installed())


def test_a_frozen_node_says_nothing_until_it_wakes_and_a_very_slow_write_is_no_leak():
    with World(fences=False) as world:
        p, d = Side(world, "p"), Side(world, "d")
        world.inject(SlowWrites(nodes=["p"], by_s=20_000))
        sending, receiving = p.sends("a", [1]), d.receives("a", [5], p)
        world.run(0.1)
        world.inject(Pause(nodes=["d"], for_s=2))
        receiving.abort()
        world.run(1)
        assert sending.poll() is Status.TRANSFERRING
    assert receiving.releasable


def send(node):
    (room := node.sender(1, node.register("kv", filled()))).send([1])
    return room


def receive(node, source):
    return node.receiver(1, node.register("kv", filled()), [0], source=source)


@pytest.mark.parametrize("wait", [World.run, lambda world: world.run(1), lambda world: world.node("a").sleep(1)])
def test_a_world_may_be_set_up_before_its_with_block_but_runs_only_inside_it(wait):
    world, ran = World(), []
    world.spawn("a", ran.append)
    with pytest.raises(RuntimeError, match="only inside its with block"):
        wait(world)
    assert not ran
    with world:
        wait(world)
        assert ran
    with pytest.raises(RuntimeError, match="only inside its with block"):
        world.run(1)


def test_an_address_may_precede_its_node_or_have_none():
    with World() as world:
        late = receive(world.node("d"), world.address("p"))
        world.address("node-2")
        world.node("shop", machines=[LAMP]).submit(LAMP, "a", Installed())
        lost = [receive(world.node("node"), world.address("nobody")), receive(world.node("f"), "ghost")]
        world.run(1)
        send(world.node("p"))
    assert late.poll() is Status.SUCCESS and [room.poll() for room in lost] == [Status.FAILED] * 2


def test_a_test_that_fails_because_of_a_wrong_name_is_told_so():
    with pytest.raises(TransferError, match="no node is named 'prefil'"), World() as world:
        world.node("prefill")
        receive(world.node("d"), world.address("prefil")).wait()


async def awaiting(node):
    raise AssertionError


@pytest.mark.parametrize(
    ("loop", "error"), [(lambda n: n.sleep(1) or 1 / 0, ZeroDivisionError), (awaiting, AssertionError)]
)
def test_a_loop_cannot_pass_by_never_being_run(loop, error):
    with pytest.raises(error), World() as world:
        world.spawn("a", loop)


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda _: Partition(nodes=["a"], direction="inbound"), "both, in or out"),
        (lambda _: SlowWrites(nodes=["a"], by_s=float("nan")), "by_s must be from 0"),
        (lambda _: Cancel(nodes=["a"], share=50), "share must be from 0 to 1"),
        (lambda _: Crash(nodes="a"), "a list of names"),
        (lambda _: World(faults=[Crash(nodes=["a"])]), "must be a FaultPlan"),
        (lambda world: world.inject(FaultPlan()), "a fault is a Crash"),
        (lambda world: world.inject(Crash(nodes=["b"])), "names 'b'; the nodes are a"),
        (lambda world: world.inject(Skew(nodes=["b"], by_s=-1)), "names 'b'; the nodes are a"),
        (lambda world: world.inject(Crash(nodes=["b"], at_s=100)), "names 'b'; the nodes are a"),
        (lambda world: world.inject(Skew(nodes=["b"], by_s=1)) or world.heal(), "names 'b'; the nodes are a"),
        (lambda world: receive(world.node("decode"), world.address("decod")), "did you mean 'decode'"),
        (lambda world: receive(world.node("bank"), world.address("bnak")), "did you mean 'bank'"),
        (lambda world: receive(world.node("decode"), "decod"), "no node is named 'decod'; did you mean 'decode'"),
        (lambda world: send(world.node("a")) and receive(world.node("d"), world.address("p")), "did you mean 'a'"),
        (lambda world: world.address("b") and world.node("b", listen="tcp://b:1"), "then added at tcp://b:1"),
        (lambda world: world.address("b") and world.node("b-0", standby_for="b"), "then added at b"),
        (lambda world: world.freed("kv", [0]), "what register"),
        (lambda world: world.node("b", log="b.db"), "not log"),
    ],
)
def test_a_mistake_in_setting_up_is_named(mistake, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint), World() as world:
        world.node("a")
        mistake(world)
