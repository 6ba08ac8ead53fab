"""Listing the entities of one state, and waiting for one, among 10,000 and among 1,000,000 entities.

    python benchmarks/entities.py

Every entity passes through the listed state, and 100 stay there. The two nodes are measured in turn.
"""

import gc
import threading
import time
from queue import SimpleQueue
from statistics import median

from kvratchet.events import Event
from kvratchet.fsm import NEW, NO_DEADLINE, Machine, State, edge
from kvratchet.runtime import Node

SIZES = (10_000, 1_000_000)
LISTED = 100
ROUNDS = 500


class Moved(Event):
    pass


ORDER = Machine(
    "order",
    states=[
        State("open", rank=0, deadline=NO_DEADLINE),
        State("paid", rank=1, deadline=NO_DEADLINE),
        State("sent", rank=2, deadline=NO_DEADLINE),
    ],
    edges=[edge(NEW, Moved, "open"), edge("open", Moved, "paid"), edge("paid", Moved, "sent")],
)


def filled(size):
    node = Node("bench", listen=None, machines=[ORDER])
    for first in (0, LISTED):
        for key in range(first, size):
            node.submit(ORDER, str(key), Moved())
    return node


def listing(node, _round):
    start = time.perf_counter()
    found = node.entities(ORDER, state="open")
    seconds = time.perf_counter() - start
    assert len(found) == LISTED
    return seconds


def waiting(node, round):
    """Time a wait from the submission, on another thread, of the event that ends it."""
    key, starts = str(LISTED + round), SimpleQueue()

    def submit():
        starts.put(time.perf_counter())
        node.submit(ORDER, key, Moved())

    threading.Timer(0.002, submit).start()
    assert node.wait(ORDER, key, state="sent").state == "sent"
    return time.perf_counter() - starts.get()


def main():
    nodes = [filled(size) for size in SIZES]
    gc.collect()
    for measure in (listing, waiting):
        rounds = [[measure(node, round) for node in nodes] for round in range(ROUNDS)]
        small, large = (1e6 * median(seconds) for seconds in zip(*rounds, strict=True))
        print(f"{measure.__name__}: {small:.1f} us among {SIZES[0]:,}, and {large:.1f} us among {SIZES[1]:,}")
        print(f"{measure.__name__}: the larger over the smaller {large / small:.2f}")
    for node in nodes:
        node.close()


if __name__ == "__main__":
    main()
