"""Replaying, opening and searching a long log; durable submissions; and a pair of nodes that runs on and on.

python benchmarks/log.py [reading] [syncs] [rooms]
"""

import asyncio
import math
import multiprocessing
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np
from measuring import resident_mib, timed

from kvratchet.analysis.replay import replay
from kvratchet.events import Event
from kvratchet.events.log.reading import UNDECODED_EVENTS
from kvratchet.events.log.sqlite_log import SqliteLog
from kvratchet.fsm import NEW, Data, Machine, State, edge
from kvratchet.runtime import Node, Status

RECORDS, ROOMS, IN_FLIGHT, ROUNDS = 10_000_000, 1_000_000, 128, 3


class Opened(Event):
    size: int


class Advanced(Event):
    pass


class Job(Data):
    size: int = 0


STATES = ["a", "b", "c", "d", "done"]
JOB = Machine(
    "job",
    data=Job,
    states=[
        *(State(name, rank=rank, deadline=3600) for rank, name in enumerate(STATES[:-1])),
        State("done", final=True),
    ],
    edges=[
        edge(NEW, Opened, "a", apply=lambda _, event: Job(event.size)),
        *(edge(STATES[at], Advanced, STATES[at + 1]) for at in range(4)),
    ],
)


def reading(folder):
    def decode_only():
        with closing(SqliteLog(path, "read")) as store:
            assert sum(len(UNDECODED_EVENTS.decode(batch.payload)) for batch in store.batches("n")) == RECORDS

    def replay_all():
        result = replay([path], [JOB])
        assert (result.records, result.mismatches) == (RECORDS, [])

    def open_node():
        start = time.perf_counter()
        with Node("n", machines=[JOB], log=path, log_gb=math.inf) as node:
            assert node.get(JOB, str(RECORDS // 5 - 1)).state == "done"
            return time.perf_counter() - start

    def story():
        told = subprocess.check_output([sys.executable, "-m", "kvratchet.cli", "story", "1234567", path], text=True)
        assert len(told.splitlines()) == 5

    path = folder / "long.db"
    with Node("n", machines=[JOB], log=path, log_gb=math.inf) as node:
        for key in map(str, range(RECORDS // 5)):
            for event in (Opened(len(key)), *[Advanced()] * 4):
                node.submit(JOB, key, event)
    print(f"{RECORDS:,} records take {path.stat().st_size / 1e6:,.0f} MB")
    rounds = [(timed(replay_all), timed(decode_only)) for _ in range(ROUNDS)]
    rate, ratio = RECORDS / median(ours for ours, _ in rounds), median(ours / bare for ours, bare in rounds)
    print(
        f"replay: {rate:,.0f} records a second (target: 300,000), in {ratio:.1f} times the time of only decoding them"
    )
    print(f"opening after a close: {median(open_node() for _ in range(ROUNDS)):.2f} s (target: under 1)")
    with closing(SqliteLog(path, "read")) as store:
        *_, older, old, newest = store.snapshots("n")
    with closing(sqlite3.connect(path)) as database, database:  # A node that is killed takes no last snapshot.
        database.execute("DELETE FROM snapshots WHERE seq = ?", [newest])
    print(f"after a kill, {RECORDS - old:,} records past a snapshot, of up to {old - older:,}: {open_node():.2f} s")
    print(f"story, as a whole process: {median(timed(story) for _ in range(ROUNDS)):.2f} s (target: under 2)")


def syncs(folder):
    def measure(tasks, submissions):
        async def submit(task):
            for number in range(submissions // tasks):
                await node.submit_async(JOB, f"{task}.{number}", Opened(1))

        async def submit_all():
            await asyncio.gather(*map(submit, range(tasks)))

        with Node("n", machines=[JOB], log=folder / f"{tasks}.db", durable=True) as node:
            rate = submissions / timed(lambda: asyncio.run(submit_all()))
        with closing(SqliteLog(folder / f"{tasks}.db", "read")) as store:
            rows = sum(1 for _ in store.batches("n"))  # a transaction has at least one
        print(f"{tasks:4} tasks: {rate:,.0f} durable submissions a second, {submissions / rows:.0f} or more to a sync")

    measure(1, 2000)
    measure(256, 25_600)


def run_rooms(folder, name, pipe):
    with Node(name, log=folder / f"{name}.db", log_gb=0.1) as node:
        pool, rooms = node.register("kv", np.zeros((2 * IN_FLIGHT, 64), np.uint8)), deque()
        pipe.send(node.address)
        source = pipe.recv()
        for id in range(ROOMS + IN_FLIGHT):
            if id < ROOMS and name == "p":
                rooms.append(node.sender(id, pool))
                rooms[-1].send([0])
            elif id < ROOMS:
                rooms.append(node.receiver(id, pool, [id % pool.blocks], source=source))
            if id >= IN_FLIGHT:
                with rooms.popleft() as room:
                    room.wait(60)
                    assert room.poll() is Status.SUCCESS
            if id and id % (ROOMS // 5) == 0:
                files = sum(path.stat().st_size for path in folder.glob(f"{name}.db*"))
                print(
                    f"{name}, {id:9,} rooms: {resident_mib():.0f} MiB of memory, {files / 1e6:.0f} MB of log",
                    flush=True,
                )
        pipe.send(None)
        pipe.recv()


def rooms(folder):
    context = multiprocessing.get_context("spawn")
    pair = [context.Process(target=run_rooms, args=[folder, *side]) for side in zip("pd", context.Pipe(), strict=True)]
    for process in pair:
        process.start()
    for process in pair:
        process.join()
        assert process.exitcode == 0


if __name__ == "__main__":
    parts = {part.__name__: part for part in (reading, syncs, rooms)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))
