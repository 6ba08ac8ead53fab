"""Works out the number of blocks in each tier from the sizes that a user asks for and the ranks' pools."""

import math
from collections.abc import Sequence
from fractions import Fraction
from numbers import Integral, Real

from ...events.event import Value
from ...events.tiers import Tier

MAX_TIER_BLOCKS = 50_000_000


class RankPool(Value):
    """The size of one rank's device pool."""

    blocks: int
    block_bytes: int
    """The bytes of one block, over all of the rank's layers."""


class Plan(Value):
    """The sizes of a cache's tiers, which the leader sends to every rank."""

    blocks: dict[Tier, int]
    """The number of blocks in each tier, the fastest tier first."""
    block_bytes: int
    """The bytes of one block, summed over the ranks, each of which stores its own part of every block."""
    settings: dict[Tier, str]
    """For each slower tier, the setting that sized it, such as `host_gb=4`, to quote in errors."""


class Sizes(Value):
    """The sizes that a user asked for. A gigabyte is 10**9 bytes, and a count of blocks overrides gigabytes."""

    host_gb: float | None
    host_blocks: int | None
    disk_gb: float | None
    disk_blocks: int | None

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            size, kind = getattr(self, name), Real if name.endswith("gb") else Integral
            if size is not None and not (isinstance(size, kind) and 0 < float(size) < math.inf and size is not True):
                what = "number" if kind is Real else "whole number"
                raise ValueError(f"{name} must be a positive {what}, not {size!r}; leave it out to do without it")
        if not (self.host_gb or self.host_blocks or self.disk_gb or self.disk_blocks):
            raise ValueError("a tiered cache needs a tier: set host_gb, host_blocks, disk_gb or disk_blocks")

    def plan(self, pools: Sequence[RankPool]) -> Plan:
        """Return the tiers' sizes for these ranks. The device tier is as large as the smallest pool.

        Raises:
            ValueError: A pool is empty, or a tier comes to no blocks or to more than `MAX_TIER_BLOCKS`.
        """
        for rank, pool in enumerate(pools):
            if pool.block_bytes <= 0 or pool.blocks <= 0:
                raise ValueError(f"the pool of rank {rank} has {pool.blocks} blocks of {pool.block_bytes} bytes")
        plan = Plan({"device": min(pool.blocks for pool in pools)}, sum(pool.block_bytes for pool in pools), {})
        _add_tier(plan, "host", self.host_blocks, self.host_gb)
        _add_tier(plan, "disk", self.disk_blocks, self.disk_gb)
        return plan


def _add_tier(plan: Plan, tier: Tier, blocks: int | None, gigabytes: float | None) -> None:
    if blocks is not None:
        setting = f"{tier}_blocks={blocks}"
    elif gigabytes is not None:
        # Use the exact decimal, because in floating point 4.1 GB is just short of 4,100 blocks of 1 MB.
        setting, blocks = f"{tier}_gb={gigabytes}", Fraction(str(gigabytes)) * 10**9 // plan.block_bytes
    else:
        return
    if not 0 < blocks <= MAX_TIER_BLOCKS:
        raise ValueError(
            f"{setting} comes to {blocks:,} blocks of {plan.block_bytes:,} bytes; a tier has 1 to {MAX_TIER_BLOCKS:,}"
        )
    plan.blocks[tier], plan.settings[tier] = int(blocks), setting
