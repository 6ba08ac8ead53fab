"""What 1,000 workers ask of their coordinator, and how much of that a live one can do.

    python benchmarks/many_workers.py [postgresql://...]

First, in virtual time, 500 prefill and 500 decode workers and four routers, idle and under load, and then through a
failover. A prefill takes 0.2 s and a decode 0.3 s. Then a live, durable coordinator in a process of its own, with a
log in SQLite, and in PostgreSQL if given one, serves such requests as fast as one router and 16 workers can.
"""

import multiprocessing
import sys
import tempfile
import time
from collections import Counter, deque
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

from kvratchet.events.peers import address_of
from kvratchet.runtime import Coordinator, Node, Router, Worker
from kvratchet.sim import Crash, World

WORKERS, ROUTERS, RATES, WINDOW_S = 1000, 4, (0, 100, 1000), 30
LIVE_REQUESTS, ROUNDS, IN_FLIGHT = 3000, 5, 256
SIZES = {"prompt_tokens": 1000, "output_tokens": 200}
IDS = count()


def lead(node):
    node.wait_leading()
    Coordinator(node)
    node.wait_deposed()


def work(role, node):
    worker, due = Worker(node, role, coordinator="coordinator"), deque()
    while True:
        for job in worker.changes(max(1e-6, due[0][0] - node.now()) if due else None):
            if job.active:
                due.append((node.now() + (0.2 if role == "prefill" else 0.3), job, role == "decode"))
        while due and due[0][0] <= node.now():
            _, job, is_first = due.popleft()
            if is_first:
                job.first_token()
                due.append((node.now(), job, False))
            else:
                job.finish()


def simulate():
    counts, load, requests = Counter(), {"rate": 0}, []

    def route(node):
        router = Router(node, coordinator="coordinator")
        while True:
            node.sleep(ROUTERS / (load["rate"] or ROUTERS))
            if load["rate"]:
                requests.append(router.submit(next(IDS), **SIZES))

    def tally(source, to, message):
        counts["out"] += source in ("a", "b")
        counts["in"] += address_of(to) in (world.address("a"), world.address("b"))
        send(source, to, message)

    def totals():
        batches = list(world._impl.disks.of("coordinator").batches("coordinator"))
        return counts + Counter(records=batches[-1].last_seq, bytes=sum(len(batch.payload) for batch in batches))

    with World(latency_s=100e-6) as world:
        send, world._impl.control_plane.send = world._impl.control_plane.send, tally
        for name in "ab":
            world.spawn(name, lead, standby_for="coordinator")
        for index in range(WORKERS):
            world.spawn(f"worker-{index}", partial(work, ("prefill", "decode")[index % 2]))
        for index in range(ROUTERS):
            world.spawn(f"router-{index}", route)
        for load["rate"] in RATES:
            world.run(3)
            before = totals()
            world.run(WINDOW_S)
            rates = {what: total / WINDOW_S for what, total in (totals() - before).items()}
            print(
                f"{load['rate']:5,} requests a second: {rates['in']:6,.0f} messages in, {rates['out']:6,.0f} out,"
                f" {rates.get('records', 0):6,.0f} records, {rates.get('bytes', 0) / 1e6:.2f} MB of log"
            )
        world.inject(Crash(nodes=("a" if world.node("coordinator") is world.node("a") else "b",)))
        world.run(8)
        load["rate"] = 0
        world.run(5)
        assert {request.state for request in requests} == {"done"}
        print(f"through a failover, the slowest took {max(r.ended_at - r.submitted_at for r in requests):.2f} s")


def coordinate(log, pipe):
    with Node(f"bench-{time.time_ns()}", log=log, durable=True) as node:
        Coordinator(node)
        pipe.send(node.address)
        while pipe.recv():
            pipe.send(time.process_time())


def measure(log):
    ours, theirs = multiprocessing.Pipe()
    (process := multiprocessing.get_context("spawn").Process(target=coordinate, args=(log, theirs))).start()

    def cpu_s():
        ours.send(True)
        return ours.recv()

    with Node("load") as node:
        address, rounds = ours.recv(), []
        roles = ["prefill", "decode"] * 8
        workers = [Worker(node, role, coordinator=address, instance=f"w{i}") for i, role in enumerate(roles)]
        router = Router(node, coordinator=address)
        for _ in range(ROUNDS):
            began_at, cpu_before, ended, submitted = time.perf_counter(), cpu_s(), 0, 0
            while ended < LIVE_REQUESTS:
                for _ in range(min(LIVE_REQUESTS, ended + IN_FLIGHT) - submitted):
                    router.submit(next(IDS), **SIZES)
                    submitted += 1
                for worker, job in [(each, job) for each in workers for job in each.changes()]:
                    if worker.endpoint.role == "decode":
                        job.first_token()
                    job.finish()
                ended += len([request.wait(0) for request in router.changes(0.002) if request.ended_at])
            rounds.append((LIVE_REQUESTS / (time.perf_counter() - began_at), (cpu_s() - cpu_before) / LIVE_REQUESTS))
    ours.send(False)
    process.join()
    rate, cost_s = (median(column) for column in zip(*rounds, strict=True))
    return f"{rate:,.0f} requests a second, at {cost_s * 1e6:,.0f} µs of the coordinator's processor time each"


def main(url=None):
    simulate()
    with tempfile.TemporaryDirectory() as folder:
        print(f"live, SQLite:     {measure(Path(folder, 'coordinator.db'))}")
    if url:
        print(f"live, PostgreSQL: {measure(url)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
