"""What a world reports although nothing unsafe has happened: requests that hang, and blocks that never come back."""

import re

import numpy as np
import pytest

from kvratchet.runtime import BlockAllocator, CacheWorker, Coordinator, TieredCache, Worker
from kvratchet.sim import Crash, FailWrites, FaultPlan, Hang, InvariantError, SlowWrites, World


def leave_a_request_unanswered(world, is_stepping=True, **options):
    def engine(node):
        worker = Worker(node, "union", coordinator=world.address("router"))
        while is_stepping:
            worker.progress()
            node.sleep(10)

    world.spawn("engine", engine)
    return Coordinator(world.node("router"), **options).submit("r", prompt_tokens=1, output_tokens=1)


@pytest.mark.parametrize(("is_stepping", "why"), [(True, "waited 3600 s"), (False, "no progress")])
def test_a_worker_that_never_answers_is_a_violation(is_stepping, why):
    with pytest.raises(InvariantError, match=f"hang at .* no answer from engine, .*{why}"), World() as world:
        leave_a_request_unanswered(world, is_stepping)
        world.run(1)


@pytest.mark.parametrize(
    ("options", "timeout"),
    [({}, 60), ({"allow": ["hang"]}, 3600), ({"faults": FaultPlan(faults=[Hang(nodes=["engine"], at_s=1)])}, 3600)],
)
def test_a_timeout_is_no_violation_if_the_test_asks_for_it_or_a_fault_explains_it(options, timeout):
    with World(**options) as world:
        request = leave_a_request_unanswered(world, attempt_timeout=timeout)
        world.run(timeout + 10)
    assert request.failure.code == "deadline"


def answer_after_writes(fault, writes, answers):
    """Run a worker that sends some rooms to another node, one at a time, before it answers or forgets its request."""

    def engine(node):
        worker = Worker(node, "union", coordinator=world.address("router"))
        kv = node.register("kv", np.ones((1, 4)))
        (job,) = worker.changes(timeout=None)
        for id in range(writes):
            with node.sender(id, kv) as room:
                room.send([0])
                while not room.releasable:
                    node.sleep(0.1)
        node.sleep(70)
        if answers and job.active:
            job.finish(b"")

    with World(faults=FaultPlan(faults=[fault])) as world:
        world.spawn("engine", engine)
        store = world.node("store")
        kv = store.register("kv", np.zeros((writes, 4)))
        rooms = [store.receiver(id, kv, [id], source=world.address("engine")) for id in range(writes)]
        request = Coordinator(world.node("router")).submit("r", prompt_tokens=1, output_tokens=1)
        world.run(200)
        for room in rooms:
            room.close()
        request.cancel()
        return world.story("r")


@pytest.mark.parametrize(
    "fault",
    [
        SlowWrites(nodes=["router"], by_s=1000),
        FailWrites(nodes=["router"]),
        SlowWrites(nodes=["engine"], by_s=0.001),
    ],
)
def test_a_fault_that_held_nothing_up_does_not_excuse_a_hang(fault):
    with pytest.raises(InvariantError, match=r"hang at .* no answer from engine"):
        answer_after_writes(fault, writes=1, answers=False)


def test_slow_writes_that_add_up_to_a_stall_excuse_it():
    assert "stalled" in answer_after_writes(SlowWrites(nodes=["engine"], by_s=5), writes=20, answers=True)


def from_an_allocator(node):
    allocator = BlockAllocator(node.register("kv", np.zeros((8, 4))))
    blocks = allocator.allocate(3)
    return lambda: allocator.free(blocks)


def from_a_cache(node):
    cache = TieredCache(node, host_blocks=8)
    CacheWorker(node, node.register("kv", np.zeros((8, 4))), leader=node.address)
    cache.wait()
    return cache.acquire(3).close


@pytest.mark.parametrize(
    ("take", "message"),
    [
        (from_an_allocator, "blocks of pool 'kv' were allocated and never freed"),
        (from_a_cache, "leases of a cache"),
    ],
)
def test_blocks_that_are_never_given_back_are_a_violation(take, message):
    def frees_late(node):
        free = take(node)
        node.sleep(300)
        free()

    with World() as world:
        world.spawn("n", frees_late)
        world.run(1)
    with pytest.raises(InvariantError, match=f"block_leak at .* on n: {message}"), World() as world:
        world.spawn("n", take)


@pytest.mark.parametrize(("count", "named"), [(3, r"\[1, 2\], although"), (40, r"\[1, 2, .*, 32\] and 7 more")])
def test_a_leak_names_its_blocks(count, named):
    with pytest.raises(InvariantError, match=f"never freed .*: {named}"), World() as world:
        allocator = BlockAllocator(world.node("n").register("kv", np.zeros((64, 4))))
        allocator.free(allocator.allocate(count)[:1])


def test_the_story_of_an_attempt_does_not_say_that_a_request_which_has_ended_still_waits():
    with World(faults=FaultPlan(faults=[Crash(nodes=["engine"], at_s=1)])) as world:
        request = leave_a_request_unanswered(world)
        world.run(0.5)
        attempt = re.search(r"attempt=(\S+)", world.story("r"))[1]
        assert "request r on router is still running" in world.story("r")
        world.run(600)
        assert request.failure
        assert "request r on router is still" not in world.story(attempt)
