"""`async def` loops in a world."""

import asyncio
import os
import queue
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from helpers import ROOT
from lamp import LAMP, Heat, Installed, SwitchedOn, Warm
from manual import samples

from kvratchet.runtime import Coordinator, Router, Worker
from kvratchet.sim import Crash, FaultPlan, Hang, InvariantError, Shutdown, World


def run(loop, *faults, seed=0, **options):
    with World(seed=seed, faults=FaultPlan(faults=faults)) as world:
        world.spawn("n", loop, **options)
        world.run()


def test_tasks_queues_and_timeouts_take_virtual_time():
    seen = []

    async def produce(queue):
        for number in range(3):
            await asyncio.sleep(1000)
            await queue.put(number)

    async def loop(node):
        async with asyncio.TaskGroup() as group:
            group.create_task(produce(queue := asyncio.Queue()))
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(2500):
                    while True:
                        seen.append((await queue.get(), node.now()))
        with anyio.move_on_after(0.1):
            await anyio.sleep_forever()
        await asyncio.to_thread(node.sleep, 10)
        await anyio.to_thread.run_sync(node.sleep, 10)
        await node.aclose()
        seen.append(round(node.now(), 1))

    run(loop)
    assert seen == [(0, 1000), (1, 2000), 3020.1]


def test_the_seed_orders_timers_of_one_instant_but_callbacks_keep_asyncios_order():
    def order(seed):
        async def task(name):
            seen.append(name)
            await asyncio.sleep(1)
            seen.append(name)

        async def loop(_):
            await asyncio.gather(*map(task, "abc"))

        seen = []
        run(loop, seed=seed)
        return "".join(seen)

    orders = [order(seed) for seed in range(40)]
    assert {each[:3] for each in orders} == {"abc"} and len(set(orders)) == 6 and orders[5] == order(5)


def test_sets_of_tasks_and_anyios_cancellations_have_one_order():
    def order(padding):
        async def task(name):
            with anyio.CancelScope():
                try:
                    await anyio.sleep_forever()
                finally:
                    seen.append(name)

        async def loop(_):
            async with anyio.create_task_group() as group:
                for name in range(20):
                    kept.extend(anyio.CancelScope() for _ in range(padding))  # This moves the scopes' addresses.
                    group.start_soon(task, name)
                await anyio.sleep(1)
                group.cancel_scope.cancel()
            done, _ = await asyncio.wait([asyncio.create_task(asyncio.sleep(0, name)) for name in range(20)])
            seen.extend(each.result() for each in done)

        seen, kept = [], []
        run(loop)
        return seen

    assert order(0) == order(3) == order(7)


@pytest.mark.parametrize("is_async", [True, False])
def test_a_crash_cancels_nothing_and_runs_no_finally_until_the_world_has_ended(is_async):
    seen = []

    async def awaiting(node):
        try:
            await asyncio.sleep(10)
        finally:
            seen.append(node.now())
            await asyncio.sleep(1)

    def blocking(node):
        try:
            node.sleep(10)
        finally:
            seen.append(node.now())

    with World(faults=FaultPlan(faults=[Crash(nodes=["n"], at_s=1, for_s=1)])) as world:
        world.spawn("n", awaiting if is_async else blocking)
        world.run(100)
        assert seen == [12]
    assert len(seen) == 2


def test_a_blocking_call_in_a_task_holds_up_only_its_own_event_loop():
    seen = []

    async def blocking(node):
        asyncio.get_running_loop().call_later(1, lambda: seen.append(("timer", node.now())))
        task = asyncio.current_task()
        node.sleep(5)
        assert asyncio.current_task() is task
        await asyncio.sleep(1)

    async def other(node):
        await asyncio.sleep(2)
        seen.append(("other", node.now()))

    def plain(node):
        node.sleep(3)
        with pytest.raises(RuntimeError):
            asyncio.get_running_loop()

    run([blocking, other, plain])
    assert seen == [("other", 2), ("timer", 5)]


def test_a_hang_holds_up_an_event_loop_and_polling_lets_time_pass():
    async def loop(node):
        while node.now() < 1:
            await asyncio.sleep(0)
        await asyncio.sleep(1)
        assert node.now() == 11.5

    run(loop, Hang(nodes=["n"], at_s=1.5, for_s=10))


def test_nodes_may_share_a_queue_over_a_crash():
    queue, got = asyncio.Queue(), []

    async def put(_):
        await asyncio.sleep(5)
        await queue.put("item")

    async def get(_):
        got.append(await queue.get())

    with World(faults=FaultPlan(faults=[Crash(nodes=["getter"], at_s=1, for_s=1)])) as world:
        world.spawn("putter", put)
        world.spawn("getter", get)
        world.run()
    assert got == ["item"]


@pytest.mark.parametrize("has_async_loop", [True, False])
def test_async_handlers_and_followers_run_and_resume_after_a_crash(has_async_loop):
    followed = []

    async def heat(_):
        await asyncio.sleep(5)
        return Warm()

    async def follow(record):
        await asyncio.sleep(0.1)
        followed.append(record.after)

    def start(node):
        node.follow("all", follow)
        node.submit(LAMP, "a", Installed())
        node.submit(LAMP, "a", SwitchedOn())

    async def start_async(node):
        start(node)

    with World(faults=FaultPlan(faults=[Crash(nodes=["n"], at_s=2, for_s=1)])) as world:
        world.spawn("n", start_async if has_async_loop else start, machines=[LAMP], effects={Heat: heat}, durable=True)
        world.run(20)
        lamp = world.node("n").get(LAMP, "a")
        assert (lamp.state, round(lamp.since), followed[-1]) == ("lit", 8, "lit")


async def fail():
    raise KeyError("lost")


def test_an_exception_that_no_task_awaits_is_a_violation():
    async def loop(_):
        awaited, forgotten = asyncio.create_task(fail()), asyncio.create_task(fail())
        asyncio.get_running_loop().call_soon(lambda: 1 / 0)
        await asyncio.sleep(1)
        await asyncio.gather(awaited, return_exceptions=True)
        return forgotten

    with pytest.raises(InvariantError, match=r"the task fail raised KeyError\('lost'\) at .*test_event_loop") as caught:
        run(loop)
    assert [violation.kind for violation in caught.value.violations] == ["lost_exception"] * 2


def test_a_shutdown_ends_the_tasks_that_use_the_node_without_a_violation():
    async def loop(node):
        async with asyncio.TaskGroup() as group:
            group.create_task(node.changes_async(timeout=10))

    run(loop, Shutdown(nodes=["n"], at_s=1, for_s=1))


def test_real_io_and_a_real_event_loop_are_refused_with_advice():
    with pytest.raises(RuntimeError, match="runs in virtual time, so it has no sockets"):
        run(lambda _: asyncio.open_connection("127.0.0.1", 1))
    with pytest.raises(TypeError, match=r"pass your async def to world\.spawn"):
        run(lambda node: asyncio.run(node.sleep_async(1)))


def test_a_world_runs_inside_a_real_event_loop():
    async def main():
        loop = asyncio.get_running_loop()
        run(lambda node: node.sleep_async(100))
        await asyncio.sleep(0)
        return asyncio.get_running_loop() is loop

    assert asyncio.run(main())


def test_the_manuals_router_runs_unchanged():
    [sample] = [code for code in samples(ROOT / "docs/guides/serving.md", "python") if "async def serve" in code]
    exec(sample, manual := {})  # This runs it live.

    async def front_end(node):
        answers.append(await manual["serve"](Router(node, coordinator=world.address("coordinator")), "r1"))

    answers = []
    with World() as world:
        Coordinator(world.node("coordinator"))
        for role in ("prefill", "decode"):
            Worker(world.node("sidecar"), role, coordinator=world.address("coordinator"), instance=role)
        world.spawn("front-end", front_end)
        world.run()
    assert answers == [b"the answer"]


def test_the_async_engine_runs_live_and_a_seed_gives_the_same_log_in_every_process(tmp_path):
    def digest(seed, hash_seed):
        program = f"""
import asyncio, async_engine
from kvratchet.analysis.replay import replay
from kvratchet.sim import Crash, FaultPlan
asyncio.run(async_engine.live())
faults = FaultPlan(drop=0.2, delay=0.2, faults=[Crash(nodes=["prefill"], at_s=0.05, for_s=1)])
async_engine.simulated(seed={seed}, faults=faults, log="{hash_seed}.db")
print(replay(["{hash_seed}.db"]).digest)
"""
        env = os.environ | {"PYTHONPATH": ROOT / "examples", "PYTHONHASHSEED": str(hash_seed)}
        *answers, digest = subprocess.check_output([sys.executable, "-c", program], env=env, cwd=tmp_path).splitlines()
        assert answers == [b"10 answers, the last b'HELLO 9 HELLO 9 '"] * 2
        return digest

    assert digest(1, 1) == digest(1, 2) != digest(2, 3)


def test_an_executor_keeps_its_limit_and_its_functions_wait_in_virtual_time():
    items, seen = queue.Queue(), []

    async def loop(node):
        def step(number):
            time.sleep(10)
            seen.append((number, node.now()))

        running = asyncio.get_running_loop()
        with ThreadPoolExecutor(1) as executor:
            await asyncio.gather(*(running.run_in_executor(executor, step, number) for number in range(3)))
        running.call_later(5, items.put, "item")
        seen.append((await asyncio.to_thread(items.get), node.now()))
        await asyncio.to_thread(time.sleep, 100)
        await asyncio.to_thread(lambda: asyncio.run_coroutine_threadsafe(asyncio.sleep(5), running).result())
        seen.append(node.now())

    run(loop)
    assert seen == [(0, 10), (1, 20), (2, 30), ("item", 35), 140]


@pytest.mark.parametrize(
    "lose",
    [
        lambda: asyncio.create_task(fail()),
        lambda: asyncio.gather(fail()),
        lambda: asyncio.get_running_loop().run_in_executor(None, lambda: 1 / 0),
    ],
)
def test_a_crash_does_not_hide_an_exception_that_was_lost_before_it(lose):
    async def loop(node):
        if node.now() == 0:
            lose()
        await asyncio.sleep(10)

    with pytest.raises(InvariantError, match="lost_exception"):
        run(loop, Crash(nodes=["n"], at_s=5, for_s=1))


@pytest.mark.parametrize("faults", [[], [Crash(nodes=["n"], at_s=0.5, for_s=0.1)]])
def test_an_exception_that_is_awaited_later_is_not_lost(faults):
    async def loop(_):
        task = asyncio.create_task(fail())
        await asyncio.sleep(5)
        await asyncio.gather(task, return_exceptions=True)

    with World(faults=FaultPlan(faults=faults)) as world:
        world.spawn("n", loop)
        world.run(1)
    assert not world.violations
