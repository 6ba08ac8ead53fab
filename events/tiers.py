"""Where a cached block can be, and how it gets from one place to another."""

from typing import Literal, get_args

from .event import Value

Tier = Literal["device", "host", "disk"]
TIERS: tuple[Tier, ...] = get_args(Tier)
"""The fastest first."""


class Copy(Value, array_like=True):
    """On every rank, block `sources[i]` of one tier goes to block `targets[i]` of another."""

    source: Tier
    target: Tier
    sources: list[int]
    targets: list[int]
