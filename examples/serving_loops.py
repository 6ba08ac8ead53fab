"""A prefill loop, a decode loop and a client, run first on live nodes and then, unchanged, in a simulation.

The "model" copies the prompt into a KV block, and decodes by reading it back in capitals.
"""

import threading
from contextlib import suppress

import numpy as np

from kvratchet.runtime import Coordinator, Node, Status, Worker
from kvratchet.sim import World

BLOCKS, BLOCK_BYTES = 8, 64


def prefill(node, coordinator):
    """Serve as a prefill worker. `jobs` maps each assignment to its block, or to None until it has one."""
    memory = np.zeros((BLOCKS, BLOCK_BYTES), np.uint8)
    kv = node.register("kv", memory)
    worker = Worker(node, "prefill", coordinator=coordinator)
    free, jobs = list(range(BLOCKS)), {}
    while True:
        for job in worker.changes(timeout=None):
            if job.active and job.outgoing is None:
                job.sender(kv)
                jobs[job] = None
        for job, block in list(jobs.items()):
            if job.outgoing.releasable and job.outgoing.poll() in (Status.SUCCESS, Status.FAILED):
                job.finish()  # This does nothing if the job has failed.
                del jobs[job]
                free += [] if block is None else [block]
        for job, block in jobs.items():
            if block is None and free and job.outgoing.poll() is Status.WAITING_FOR_INPUT:
                block = jobs[job] = free.pop()
                memory[block] = list(job.payload.ljust(BLOCK_BYTES))
                job.outgoing.send([block])


def decode(node, coordinator):
    """Serve as a decode worker. `jobs` maps each assignment to its block, or to None until it has one."""
    memory = np.zeros((BLOCKS, BLOCK_BYTES), np.uint8)
    kv = node.register("kv", memory)
    worker = Worker(node, "decode", coordinator=coordinator)
    free, jobs = list(range(BLOCKS)), {}
    while True:
        for job in worker.changes(timeout=None):
            if job.active and job.incoming is None:
                job.receiver(kv)
                jobs[job] = None
        for job, block in list(jobs.items()):
            if job.incoming.poll() is Status.SUCCESS:
                job.finish(memory[block].tobytes().strip().upper())
            if job.incoming.releasable:  # Having failed is not enough, since a write may still be under way.
                del jobs[job]
                free += [] if block is None else [block]
        for job, block in jobs.items():
            if block is None and free:
                block = jobs[job] = free.pop()
                job.incoming.receive([block])


def client(node):
    """Run a coordinator, submit 20 requests to it, and check the answers."""
    coordinator = Coordinator(node)
    prompts = [f"hello {number}".encode() for number in range(20)]
    requests = [coordinator.submit(i, prompt_tokens=2, output_tokens=2, payload=p) for i, p in enumerate(prompts)]
    answers = [request.wait(timeout=60) for request in requests]
    assert answers == [prompt.upper() for prompt in prompts]
    print(f"{len(answers)} answers, the last {answers[-1]}")


def until_closed(loop, *arguments):
    with suppress(RuntimeError):  # A closed node raises this.
        loop(*arguments)


def main():
    with Node("router") as router, Node("prefill-0") as p, Node("decode-0") as d:
        threading.Thread(target=until_closed, args=(prefill, p, router.address)).start()
        threading.Thread(target=until_closed, args=(decode, d, router.address)).start()
        client(router)

    with World(seed=7) as world:
        world.spawn("router", client)
        world.spawn("prefill-0", lambda node: prefill(node, world.address("router")))
        world.spawn("decode-0", lambda node: decode(node, world.address("router")))
        world.run()


if __name__ == "__main__":
    main()
