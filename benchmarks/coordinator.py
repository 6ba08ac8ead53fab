"""Requests a second through an embedded coordinator, and its memory over a million of them.

    python benchmarks/coordinator.py

The workers are real, in a second process, and half of them prefill. The SQLite log is on, and 256 requests are in
flight. A request's life is `submit`, the release of prefill's tokens, the first token and `finish`. Assigned requests
go to the workers instead, which report the first token and their ends, and open no rooms.
"""

import multiprocessing
import random
import tempfile
import time
from collections import deque
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from statistics import median

from measuring import resident_mib

from kvratchet.runtime import Coordinator, Node, Worker

REQUESTS, MANY, ROUNDS, IN_FLIGHT, BLOCK_TOKENS = 15_000, 1_000_000, 7, 256, 512
CHANCE = random.Random(0)
PROMPTS = [(0, *range(first, first + CHANCE.randrange(48))) for first in range(100, 400_000, 100)]
IDS = count()


def work(address, size, assigned):
    with Node("workers") as node:
        roles = ["prefill", "decode"] * (size // 2)
        workers = [
            Worker(node, role, coordinator=address, instance=f"w{index}", block_tokens=BLOCK_TOKENS)
            for index, role in enumerate(roles)
        ]
        for index, worker in enumerate(workers[::2]):
            worker.report_cache(stored=[block for prompt in PROMPTS[index :: size // 2] for block in prompt])
        while True:
            jobs = [(worker, job) for worker in workers for job in worker.changes()] if assigned else []
            for worker, job in jobs:
                if worker.endpoint.role == "decode":
                    job.first_token()
                job.finish()
            time.sleep(0 if jobs else 0.002 if assigned else 1)


@contextmanager
def cluster(size, policy="least-load", assigned=False):
    with tempfile.TemporaryDirectory() as folder, Node("router", log=Path(folder, "router.db")) as node:
        coordinator = Coordinator(node, policy=policy)
        process = multiprocessing.get_context("spawn").Process(target=work, args=(node.address, size, assigned))
        process.start()
        try:
            while sum(worker.serving for worker in coordinator.workers()) < size:
                time.sleep(0.1)
            time.sleep(1.5)  # for the caches' reports
            yield coordinator
            assert not any(worker.tokens or worker.kv or worker.requests for worker in coordinator.workers())
        finally:
            process.kill()


def submit(coordinator, assign):
    id = next(IDS)
    hashes = PROMPTS[id % len(PROMPTS)]
    tokens = len(hashes) * BLOCK_TOKENS + 100
    return coordinator.submit(id, prompt_tokens=tokens, output_tokens=300, block_hashes=hashes, assign=assign)


def rate(coordinator, requests=REQUESTS, assign=False, stepwise=True):
    in_flight, ending, start = deque(), deque(), time.perf_counter()
    for step in range(requests + IN_FLIGHT):
        if step < requests:
            in_flight.append(submit(coordinator, assign))
        if step >= IN_FLIGHT:
            request = in_flight.popleft()
            if assign:
                request.wait(60)
            else:
                attempt = request.attempt or request.next_attempt(60)
                if stepwise:
                    attempt.release("prefill", kv=False)
                    attempt.first_token()
                attempt.finish()
            if request.ended_at is None:  # A remote router hears of the end a little later.
                ending.append(request)
                if len(ending) < IN_FLIGHT:
                    continue
                (request := ending.popleft()).wait(60)
            assert request.state == "done" and request.attempts == 1
    for request in ending:
        request.wait(60)
    return requests / (time.perf_counter() - start)


def main():
    with cluster(16) as coordinator:
        sizes = [(rate(coordinator, MANY // 10), resident_mib())[1] for _ in range(10)]
    print(f"resident MiB after each 100,000 requests: {' '.join(f'{size:.0f}' for size in sizes)}  (target: flat)")
    for policy in ("least-load", "kv-affinity", "round-robin"):
        with cluster(16, policy) as few, cluster(1000, policy) as many:
            rounds = [(rate(few), rate(many)) for _ in range(ROUNDS)]
        print(
            f"{policy:12} {median(r[0] for r in rounds):7,.0f} a second with 16 workers (target: 10,000),"
            f" and {median(r[1] / r[0] for r in rounds):.2f} of that with 1,000 (target: 0.5)"
        )
    with cluster(16) as coordinator:
        rates = [rate(coordinator, stepwise=False) for _ in range(ROUNDS)]
    print(f"no steps     {median(rates):7,.0f} a second with 16 workers, calling only submit and finish")
    with cluster(16, assigned=True) as coordinator:
        rates = [rate(coordinator, REQUESTS // 4, assign=True) for _ in range(ROUNDS)]
    print(f"assigned     {median(rates):7,.0f} a second with 16 workers")


if __name__ == "__main__":
    main()
