"""Requests a second through a coordinator, over those of an earlier release. Whole processes, interleaved.

    python benchmarks/against_release.py path/to/the/release/bin/python

The embedded case is that of `coordinator.py`, with 16 workers. In the durable case the coordinator syncs its log, and a
remote router in a third process makes the same calls. In the assigned case, that router's requests go to the workers.
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from coordinator import cluster, rate, work

from kvratchet.runtime import Coordinator, Node, Router

ROUNDS, WORKERS = 5, 16
TARGETS = {"embedded": 1.5, "durable": 2.2, "assigned": 2.2}


def embedded():
    with cluster(WORKERS) as coordinator:
        return median(rate(coordinator) for _ in range(3))


def route(address, assign, result):
    with Node("router") as node, Router(node, coordinator=address) as router:
        while sum(worker.serving for worker in router.workers()) < WORKERS:
            time.sleep(0.1)
        result.send(median(rate(router, 2000, assign) for _ in range(3)))


def durable(assign):
    spawn = multiprocessing.get_context("spawn")
    result, theirs = spawn.Pipe()
    with tempfile.TemporaryDirectory() as folder, Node("main", log=Path(folder, "main.db"), durable=True) as node:
        Coordinator(node)
        workers = spawn.Process(target=work, args=(node.address, WORKERS, assign), daemon=True)
        router = spawn.Process(target=route, args=(node.address, assign, theirs), daemon=True)
        workers.start()
        router.start()
        theirs.close()
        try:
            return result.recv()
        finally:
            workers.kill()
            router.kill()


def main(release):
    for case, target in TARGETS.items():
        pythons = (sys.executable, release)
        rounds = [
            [float(subprocess.check_output([python, __file__, case])) for python in pythons] for _ in range(ROUNDS)
        ]
        ours, theirs = map(median, zip(*rounds, strict=True))
        ratio = median(now / then for now, then in rounds)
        print(f"{case:9} {ours:7,.0f} a second, and the release {theirs:7,.0f}: {ratio:.2f} times  (target: {target})")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if sys.argv[1] in TARGETS:
        print(embedded() if sys.argv[1] == "embedded" else durable(sys.argv[1] == "assigned"))
    else:
        main(sys.argv[1])
