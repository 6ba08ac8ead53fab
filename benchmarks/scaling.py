"""The processor time of ten times the rooms, chunks, waiters, peers or prompt bytes, on live nodes.

python benchmarks/scaling.py [WORKLOAD ...]

The target is at most about twelve times the time.
Each workload is a generator. It sets up, yields, does the work that is measured, yields again, and cleans up.
"""

import asyncio
import gc
import logging
import multiprocessing
import sys
import time
from contextlib import ExitStack
from statistics import median

import numpy as np

from kvratchet.runtime import BlockAllocator, CacheWorker, Coordinator, Node, Router, Status, TieredCache, Worker

ROUNDS = 5
PATIENCE_S = 120
SPAWN = multiprocessing.get_context("spawn")


def until(condition):
    end = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


def pool_on(node, blocks, layers=1):
    return node.register("kv", list(np.ones((layers, blocks, 64), np.uint8)))


def transfer_rooms(count):
    with Node("p") as p, Node("d") as d:
        here, there = pool_on(p, count), pool_on(d, count)
        yield
        senders = [p.sender(id, here) for id in range(count)]
        receivers = [d.receiver(id, there, [id], source=p.address) for id in range(count)]
        for room in senders:
            room.send([room.id])
        for room in receivers + senders:
            room.wait(PATIENCE_S)
        yield


def fail_rooms_of_a_frozen_peer(count):
    """The peer's data port stands still, so each room has a write outstanding when the peer is given up."""
    with Node("p") as p, Node("d") as d:
        here, there = pool_on(p, count), pool_on(d, count)
        senders = [p.sender(id, here) for id in range(count)]
        for id in range(count):
            d.receiver(id, there, [id], source=p.address)
        until(lambda: all(room.poll() is Status.WAITING_FOR_INPUT for room in senders))
        with d._host.lock, d._rooms.transport._inbound._lock:
            for room in senders:
                room.send([room.id])
            yield
            p.declare_dead(d.peer)
            for room in senders:
                room.wait_releasable(PATIENCE_S)
            yield


def close_a_pool_with_rooms(count):
    with Node("p") as p:
        pool = pool_on(p, count)
        for id in range(count):
            p.sender(id, pool).send([id])
        yield
        pool.close(PATIENCE_S)
        yield


def send_chunks(count, layers=80):
    """Half of them wait at once for the receiver's blocks, and the other half for the news that they have landed."""
    chunks = [(block, layer) for block in range(count // layers) for layer in range(layers)]
    with Node("p") as p, Node("d") as d:
        here, there = pool_on(p, count // layers, layers), pool_on(d, count // layers, layers)
        sender = p.sender(1, here)
        yield
        for block, layer in chunks[: count // 2]:
            sender.send([block], layers=layer, last=False)
        receiver = d.receiver(1, there, range(there.blocks), source=p.peer)
        until(lambda: sender.poll() is Status.TRANSFERRING)
        with p._host.lock:
            for block, layer in chunks[count // 2 :]:
                sender.send([block], layers=layer, last=False)
        sender.send([])
        receiver.wait(PATIENCE_S)
        yield


def _take_turns(count, take, give_back):
    async def use(size):
        taken = await take(size, timeout=None)
        await asyncio.sleep(0)
        give_back(taken)

    async def main():
        await asyncio.gather(*(use(1 + number % 4) for number in range(count)))

    yield
    asyncio.run(main())
    yield


def wait_for_an_allocator(count):
    with Node("n") as node:
        allocator = BlockAllocator(pool_on(node, 4))
        yield from _take_turns(count, allocator.allocate_async, allocator.free)


def wait_for_a_cache(count):
    with Node("n") as node, TieredCache(node, host_blocks=8) as cache:
        CacheWorker(node, pool_on(node, 4), leader=node.address)
        cache.wait(PATIENCE_S)
        yield from _take_turns(count, cache.acquire_async, lambda lease: lease.close())


def wait_with_a_cached_prefix(count):
    """The waiters never fit, while other prompts come and go."""
    hashes = range(1, 31)

    async def wait():
        return await cache.acquire_async(50, hashes, timeout=None)

    async def main():
        waiters = [asyncio.create_task(wait()) for _ in range(count)]
        await asyncio.sleep(0.01)
        for _ in range(count):
            cache.acquire(1).close()
        assert not any(waiter.done() for waiter in waiters)

    with Node("n") as node, TieredCache(node, host_blocks=8) as cache:
        CacheWorker(node, pool_on(node, 60), leader=node.address)
        cache.wait(PATIENCE_S)
        with cache.acquire(30) as lease:
            lease.publish(hashes)
        cache.flush(PATIENCE_S)
        with cache.acquire(20):
            yield
            asyncio.run(main())
            yield


def _be_peers(count, address, pipe):
    with ExitStack() as stack:
        nodes = [stack.enter_context(Node(f"w{number}")) for number in range(count)]
        pipe.send("ready")
        pipe.recv()
        workers = [Worker(node, "union", coordinator=address, max_requests=1) for node in nodes]
        for job in [worker.changes(PATIENCE_S)[0] for worker in workers]:
            job.finish()
        pipe.recv()


def serve_peers(count):
    """Each registers with one coordinator, serves a request and leaves. They are in a process that is not measured."""
    with Node("coordinator") as c:
        coordinator, (pipe, theirs) = Coordinator(c), SPAWN.Pipe()
        (peers := SPAWN.Process(target=_be_peers, args=(count, c.address, theirs))).start()
        pipe.recv()
        yield
        pipe.send("register")
        for request in [coordinator.submit(id, prompt_tokens=1, output_tokens=1) for id in range(count)]:
            request.wait(PATIENCE_S)
        pipe.send("leave")
        peers.join()
        assert not coordinator.workers()
        yield


def send_prompt_bytes(count, requests=50):
    """From a remote router through the coordinator to a worker."""
    with Node("coordinator") as c, Node("router") as r, Node("worker") as w:
        Coordinator(c)
        router, worker = Router(r, coordinator=c.address), Worker(w, "union", coordinator=c.address)
        for member in (router, worker):
            member.wait_registered(PATIENCE_S)
        yield
        payload = bytes(count // requests)
        submitted = [router.submit(id, prompt_tokens=1, output_tokens=1, payload=payload) for id in range(requests)]
        while any(request.ended_at is None for request in submitted):
            for job in worker.changes(0.1):
                job.finish()
        yield


WORKLOADS = {
    transfer_rooms: 800,
    fail_rooms_of_a_frozen_peer: 800,
    close_a_pool_with_rooms: 800,
    send_chunks: 5120,
    wait_for_an_allocator: 700,
    wait_for_a_cache: 700,
    wait_with_a_cached_prefix: 700,
    serve_peers: 30,
    send_prompt_bytes: 20_000_000,
}


def processor_s(workload, count):
    """In all, and outside the garbage collector, whose full passes begin only once a run has made many objects."""
    next(steps := workload(count))
    gc.collect()
    marks = []
    gc.callbacks.append(lambda *_: marks.append(time.process_time()))
    began = time.process_time()
    next(steps)
    used = time.process_time() - began
    gc.callbacks.pop()
    next(steps, None)
    return used, used - sum(end - start for start, end in zip(marks[::2], marks[1::2], strict=False))


def main():
    logging.getLogger("kvratchet").setLevel(logging.ERROR)
    for workload, count in WORKLOADS.items():
        if workload.__name__ in sys.argv[1:] or not sys.argv[1:]:
            pairs = [(processor_s(workload, count), processor_s(workload, 10 * count)) for _ in range(ROUNDS)]
            in_all, outside_gc = (median(large[i] / small[i] for small, large in pairs) for i in (0, 1))
            print(
                f"{workload.__name__}: ten times {count:,} takes {median(large[0] for _, large in pairs):.2f} s,"
                f" {in_all:.1f} times as long; without garbage collection {outside_gc:.1f}"
            )


if __name__ == "__main__":
    main()
