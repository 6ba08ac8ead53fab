"""What several benchmarks need. It imports nothing of kvratchet, so it also runs under an earlier release."""

import resource
import socket
import subprocess
import sys
import time
from pathlib import Path


def timed(call):
    """Return how many seconds a call takes."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def resident_mib(pid="self"):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def require_own_network():
    """Exit unless loopback is the only interface, and bring it up. Some contenders listen on every address."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("run this in a network namespace of its own, with unshare --map-root-user --net")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
