"""Cases for a tiered cache: prompts that begin alike, and tiers too small to hold them all."""

import random

from msgspec import Struct

from .fleets import BUSY_S


class Prompt(Struct, frozen=True, repr_omit_defaults=True):
    """One lease, held by a loop of its own. Its time counts from each cache's start."""

    at_s: float
    hashes: tuple[int, ...]
    step_s: float = 0.0
    spare_blocks: int = 0
    grows: bool = False
    waits_s: float | None = None
    """It is closed if its onboarding takes longer."""


class TierSetup(Struct, frozen=True):
    nodes: tuple[str, ...]
    """By rank."""
    device_blocks: int
    host_blocks: int | None
    disk_blocks: int | None
    transfer_timeout_s: float


def draw_tiers(chance: random.Random) -> tuple[TierSetup, tuple[Prompt, ...]]:
    host, disk = chance.choice([1, 3, 8, 16]), chance.choice([2, 8, 16, 24])
    setup = TierSetup(
        tuple(f"rank-{rank}" for rank in range(chance.randint(1, 3))),
        chance.choice([4, 5, 7]),
        *chance.choice([(host, None), (None, disk), (host, disk)]),
        transfer_timeout_s=chance.choice([1, 1, 30]),
    )

    def prompt() -> Prompt:
        family, branch = chance.randrange(4), chance.randrange(2)
        return Prompt(
            at_s=round(chance.uniform(0, 4 * BUSY_S), 2),
            hashes=(100 * family, 100 * family + 1, 100 * family + 2 + branch)[: chance.choice([1, 2, 3, 3])],
            step_s=chance.choice([0, 0.05, 0.3]),
            spare_blocks=chance.randrange(2),
            grows=chance.random() < 0.3,
            waits_s=chance.choice([None, None, None, 0, 0.05]),
        )

    return setup, tuple(prompt() for _ in range(chance.randint(12, 36)))
