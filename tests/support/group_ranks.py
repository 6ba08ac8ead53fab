"""Commands for real ranks. Run as a program, this file is a rank that torchrun has started."""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
import time

from kvratchet.runtime import serve_commands


def plain(rank, world_size, broken=(), dies=()):
    """Return commands that need no torch. The ranks in `broken` raise at the start, and those in `dies` exit."""
    if rank in broken:
        raise FileNotFoundError("no weights")
    if rank in dies:
        os._exit(3)
    return {
        "pid": os.getpid,
        "getenv": os.getenv,
        "sleep": lambda seconds: time.sleep(seconds),
        "hold_the_gil": lambda: ctypes.PyDLL(None).sleep(1000),
        "spawn": lambda: subprocess.Popen(["sleep", "100"]).pid,
    }


def awaitable(rank, world_size):
    """Return a command that is an `async def`, which a group must refuse."""
    return {"sleep": asyncio.sleep}


def with_gloo(rank, world_size):
    """Return the plain commands and an all-reduce, whose options each name a rank that misbehaves."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")

    def all_reduce(value, raises=None, late=None, hangs=None, killed=None):
        if rank == killed:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(100 if rank == hangs else 2 if rank == late else 0)
        total = torch.tensor([value * (rank + 1)])
        dist.all_reduce(total)
        if rank == raises:
            raise ZeroDivisionError(f"on rank {rank}")
        return total.item()

    return plain(rank, world_size) | {"all_reduce": all_reduce}


if __name__ == "__main__":
    serve_commands(with_gloo, leader=sys.argv[1], timeout=100)
