"""The tiers of a block cache, and the description of a copy between two of them."""

from typing import Literal, get_args

from .event import Value

Tier = Literal["device", "host", "disk"]
TIERS: tuple[Tier, ...] = get_args(Tier)
"""All tiers, the fastest first."""


class Copy(Value, array_like=True):
    """A copy between tiers. On every rank, block `sources[i]` of `source` goes to block `targets[i]` of `target`."""

    source: Tier
    target: Tier
    sources: list[int]
    targets: list[int]
