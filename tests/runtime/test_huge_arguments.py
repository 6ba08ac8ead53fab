"""An argument that would not fit in memory is refused by its limit, without being spelled out."""

import os
import subprocess
import sys

PROGRAM = """
import itertools, resource
import numpy as np
from kvratchet.runtime import *

with Node("n") as node, TieredCache(node, host_blocks=4) as cache:
    kv, other = (node.register(name, np.zeros((100_000, 1))) for name in ("kv", "other"))
    CacheWorker(node, other, leader=node.address)
    cache.wait(30)
    coordinator, sender = Coordinator(node), node.sender(1, kv)
    worker = Worker(node, "union", coordinator=node.address, block_tokens=16)
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
    calls = {
        "block_hashes": lambda huge: coordinator.submit(1, prompt_tokens=1, output_tokens=1, block_hashes=huge),
        "images": lambda huge: coordinator.submit(1, prompt_tokens=1, output_tokens=1, images=huge),
        "stored": lambda huge: worker.report_cache(stored=huge),
        "hashes": lambda huge: cache.acquire(1, huge),
        "aliases": lambda huge: node.sender(2, kv, aliases=huge),
        "layers": lambda huge: sender.send([0], layers=huge),
        "ranks": lambda huge: node.receiver(2, kv, source=node.address, ranks=huge),
    }
    values = (range(10**9), range(10**30), itertools.count())
    cases = [(name, call, huge) for name, call in calls.items() for huge in values]
    cases += [("blocks", sender.send, huge) for huge in (itertools.repeat(0), [range(100_000)] * 10_000)]
    cases += [("tokens", lambda huge: block_hashes(huge, 16), range(10**9))]
    for name, call, huge in cases:
        try:
            call(huge)
        except ValueError as error:
            assert str(error).startswith(name) and "limit" in str(error), error
            print(name)
"""


def test_each_is_refused_under_a_cap_on_memory():
    environment = os.environ | {"MALLOC_ARENA_MAX": "1"}
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, env=environment, timeout=60)
    assert (done.stderr, len(done.stdout.split())) == ("", 24)
