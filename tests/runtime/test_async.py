"""The `_async` methods, on asyncio and on trio."""

import asyncio
import threading
import time

import anyio
import pytest
from helpers import filled
from lamp import LAMP, Installed

from kvratchet.events import read_log
from kvratchet.runtime import BlockAllocator, Coordinator, Node, Status, TransferError, Worker
from kvratchet.sim import World

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


async def test_many_tasks_wait_at_once_without_a_thread_each():
    async with Node("p") as p, Node("d") as d:
        source, target = p.register("kv", filled(200)), d.register("kv", filled(200, seed=1))
        rooms = [d.receiver(id, target, [id], source=p.address) for id in range(200)]
        threads = threading.active_count()
        async with anyio.create_task_group() as tasks:
            for room in rooms:
                tasks.start_soon(room.wait_async, 20)
            await d.sleep_async(0.05)
            assert threading.active_count() <= threads + 5
            for id in range(200):
                p.sender(id, source).send([id])
        assert {room.poll() for room in rooms} == {Status.SUCCESS} and set(await d.changes_async()) == set(rooms)
        assert {agreement.status for agreement in await d.agree_async()} == {Status.SUCCESS}


async def test_a_cancelled_wait_changes_nothing_and_leaves_nothing_behind():
    async with Node("p") as p:
        room = p.sender(1, kv := p.register("kv", filled()))
        with anyio.move_on_after(0.01) as scope:
            await room.wait_async()
        with pytest.raises(TimeoutError):
            await room.wait_releasable_async(0.01)
        assert scope.cancelled_caught and room.poll() is Status.BOOTSTRAPPING and not p._host.waits._waiters
        threading.Timer(0.01, room.abort, ["enough"]).start()
        with pytest.raises(TransferError, match="enough"):
            await room.wait_async(10)
        await kv.aclose()


async def test_a_cancelled_task_loses_no_change_and_no_block_and_still_closes_its_node():
    before = set(threading.enumerate())
    with anyio.CancelScope() as outer:
        async with Node("p") as p:
            blocks = BlockAllocator(kv := p.register("kv", filled()))
            (room := p.sender(1, kv)).abort()
            for call in (p.changes_async, lambda: blocks.allocate_async(16)):
                with anyio.CancelScope() as scope:
                    scope.cancel()
                    await call()
            assert await p.changes_async() == [room] and len(await blocks.allocate_async(16)) == 16
            threading.Timer(0.01, blocks.free, [[3]]).start()
            assert await blocks.allocate_async(1, timeout=10) == [3]
            outer.cancel()
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("kvratchet")]


async def test_a_request_is_served_by_tasks_and_a_durable_event_is_stored_on_return(tmp_path):
    async def serve(worker):
        [job] = await worker.changes_async(10)
        job.finish(b"answer")

    async with Node("n", machines=[LAMP], log=tmp_path / "n.db", durable=True) as node, Node("w") as other:
        await node.submit_async(LAMP, "k", Installed())
        assert [record.key for record in read_log(tmp_path / "n.db")] == ["k"]
        coordinator = Coordinator(node)
        async with anyio.create_task_group() as tasks:
            for role in ("prefill", "decode"):
                worker = Worker(other, role, coordinator=node.address)
            tasks.start_soon(serve, worker)
            request = coordinator.submit(1, prompt_tokens=1, output_tokens=1)
            assert await request.wait_async(10) == b"answer" and await coordinator.changes_async() == [request]


async def test_a_simulated_node_cannot_be_awaited_on_a_real_event_loop():
    with World() as world, pytest.raises(TypeError, match="only in virtual time"):
        await world.node("p").changes_async()


@pytest.mark.parametrize("after_s", [0, 0.02])
def test_asyncios_own_cancel_loses_no_agreement_and_leaves_no_node_open(after_s):
    def slow_gather(report):
        time.sleep(0.1)
        rounds.append(report)
        return [report]

    async def cancel(call):
        task = asyncio.create_task(call)
        await asyncio.sleep(after_s)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    rounds, node = [], Node("p")
    node.sender(1, node.register("kv", filled())).abort()
    assert asyncio.run(cancel(node.agree_async(slow_gather))) and len(rounds) == 1
    assert [(agreed.id, agreed.releasable) for agreed in node.agree()] == [(1, True)]
    asyncio.run(cancel(node.aclose()))
    assert node._host.is_closed


def test_a_task_that_is_cancelled_just_as_it_is_given_blocks_gives_them_to_the_next():
    async def main():
        allocator = BlockAllocator(node.register("kv", filled(4)))
        blocks = allocator.allocate(4)
        first, second = (asyncio.create_task(allocator.allocate_async(4, None)) for _ in range(2))
        await asyncio.sleep(0.01)
        allocator.free(blocks)
        first.cancel()
        assert sorted(await asyncio.wait_for(second, 10)) == [0, 1, 2, 3] and first.cancelled()

    with Node("n") as node:
        asyncio.run(main())
