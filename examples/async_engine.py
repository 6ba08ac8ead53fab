"""An asyncio engine and its router, run first on live nodes and then, unchanged, in a simulation.

The "model" copies the prompt into KV blocks, and answers by reading it back in capitals, over and over.
test_async_engine.py tests these loops under faults.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress
from functools import partial

import numpy as np

from kvratchet.runtime import BlockAllocator, Coordinator, Node, RequestError, Status, TransferError, Worker
from kvratchet.sim import World

BLOCKS, BLOCK_TOKENS = 8, 16
STEP_S = 0.01


def blocks_for(tokens):
    return -(-tokens // BLOCK_TOKENS)


def answer_to(prompt, tokens):
    return (prompt.upper() * tokens)[:tokens]


def new_streams():
    """Return a queue of tokens for each attempt. A real engine would send them over HTTP."""
    return defaultdict(lambda: asyncio.Queue(maxsize=1))


async def run_jobs(worker, serve, on_change=lambda: None):
    """Run a task for each assignment, and cancel the task when its assignment ends."""
    tasks = {}
    while True:
        for job in await worker.changes_async(timeout=None):
            if job.active and job not in tasks:
                tasks[job] = asyncio.create_task(serve(job))
            elif not job.active and job in tasks:
                tasks.pop(job).cancel()
        on_change()


async def prefill(node, coordinator, on_free=lambda pool, blocks: None):
    """Serve as a prefill worker, which keeps its own list of free blocks."""
    memory = np.zeros((BLOCKS, BLOCK_TOKENS), np.uint8)
    kv = node.register("kv", memory)
    free, changed, freeing = list(range(BLOCKS)), asyncio.Event(), set()

    async def give_back(room, blocks):
        await room.wait_releasable_async()  # A room that has failed may still be reading its blocks.
        on_free(kv, blocks)
        free.extend(blocks)
        changed.set()

    async def serve(job):
        room, count = job.sender(kv), blocks_for(job.prompt_tokens)
        # Wait until decode has its blocks. Otherwise the two workers could fill up with different requests.
        while room.poll() is not Status.WAITING_FOR_INPUT or len(free) < count:
            changed.clear()
            await changed.wait()
        blocks = [free.pop() for _ in range(count)]
        try:
            await asyncio.sleep(STEP_S)
            memory[blocks] = np.frombuffer(job.payload.ljust(count * BLOCK_TOKENS), np.uint8).reshape(count, -1)
            room.send(blocks)
            with suppress(TransferError):
                await room.wait_async()
            job.finish()
        finally:
            freeing.add(task := asyncio.create_task(give_back(room, blocks)))
            task.add_done_callback(freeing.discard)

    await run_jobs(Worker(node, "prefill", coordinator=coordinator), serve, changed.set)


async def decode(node, coordinator, streams):
    """Serve as a decode worker, which takes its blocks from the library's allocator."""
    memory = np.zeros((BLOCKS, BLOCK_TOKENS), np.uint8)
    kv = node.register("kv", memory)
    allocator, worker = BlockAllocator(kv), Worker(node, "decode", coordinator=coordinator)

    async def serve(job):
        room, count = job.receiver(kv), blocks_for(job.prompt_tokens)
        blocks = await allocator.allocate_async(count + blocks_for(job.output_tokens), timeout=None)
        try:
            room.receive(blocks[:count])
            await room.wait_async()
            prompt, stream = memory[blocks].tobytes()[: job.prompt_tokens], streams[job.request, job.attempt]
            job.first_token()
            for token in answer_to(prompt, job.output_tokens):
                await asyncio.sleep(STEP_S)
                worker.progress()
                await stream.put(token)
            await stream.join()
            job.finish()
        except TransferError:
            pass  # The assignment has failed with its room.
        finally:
            allocator.free(blocks)

    await run_jobs(worker, serve)


async def relay(stream, output):
    while True:
        output.append(await stream.get())
        stream.task_done()


async def ask(coordinator, streams, id, prompt, tokens):
    """Return the output that a client gets. A request that fails is tried once more, unless it has given output."""
    output = bytearray()
    for number in range(2):
        sizes = {"prompt_tokens": len(prompt), "output_tokens": tokens}
        with suppress(RequestError), coordinator.submit(f"{id}-{number}", payload=prompt, **sizes) as request:
            attempt = await request.wait_first_token_async()
            relaying = asyncio.create_task(relay(streams[request.id, attempt.number], output))
            try:
                await request.wait_async()
            finally:
                relaying.cancel()
        if output:
            break
    return bytes(output)


async def client(node, streams):
    """Run a coordinator, submit 10 requests to it at once, and check the answers."""
    coordinator = Coordinator(node)
    answers = await asyncio.gather(*(ask(coordinator, streams, i, b"hello %d " % i, 16) for i in range(10)))
    assert answers == [b"HELLO %d " % i * 2 for i in range(10)]
    print(f"{len(answers)} answers, the last {answers[-1]}")


async def live():
    async with Node("router") as router, Node("prefill") as p, Node("decode") as d, asyncio.TaskGroup() as group:
        streams = new_streams()
        workers = [group.create_task(loop) for loop in (prefill(p, router.address), decode(d, router.address, streams))]
        await client(router, streams)
        for worker in workers:
            worker.cancel()


def simulated(**options):
    with World(**options) as world:
        streams, router = new_streams(), world.address("router")
        world.spawn("router", partial(client, streams=streams))
        world.spawn("prefill", lambda node: prefill(node, router, world.freed))
        world.spawn("decode", lambda node: decode(node, router, streams))
        world.run()


if __name__ == "__main__":
    asyncio.run(live())
    simulated(seed=7)
