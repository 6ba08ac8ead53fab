"""A rank's host and disk tiers in virtual time."""

import errno
import os
import random
import tempfile
from collections.abc import Callable, Mapping

from ..events.tiers import Copy, Tier
from ..transports.memory import Memory
from ..transports.tiers import LocalTierStore
from .environment import Environment

HOST_BYTES_PER_S, DISK_BYTES_PER_S = 25e9, 3e9
"""Guesses: a PCIe 4 link, and one NVMe drive."""


def copy_seconds(copy: Copy, block_bytes: int, bytes_per_s: Mapping[str, float]) -> float:
    """Return how long a copy between tiers takes, given the speeds of `host` and `disk`."""
    return len(copy.sources) * block_bytes / bytes_per_s["disk" if "disk" in (copy.source, copy.target) else "host"]


class SimTiers:
    """A `TierStore` whose copies take virtual time. A pool with bytes gets real tiers too, so a test can check them."""

    def __init__(
        self, env: Environment, name: str, sleep: Callable[[float], None], pool: Memory, directory: str | None
    ) -> None:
        self._env, self._name, self._sleep = env, name, sleep
        self._block_bytes = pool.geometry.whole_block_bytes
        self._real = None if type(pool) is Memory else LocalTierStore(pool, directory and tempfile.gettempdir())
        self._intact_on_disk: dict[int, None] = {}
        """The disk blocks that have been written and not damaged since."""

    def add(self, tier: Tier, blocks: int) -> None:
        if self._real is not None:
            self._real.add(tier, blocks)

    def copy(self, copy: Copy) -> list[int]:
        """Copy blocks between tiers, and return those that were damaged.

        The bytes move only as the copy ends, when a block that was freed too early most likely has a new owner.
        """
        env, name = self._env, self._name
        delay_s = sum(delay for nodes, delay in env.data_plane.slowed if name in nodes)
        fails = any(name in nodes for nodes, _ in env.data_plane.failing)
        env.data_plane.note_delay(delay_s)
        self._sleep(copy_seconds(copy, self._block_bytes, env.tier_bytes_per_s) + delay_s)
        if fails:
            env.data_plane.failed_at = env.scheduler.now
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        if copy.target == "disk":
            self._intact_on_disk.update(dict.fromkeys(copy.targets))
        if self._real is not None:
            return self._real.copy(copy)
        return [block for block in copy.sources if copy.source == "disk" and block not in self._intact_on_disk]

    def damage(self, share: float, rng: random.Random) -> None:
        """Flip one bit in about this share of the blocks on disk."""
        for block in [block for block in self._intact_on_disk if rng.random() < share]:
            del self._intact_on_disk[block]
            if self._real is not None and (file := self._real.disk_descriptor()) is not None:
                at = block * self._block_bytes + rng.randrange(self._block_bytes)
                os.pwrite(file, bytes([os.pread(file, 1, at)[0] ^ 1]), at)

    def close(self) -> None:
        self._intact_on_disk.clear()
        if self._real is not None:
            self._real.close()
