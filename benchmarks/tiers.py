"""Tier copies of 1 MiB blocks through a `TieredCache`, beside plain copies and file writes of the same blocks.

python benchmarks/tiers.py [DIRECTORY]
"""

import os
import sys
import tempfile
from itertools import count
from statistics import median

import numpy as np
from measuring import timed

from kvratchet.runtime import CacheWorker, Node, TieredCache

BLOCKS, BLOCK_BYTES, ROUNDS = 1024, 2**20, 9
DIRECTORY = sys.argv[1] if len(sys.argv) > 1 else tempfile.gettempdir()
_hashes = count()


def ours(cache):
    """Seconds to offload every block, and to onboard them again."""
    hashes = [next(_hashes) for _ in range(BLOCKS)]
    with cache.acquire(BLOCKS) as lease:
        out_s = timed(lambda: (lease.publish(hashes), cache.flush()))
    cache.acquire(BLOCKS).close()

    def onboard():
        with cache.acquire(BLOCKS, hashes) as lease:
            assert lease.wait() == BLOCKS

    return out_s, timed(onboard)


def plain_memory(blocks, host):
    def copy(source, target):
        for block in range(BLOCKS):
            target[block] = source[block]

    return timed(lambda: copy(blocks, host)), timed(lambda: copy(host, blocks))


def plain_file(blocks, file):
    def move(call):
        for block in range(BLOCKS):
            assert call(file.fileno(), [blocks[block]], block * BLOCK_BYTES) == BLOCK_BYTES

    return timed(lambda: move(os.pwritev)), timed(lambda: move(os.preadv))


def measure(tier, tensors):
    memory = np.ones((tensors, BLOCKS, BLOCK_BYTES // tensors), np.uint8)
    contiguous = memory.reshape(BLOCKS, BLOCK_BYTES)
    with (
        tempfile.TemporaryFile(dir=DIRECTORY, buffering=0) as file,
        Node("engine") as node,
        TieredCache(node, **{f"{tier}_blocks": BLOCKS}) as cache,
    ):
        CacheWorker(node, node.register("kv", list(memory)), leader=node.address, directory=DIRECTORY)
        cache.wait()
        plain, other = (plain_memory, np.ones_like(contiguous)) if tier == "host" else (plain_file, file)
        rounds = [(ours(cache), plain(contiguous, other)) for _ in range(ROUNDS + 1)][1:]
    for way, name in enumerate([f"device to {tier}", f"{tier} to device"]):
        rate = BLOCKS * BLOCK_BYTES / 2**30 / median(tiered[way] for tiered, _ in rounds)
        ratio = median(bare[way] / tiered[way] for tiered, bare in rounds)
        print(f"{name:15} {tensors:2} tensor(s) a block  {rate:5.2f} GiB/s  {ratio:.2f} of plain (target: 0.7)")


if __name__ == "__main__":
    for tier in ("host", "disk"):
        for tensors in (1, 32):
            measure(tier, tensors)
