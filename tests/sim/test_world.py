import numpy as np
import pytest
from helpers import filled
from lamp import LAMP, Heat, Installed, SwitchedOn, Warm

from kvratchet.runtime import Status
from kvratchet.sim import StalledError, World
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
