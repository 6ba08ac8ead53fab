"""TCP on a link that limits the rate of each connection, as cloud networks do.

    unshare --map-root-user --net python benchmarks/limited_link.py

The kernel's traffic control gives each source port of the loopback interface a rate of its own.
"""

import subprocess
import time
from pathlib import Path
from statistics import median

import numpy as np
from measuring import require_own_network
from throughput import OneConnection, Tcp, compare

from kvratchet.runtime import Node

RATE, PORTS, ROUNDS = "2gbit", range(40_000, 40_128), 5
BLOCK_BYTES, LARGE_BLOCKS = 2**15, 2**15


def limit_each_connection():
    Path("/proc/sys/net/ipv4/ip_local_port_range").write_text(f"{PORTS[0]} {PORTS[-1]}")
    commands = ["qdisc add dev lo root handle 1: htb"]
    for number, port in enumerate(PORTS, 1):
        commands += [
            f"class add dev lo parent 1: classid 1:{number} htb rate {RATE} burst 256k cburst 256k quantum 65536",
            f"filter add dev lo parent 1: protocol ip prio 1 u32 match ip sport {port} 0xffff flowid 1:{number}",
        ]
    subprocess.run(["tc", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def time_small_rooms():
    """Print how long a small room takes alone, and while a room of 1 GiB goes to the same peer."""
    with Node("p") as p, Node("d") as d:
        here, there = (node.register("kv", np.ones((2 * LARGE_BLOCKS, BLOCK_BYTES), np.uint8)) for node in (p, d))
        ids = iter(range(1000))

        def start(blocks):
            p.sender(id := next(ids), here).send(blocks)
            return d.receiver(id, there, blocks, source=p.peer)

        def milliseconds(count, is_beside_large):
            large = start(range(LARGE_BLOCKS, 2 * LARGE_BLOCKS)) if is_beside_large else None
            time.sleep(0.2)
            began = time.perf_counter()
            start(range(count)).wait()
            seconds = time.perf_counter() - began
            if large:
                large.wait()
            return seconds * 1000

        for count in (1, 512):
            alone, beside = (median(milliseconds(count, large) for _ in range(ROUNDS)) for large in (False, True))
            print(f"A room of {count * BLOCK_BYTES // 1024:,} KiB: {alone:.1f} ms alone, {beside:.1f} ms beside 1 GiB")


if __name__ == "__main__":
    require_own_network()
    limit_each_connection()
    compare([(Tcp, OneConnection)], [BLOCK_BYTES], ROUNDS)
    time_small_rooms()
