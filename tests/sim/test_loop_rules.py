"""Sleeps, waits and threads in a simulated loop: those that take virtual time, and those that the world refuses."""

import queue
import subprocess
import threading
import time
from contextlib import suppress
from time import sleep

import pytest

from kvratchet.sim import Crash, FaultPlan, StalledError, World


def test_a_sleep_takes_virtual_time_in_a_loop_and_nowhere_else():
    real_sleep, slept = time.sleep, []

    def loop(node):
        start = time.monotonic()
        time.sleep(3600)
        slept.append(time.monotonic() - start)

    with World() as world:
        world.spawn("n", loop)
        world.run(1)
        time.sleep(0.001)
        assert world.now() == 1
        world.run()
    assert slept == [3600] and time.sleep is real_sleep


def test_loops_of_one_node_wait_for_each_other_as_threads_do():
    transfers, stop, seen = queue.Queue(maxsize=1), threading.Event(), []

    def schedule(node):
        for number in range(3):
            transfers.put((number, node))
        transfers.join()
        assert not stop.wait(100)
        stop.set()

    def transfer(node):
        while not stop.is_set():
            with suppress(queue.Empty):
                number, sender = transfers.get(timeout=30)
                time.sleep(1)
                seen.append((number, node.now(), sender is node))
                transfers.task_done()

    with World() as world:
        world.spawn("n", [schedule, transfer])
        world.run()
        assert seen == [(0, 1, True), (1, 2, True), (2, 3, True)] and 123 <= world.now() <= 124


def test_a_loop_may_wait_for_a_real_thread():
    def loop(node):
        threading.Timer(0.05, (done := threading.Event()).set).start()
        assert done.wait(10) and node.now() == 0

    with World() as world:
        world.spawn("n", loop)


def polls_in_an_installed_package(node):
    exec(
        compile("import time\nwhile node.now() < 1: time.sleep(0.01)", "/site-packages/engine.py", "exec"),
        {"node": node},
    )


def sleeps_under_another_name(node):
    while True:
        sleep(0.01)


@pytest.mark.parametrize(
    "loop", [polls_in_an_installed_package, sleeps_under_another_name, lambda _: queue.SimpleQueue().get()]
)
def test_a_loop_that_blocks_in_real_time_is_stopped(loop, monkeypatch):
    monkeypatch.setattr("kvratchet.sim.watchdog._TICK_S", 0.1)
    with pytest.raises(StalledError, match="a loop of n has been blocked"), World() as world:
        world.spawn("n", loop)


def test_a_wait_from_another_thread_is_refused_between_runs_too():
    errors = []

    def wait():
        with pytest.raises(RuntimeError, match="another thread waited on a simulated node") as caught:
            world.node("n").sleep(2)
        errors.append(caught)

    with pytest.raises(RuntimeError, match="another thread waited"), World() as world:
        world.spawn("n", lambda node: node.sleep(2))
        world.run(1)
        (thread := threading.Thread(target=wait)).start()
        thread.join()
    assert errors


def test_leaving_a_world_whose_loops_never_return_fails_quickly():
    def loop(node):
        while True:
            node.sleep(0.01)

    with pytest.raises(StalledError, match=r"call world\.run\(seconds\)"), World() as world:
        world.spawn("n", loop)
    assert world.now() < 2000


def test_a_thread_that_uses_a_running_world_fails_the_test_even_if_it_hides_the_error():
    def use(node):
        with suppress(RuntimeError):
            node.now()

    def loop(node):
        (thread := threading.Thread(target=use, args=[node])).start()
        thread.join()

    with pytest.raises(RuntimeError, match="another thread used a simulated node"), World() as world:
        world.spawn("n", loop)
        world.run()


def test_a_loop_may_wait_for_a_subprocess():
    with World() as world:
        world.spawn("n", lambda node: subprocess.run(["sleep", "0.05"], timeout=5, check=True))
        world.run()


@pytest.mark.parametrize(
    ("module", "file"),
    [
        ("kvratchet.events.log.sqlite_connection", "/src/events/sqlite_connection.py"),
        ("retry", "/site-packages/retry.py"),
    ],
)
def test_kvratchet_and_installed_packages_may_sleep_in_a_loop(module, file):
    code = compile("import time; time.sleep(0)", file, "exec")
    with World() as world:
        world.spawn("n", lambda node: exec(code, {"__name__": module}))
        world.run()


def test_a_shared_queue_wakes_a_living_loop_although_an_unrelated_thread_runs():
    items, got, stop = queue.Queue(), [], threading.Event()

    def produce(node):
        threading.Thread(target=stop.wait, args=[20], daemon=True).start()
        node.sleep(5)
        items.put("item")

    with World(faults=FaultPlan(faults=[Crash(nodes=["consumer"], at_s=1, for_s=1)])) as world:
        world.spawn("producer", produce)
        world.spawn("consumer", [lambda _: got.append(items.get()), lambda _: None])
        world.run()
    stop.set()
    assert got == ["item"]
