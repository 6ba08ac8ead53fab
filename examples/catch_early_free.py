"""Hypothesis catches a decode loop that frees its blocks on Failed, and shrinks the case to a few steps.

python examples/catch_early_free.py           # fails, with the smallest case and its story
python examples/catch_early_free.py --fixed   # passes
"""

import sys

import numpy as np
from hypothesis import given, settings

from kvratchet.runtime import Status
from kvratchet.sim import World
from kvratchet.sim.testing import fault_plans, workloads

FIXED = "--fixed" in sys.argv


def prefill(node, requests):
    """Send one block for each request."""
    kv = node.register("kv", np.arange(8 * 4).reshape(8, 4))
    for number in range(len(requests)):
        node.sender(number, kv).send([number])


def decode(node, requests, source, freed):
    """Receive each request into a free block, and call `freed` on giving the block back."""
    kv = node.register("kv", np.zeros((8, 4), int))
    free, taken = list(range(8)), {}
    for number, request in enumerate(requests):
        node.sleep(max(0, request.time_s - node.now()))
        block = free.pop()
        taken[node.receiver(number, kv, [block], source=source)] = block
    while taken:
        for room in node.changes(timeout=None):
            # The bug: a room can fail while a write to its block is still on the way.
            if room.releasable if FIXED else room.poll() in (Status.SUCCESS, Status.FAILED):
                room.close()
                if room in taken:
                    freed(kv, [taken[room]])
                    free.append(taken.pop(room))


@settings(derandomize=True, deadline=None, database=None)
@given(requests=workloads(), faults=fault_plans(["prefill", "decode"]))
def test_no_block_is_freed_under_a_write(requests, faults):
    with World(faults=faults, fences=False) as world:
        world.spawn("prefill", lambda node: prefill(node, requests))
        world.spawn("decode", lambda node: decode(node, requests, world.address("prefill"), world.freed))
        world.run()


if __name__ == "__main__":
    test_no_block_is_freed_under_a_write()
    print("no violation")
