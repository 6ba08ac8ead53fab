"""The CPU time of a simulated example with asyncio loops, beside its twin with plain loops.

    python benchmarks/async_world.py

An example is six requests through a prefill and a decode worker, under a plan from `fault_plans`. Decode takes one
step of 10 ms for each token. The async twin has a task for each request, on the client and on both workers.
"""

import asyncio
import logging
import time
from contextlib import suppress
from statistics import median

import numpy as np
from hypothesis import Phase, given, settings

from kvratchet.runtime import Coordinator, RequestError, Status, TransferError, Worker
from kvratchet.sim import World
from kvratchet.sim.testing import fault_plans

REQUESTS, TOKENS, STEP_S = 6, 32, 0.01
EXAMPLES, ROUNDS = 50, 5
COORDINATOR = "tcp://router:7000"


def start(node, role):
    """Return a worker, its pool, and a supply of blocks that is too large to run out."""
    return Worker(node, role, coordinator=COORDINATOR), node.register("kv", np.ones((256, 16))), iter(range(256))


def submit_all(node):
    coordinator = Coordinator(node)
    return [coordinator.submit(id, prompt_tokens=16, output_tokens=TOKENS) for id in range(REQUESTS)]


def client(node):
    for request in submit_all(node):
        with suppress(RequestError):
            request.wait()


def prefill(node):
    worker, kv, blocks = start(node, "prefill")
    while True:
        for job in worker.changes(timeout=None):
            if job.active and job.outgoing is None:
                job.sender(kv).send([next(blocks)])
            elif job.active and job.outgoing.poll() is Status.SUCCESS:
                job.finish()


def decode(node):
    (worker, kv, blocks), tokens = start(node, "decode"), {}
    while True:
        for job in worker.changes(timeout=0 if tokens else None):
            if job.active and job.incoming is None:
                job.receiver(kv, [next(blocks)])
            elif job.active and job.incoming.poll() is Status.SUCCESS:
                tokens.setdefault(job, 0)
        if tokens:
            node.sleep(STEP_S)
            worker.progress()
        for job in list(tokens):
            tokens[job] += 1
            if tokens[job] == TOKENS:
                del tokens[job]
                job.finish()


async def client_async(node):
    await asyncio.gather(*(request.wait_async() for request in submit_all(node)), return_exceptions=True)


async def run_jobs(worker, serve):
    async with asyncio.TaskGroup() as group:
        seen = set()
        while True:
            for job in await worker.changes_async(timeout=None):
                if job.active and job not in seen:
                    seen.add(job)
                    group.create_task(serve(job))


async def prefill_async(node):
    worker, kv, blocks = start(node, "prefill")

    async def serve(job):
        (room := job.sender(kv)).send([next(blocks)])
        with suppress(TransferError):
            await room.wait_async()
            job.finish()

    await run_jobs(worker, serve)


async def decode_async(node):
    worker, kv, blocks = start(node, "decode")

    async def serve(job):
        with suppress(TransferError):
            await job.receiver(kv, [next(blocks)]).wait_async()
            for _ in range(TOKENS):
                await asyncio.sleep(STEP_S)
                worker.progress()
            job.finish()

    await run_jobs(worker, serve)


def cpu_s(loops, plans):
    begin = time.process_time()
    for plan in plans:
        with World(faults=plan) as world:
            for name, loop in zip(("router", "prefill", "decode"), loops, strict=True):
                world.spawn(name, loop)
            world.run()
    return time.process_time() - begin


def main():
    logging.disable()
    drawn = []
    draw = given(fault_plans(["router", "prefill", "decode"], within_s=0.5))(lambda plan: drawn.append(plan))
    settings(max_examples=EXAMPLES, derandomize=True, phases=[Phase.generate])(draw)()
    twins = (client, prefill, decode), (client_async, prefill_async, decode_async)
    for label, plans in (("under faults", drawn), ("without faults", [None] * EXAMPLES)):
        rounds = [[cpu_s(loops, plans) / len(plans) for loops in twins] for _ in range(ROUNDS)]
        plain_ms, async_ms = (1000 * median(seconds) for seconds in zip(*rounds, strict=True))
        ratio = median(with_async / plain for plain, with_async in rounds)
        print(f"{label}: {plain_ms:.1f} ms plain, {async_ms:.1f} ms async, {ratio:.2f} times  (target: 2 or less)")


if __name__ == "__main__":
    main()
