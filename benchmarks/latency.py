"""One-block rooms between two processes, with the log on, beside bare pyzmq. Also `poll()`, and an idle node.

python benchmarks/latency.py
"""

import multiprocessing
import os
import tempfile
import threading
import time
import timeit
from contextlib import contextmanager
from itertools import count
from statistics import median

import numpy as np
import zmq
from measuring import timed

from kvratchet.runtime import Node, Status

ROUNDS, IN_TURN, IN_BULK, IN_FLIGHT, BLOCK_BYTES = 7, 300, 4000, 128, 4096
BUSY_S, IDLE_S = 15, 10


def prefill(decode, folder):
    """Keeps a window of rooms open, each with its block sent, as the decode process orders."""
    with Node("prefill", log=os.path.join(folder, "p.db")) as node, zmq.Context() as context:
        kv = node.register("kv", np.ones((IN_FLIGHT, BLOCK_BYTES), np.uint8))
        echo = context.socket(zmq.REP)
        decode.send((node.address, node.peer, echo.bind_to_random_port("tcp://127.0.0.1")))
        for ids, window, busy in iter(decode.recv, None):
            if not window:
                for _ in ids:
                    echo.send(echo.recv())
                continue
            with busy_thread(busy):
                in_flight(node, ids, window, lambda id: send_one(node, id, kv))
            decode.send("done")
        echo.close()


def send_one(node, id, kv):
    node.sender(id, kv).send([id % IN_FLIGHT])


def in_flight(node, ids, window, open_room):
    waiting, unfinished = iter(ids), len(ids)
    for _, id in zip(range(window), waiting, strict=False):
        open_room(id)
    while unfinished:
        for room in node.changes(None):
            assert room.failure is None, room.failure
            if room.poll() is Status.SUCCESS:
                room.close()
                unfinished -= 1
                if (id := next(waiting, None)) is not None:
                    open_room(id)


@contextmanager
def busy_thread(wanted):
    def spin():
        while wanted and not done:
            pass

    done = False
    thread = threading.Thread(target=spin)
    thread.start()
    yield
    done = True
    thread.join()


class Decode:
    def __init__(self, node, context, prefill):
        self.node, self.prefill, self.serials = node, prefill, count(0, IN_BULK)
        self.kv = node.register("kv", np.zeros((IN_BULK, BLOCK_BYTES), np.uint8))
        self.address, self.peer, port = prefill.recv()
        self.echo = context.socket(zmq.REQ)
        self.echo.connect(f"tcp://127.0.0.1:{port}")

    def order(self, rooms, window, busy=False):
        first = next(self.serials)
        self.prefill.send((range(first, first + rooms), window, busy))
        return range(first, first + rooms)

    def round_trip_s(self):
        return median(timed(lambda: (self.echo.send(b"x"), self.echo.recv())) for _ in self.order(IN_TURN, 0))

    def room_s(self, source, rooms=IN_TURN, busy=False):
        """From opening the receiver to its success. Senders open ahead, as when prefill has finished first."""

        def receive(id):
            start = time.perf_counter()
            with self.node.receiver(id, self.kv, [0], source=source) as room:
                room.wait()
                return time.perf_counter() - start

        with busy_thread(busy):
            seconds = [receive(id) for id in self.order(rooms, 2, busy)]
        self.prefill.recv()
        return median(seconds)

    def rooms_per_s(self, source):
        ids = self.order(IN_BULK, IN_FLIGHT)

        def receive(id):
            self.node.receiver(id, self.kv, [id - ids.start], source=source)

        return IN_BULK / timed(lambda: (in_flight(self.node, ids, IN_FLIGHT, receive), self.prefill.recv()))


def poll_over_lookup(room):
    class Table:
        def __init__(self):
            self.statuses = {42: 1}

        def poll(self, id):
            return self.statuses[id]

    def seconds(statement):
        return timeit.timeit(statement, globals={"room": room, "table": Table()}, number=10**6)

    return median(seconds("room.poll()") / seconds("table.poll(42)") for _ in range(ROUNDS))


def idle_share():
    start = time.process_time()
    time.sleep(IDLE_S)
    return (time.process_time() - start) / IDLE_S


def measure(decode):
    sources = {"an address": decode.address, "a peer id": decode.peer}
    rounds = [[decode.round_trip_s(), *map(decode.room_s, sources.values())] for _ in range(ROUNDS)]
    print(f"a bare pyzmq round trip: {median(r[0] for r in rounds) * 1e6:.0f} us")
    for column, (kind, source) in enumerate(sources.items(), 1):
        print(f"with {kind} as the source:")
        micros, ratio = median(r[column] for r in rounds) * 1e6, median(r[column] / r[0] for r in rounds)
        print(f"  one room: {micros:.0f} us, or {ratio:.1f} round trips  (target: under 10)")
        rate = median(decode.rooms_per_s(source) for _ in range(ROUNDS))
        print(f"  {IN_FLIGHT} in flight: {rate:.0f} rooms a second  (target: 2,000 or more)", flush=True)

    waiting = decode.node.receiver("waiting", decode.kv, source=decode.peer)  # so that heartbeats flow
    print(f"poll() over a dict look-up through a method: {poll_over_lookup(waiting):.2f}  (target: under 3)")
    print(f"an idle node with one waiting room: {idle_share():.2%} of a core  (target: under 1%)")
    end, busy = time.monotonic() + BUSY_S, []
    while time.monotonic() < end:
        busy.append(decode.room_s(decode.address, rooms=10, busy=True))
    assert waiting.failure is None, waiting.failure
    print(f"beside a thread that is busy in Python on each side: one room in {median(busy) * 1e3:.0f} ms")
    print(f"  and in {BUSY_S} s of that, nobody was suspected")


def main():
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    with tempfile.TemporaryDirectory() as folder, zmq.Context() as context:
        process = spawn.Process(target=prefill, args=(theirs, folder), daemon=True)
        process.start()
        with Node("decode", log=os.path.join(folder, "d.db")) as node:
            decode = Decode(node, context, ours)
            with decode.echo:
                measure(decode)
        ours.send(None)
        process.join()


if __name__ == "__main__":
    main()
