"""Small helpers that tests of every kind use."""

import random
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
_UNUSED_PORTS = iter(random.SystemRandom().sample(range(10_000, 32_000), 22_000))


def eventually(condition, timeout=15):
    """Wait until `condition()` is true and return its value, or fail the test after `timeout` seconds."""
    end = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < end, "the condition never came true"
        time.sleep(0.005)
    return result


def free_address():
    """Return an unused loopback address.

    The kernel does not choose the port, because it may offer one twice, or give it to a connection before the test
    listens.
    """
    for port in _UNUSED_PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"tcp://127.0.0.1:{port}"
    raise OSError("no port is left")


def filled(blocks=16, width=32, seed=0):
    """Return random blocks. No byte is zero, so a block that was not written never looks right."""
    return np.random.default_rng(seed).integers(1, 256, (blocks, width), dtype=np.uint8)


def kvratchet(*arguments, **options):
    """Run the `kvratchet` command, and return the completed process."""
    command = [sys.executable, "-m", "kvratchet.cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)
