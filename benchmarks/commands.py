"""A command that does nothing, on four ranks, beside a bare fan-out over `multiprocessing` pipes.

python benchmarks/commands.py
"""

import multiprocessing
import os
import tempfile
import time
from statistics import median

from kvratchet.runtime import WorkerGroup

RANKS, ROUNDS, CALLS = 4, 9, 1000


def create(rank, world_size):
    return {"nothing": lambda: None}


def echo(leader):
    while (command := leader.recv()) is not None:
        leader.send(command[0])


def seconds_per_call(call):
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS


def main():
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(RANKS)]
    for _, theirs in pipes:
        context.Process(target=echo, args=[theirs], daemon=True).start()

    def fan_out():
        for ours, _ in pipes:
            ours.send((1, "nothing", {}))
        return [ours.recv() for ours, _ in pipes]

    with (
        tempfile.TemporaryDirectory() as folder,
        WorkerGroup.launch("commands:create", world_size=RANKS, log=os.path.join(folder, "group.db")) as group,
    ):
        fan_out()
        rounds = [(seconds_per_call(lambda: group.call("nothing")), seconds_per_call(fan_out)) for _ in range(ROUNDS)]
    for ours, _ in pipes:
        ours.send(None)
    print(f"a command: {median(ours for ours, _ in rounds) * 1e3:.2f} ms (target: under 2)")
    print(f"a pipe fan-out: {median(bare for _, bare in rounds) * 1e3:.3f} ms")
    print(f"ratio: {median(ours / bare for ours, bare in rounds):.1f} (target: under 5)")


if __name__ == "__main__":
    main()
