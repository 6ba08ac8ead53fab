"""Estimates the memory that a simulation takes at its start, and refuses one that this machine cannot hold."""

import os
import resource
from contextlib import suppress
from pathlib import Path

from .scenario import Scenario

_BLOCK_BYTES = 48
"""The size of a block's entries in a cache's lists of free blocks and of hashes."""
_WORKER_BYTES = 100_000
_REQUEST_BYTES = 100
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def needed_bytes(scenario: Scenario, requests: int) -> int:
    """Estimate the memory that a simulation takes at its start. Blocks in use and open requests take more."""
    return scenario.total_blocks() * _BLOCK_BYTES + scenario.total_workers() * _WORKER_BYTES + requests * _REQUEST_BYTES


def machine_bytes() -> int:
    """Return the memory of the machine, or that of its container if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # Without a limit, the file is missing or says "max".
            limits.append(int(Path(path).read_text()))
    return min(limits)


def check_memory(scenario: Scenario, requests: int) -> None:
    """Raise `ValueError` if the simulation exceeds a scenario's limits, or the memory that this process may have."""
    if cause := scenario.size_error():
        raise ValueError(cause)
    of_process, _ = resource.getrlimit(resource.RLIMIT_AS)
    limit = machine_bytes() if of_process == resource.RLIM_INFINITY else min(machine_bytes(), of_process)
    if (needed := needed_bytes(scenario, requests)) > limit:
        raise ValueError(
            f"simulating {scenario.total_workers():,} workers with {scenario.total_blocks():,} blocks in all takes"
            f" {needed / 1e9:,.1f} GB of memory, and the limit here is {limit / 1e9:,.1f} GB:"
            " use fewer workers, smaller tiers or a larger block_tokens"
        )
